"""`codsworth inspect`: what is in a token store, or what a run saw at one step."""

from pathlib import Path

import numpy as np

from codsworth.data.batches import Samples
from codsworth.data.prepare.build import summary_lines
from codsworth.data.store import Store
from codsworth.errors import UserError
from codsworth.run import checkpoints
from codsworth.run.console import describe_scores, table
from codsworth.run.folder import RunFolder
from codsworth.run.metrics import read_history


def inspect(path: Path, step: int | None) -> None:
    if (path / "provenance.json").exists():
        _inspect_run(RunFolder.existing(path), step)
    elif step is not None:
        raise UserError(f"--step needs a run folder, and {path} is not one.")
    else:
        _inspect_store(Store(path))


def _inspect_store(store: Store) -> None:
    print("\n".join(summary_lines(store.path)))
    if damaged := store.damaged_files():
        raise UserError(f"{store.path / damaged[0]} fails its checksum. Delete {store.path} and prepare it again.")
    print("All checksums match.\n\nTraining documents by length in tokens:")
    counts = np.zeros(64, np.int64)
    for start in range(0, store.documents, 1 << 22):
        lengths = np.diff(store.offsets[start : start + (1 << 22) + 1])
        counts += np.bincount(np.log2(lengths).astype(int), minlength=64)
    powers = range(counts.nonzero()[0][0], counts.nonzero()[0][-1] + 1)
    print(
        table(
            (f"  {2**p:,} to {2 ** (p + 1) - 1:,}", f"{counts[p]:,}", "#" * -(-40 * counts[p] // counts.max()))
            for p in powers
        )
    )
    for index in sorted({0, store.documents // 2, store.documents - 1}):
        start, stop = store.offsets[index : index + 2].tolist()
        text = store.tokenizer.decode(store.read(start, min(stop, start + 200)))
        print(f"\n--- document {index}, {stop - start:,} tokens\n{text}{' ...' if stop - start > 200 else ''}")


def _inspect_run(run: RunFolder, step: int | None) -> None:
    config, history = run.config(), {record["step"]: record for record in read_history(run.path)}
    if step is None:
        last = history.get(max(history, default=0), {"step": 0})
        print(f"{run.path}: step {last['step']} of {config.train.steps}  {describe_scores(last)}")
        print(f"Checkpoints: {checkpoints.steps_in(run / 'checkpoints')}. Add --step N for the text of a step's batch.")
        return
    if not 1 <= step <= config.train.steps:
        raise UserError(f"{run.path} has no step {step}. Choose one from 1 to {config.train.steps}.")
    provenance, corpus = run.provenance(), run.corpus()
    if step <= provenance["after_step"]:
        raise UserError(f"Step {step} was taken by this run's parent. Inspect the run of {config.init.checkpoint}.")
    samples = Samples(corpus, config, provenance["data"]["offset"])
    print(
        "  ".join(f"{key} {history[step][key]}" for key in ("step", "loss", "grad_norm", "batch_hash"))
        if step in history
        else f"step {step}"
    )
    for place, span in enumerate(samples.spans(step)):
        print(f"\n--- row {place}: tokens {span[1]} to {span[2]} of {corpus.folders[span[0]]}")
        print(corpus.tokenizer.decode(samples.read(span)))
