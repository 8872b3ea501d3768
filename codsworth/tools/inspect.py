"""`codsworth inspect`: what is in a token store, what a run saw at one step, or how a ladder stands."""

import itertools
from collections import deque
from pathlib import Path

import numpy as np

from codsworth.checkpoint import checkpoints
from codsworth.checkpoint.metrics import describe_scores, iter_metrics, read_history
from codsworth.checkpoint.run_dir import RunDir
from codsworth.config.keys import describe_foreign
from codsworth.console import table
from codsworth.data.dataset import TrainData, read_tokens, read_trained
from codsworth.data.store import Spans, Store, read_origin
from codsworth.errors import UserError
from codsworth.ladder.ladder_dir import LadderDir
from codsworth.ladder.summary import format_results
from codsworth.prepare.health import report


def inspect(path: Path, step: int | None) -> None:
    if (path / "provenance.json").exists():
        run = RunDir.existing(path)
        if foreign := describe_foreign(run.config()):
            print(f"Unknown to this Codsworth, which goes on without: {foreign}")
        if step is not None:
            return _inspect_step(run, step)
        print(_progress(run))
        print(f"Checkpoints: {checkpoints.steps_in(run.checkpoints)}. Add --step N for the text of a step's batch.")
    elif step is not None:
        raise UserError(f"--step needs a run folder, and {path} is not one.")
    elif not (ladder := LadderDir(path)).exists():
        _inspect_store(Store(path))
    elif results := ladder.results():
        print(format_results(results))
    else:
        print(f"{ladder.path} is a ladder that has not finished.")
        begun = ladder.begun()
        for size in ladder.config().ladder.sizes:
            print(_progress(begun[size]) if size in begun else f"The rung of size {size:,} has not begun.")


def _inspect_store(store: Store) -> None:
    print(report(store), *(f"  warning: {one}" for one in read_origin(store.path).get("warnings", ())), sep="\n")
    if damaged := store.damaged_files():
        raise store.damage(damaged[0])
    print("All checksums match.\n\nTraining documents by length in tokens:")
    counts = np.sum([np.bincount(np.log2(one).astype(int), minlength=64) for one in store.lengths()], 0)
    bars = -(-40 * counts // counts.max())
    print(table((f"  {2**p:,} to {2 ** (p + 1) - 1:,}", f"{counts[p]:,}", "#" * bars[p]) for p in counts.nonzero()[0]))
    for index in sorted({0, store.documents // 2, store.documents - 1}):
        start, stop = store.span_of(index)
        text = _text(store, [(start, min(stop, start + 200))])
        print(f"\n--- document {index}, {stop - start:,} tokens\n{text}{' ...' if stop - start > 200 else ''}")


def _progress(run: RunDir) -> str:
    [last] = deque(read_history(run.path), maxlen=1) or [{"step": 0}]
    return f"{run.path}: step {last['step']} of {run.config().train.steps}  {describe_scores(last)}"


def _inspect_step(run: RunDir, step: int) -> None:
    cfg = run.config()
    if not 1 <= step <= cfg.train.steps:
        raise UserError(f"{run.path} has no step {step}. Choose one from 1 to {cfg.train.steps}.")
    provenance = run.provenance()
    corpus = run.corpus()
    if step <= provenance["after_step"]:
        raise UserError(f"Step {step} was taken by this run's parent. Inspect the run of {cfg.init.checkpoint}.")
    data = TrainData(corpus, cfg, run.first_position(corpus))
    record = next((record for record in iter_metrics(run.metrics) if record["step"] == step), {"step": step})
    print("  ".join(f"{key} {record[key]}" for key in ("step", "loss", "grad_norm", "batch_hash") if key in record))
    for place, (index, spans) in enumerate(data.dataset(step).locate(step)):
        where = ", ".join(f"{start} to {stop}" for start, stop in spans)
        print(f"\n--- sequence {place}: tokens {where} of {corpus.folders[index]}")
        print(_text(corpus.train[index], spans))


def _text(store: Store, spans: Spans) -> str:
    """In chat data, what is trained on stands between ⟦ and ⟧."""
    tokens = read_tokens(store, spans)
    trained = read_trained(store, spans)
    if trained is None:
        return store.tokenizer.decode(tokens)
    trained[0] = False  # It is only an input.
    pieces = []
    for is_trained, places in itertools.groupby(range(len(tokens)), trained.__getitem__):
        text = store.tokenizer.decode(tokens[list(places)])
        pieces.append(f"⟦{text}⟧" if is_trained else text)
    return "".join(pieces)
