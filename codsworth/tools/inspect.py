"""`codsworth inspect`: what is in a token store, what a run saw at one step, or how a ladder stands."""

import heapq
import itertools
import re
from collections import deque
from collections.abc import Iterable, Iterator
from pathlib import Path

import numpy as np

from codsworth import bucket
from codsworth.checkpoint import checkpoints
from codsworth.checkpoint.metrics import describe_scores, iter_metrics, read_history
from codsworth.checkpoint.run_dir import RunDir
from codsworth.config.keys import describe_foreign
from codsworth.config.stages import stages
from codsworth.console import printable, table
from codsworth.data.dataset import Collator, TrainData, count_targets, read_sample, read_tokens, read_trained
from codsworth.data.store import Spans, Store, read_origin
from codsworth.data.tokenizer import load_tokenizer
from codsworth.distributed.world import connect
from codsworth.errors import UserError, some
from codsworth.ladder.ladder_dir import LadderDir
from codsworth.ladder.summary import format_results
from codsworth.model import storage
from codsworth.model.loss import ModelWithLoss
from codsworth.prepare.health import report
from codsworth.tuning.hardware import ComputeMode

Located = tuple[str, Store, Spans]  # a sequence, and what to call it
MOST_SHOWN, WORST_SHOWN = 1000, 20  # sequences of several steps, and sequences by their loss


def inspect(path: Path, step: str | None, loss: str | None = None) -> None:
    if loss and not step:
        raise UserError("--loss ranks the sequences of some steps. Add --step N, or --step A-B.")
    if (path / "provenance.json").exists():
        run = RunDir.existing(path)
        if foreign := describe_foreign(run.config()):
            print(f"Unknown to this Codsworth, which goes on without: {foreign}")
        if step is not None:
            return _inspect_steps(run, step, loss)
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
        text = _text(store, [(start, min(stop, start + 200))]) + (" ..." if stop - start > 200 else "")
        print(f"\n--- document {index}, {stop - start:,} tokens{_sources(store, [(start, stop)])}\n{text}")


def _progress(run: RunDir) -> str:
    [last] = deque(read_history(run.path), maxlen=1) or [{"step": 0}]
    return f"{bucket.to_url(run.path)}: step {last['step']} of {run.config().train.steps}  {describe_scores(last)}"


def _inspect_steps(run: RunDir, given: str, checkpoint: str | None) -> None:
    cfg = run.config()
    bounds = re.fullmatch(r"(\d{1,18})(?:-(\d{1,18}))?", given)
    steps = range(int(bounds[1]), int(bounds[2] or bounds[1]) + 1) if bounds else range(0)
    if not steps or steps[0] < 1 or steps[-1] > cfg.train.steps:
        raise UserError(f"{run.path} has no step {given}. Choose one, or a range A-B, from 1 to {cfg.train.steps}.")
    corpus = run.corpus()
    if steps[0] <= run.provenance()["after_step"]:
        raise UserError(f"Step {steps[0]} was taken by this run's parent. Inspect the run of {cfg.init.checkpoint}.")
    data = TrainData(corpus, cfg, run.first_position(corpus))
    for record in itertools.islice((one for one in iter_metrics(run.metrics) if one["step"] in steps), MOST_SHOWN):
        print("  ".join(f"{key} {record[key]}" for key in ("step", "loss", "grad_norm", "batch_hash") if key in record))
    sequences = (
        (f"{place} of step {step}" if steps[1:] else str(place), corpus.train[index], spans)
        for step in steps
        for place, (index, spans) in enumerate(data.dataset(step).locate(step))
    )
    if checkpoint:
        worst = heapq.nlargest(WORST_SHOWN, _with_losses(sequences, checkpoint, data), key=lambda pair: pair[0])
        shown = [(f"{title}, loss {loss:.4f}", store, spans) for loss, (title, store, spans) in worst]
    else:
        shown = list(itertools.islice(sequences, MOST_SHOWN if steps[1:] else None))
    for title, store, spans in shown:
        where = ", ".join(f"{start} to {stop}" for start, stop in spans) + f" of {bucket.to_url(store.path)}"
        print(f"\n--- sequence {title}: tokens {where}{_sources(store, spans)}\n{_text(store, spans)}")
    total = sum(len(one.within(steps).steps) * one.global_batch for one in stages(cfg))
    if len(shown) < total:
        print(f"\nThese are {len(shown):,} of the {total:,} sequences.")


def _with_losses(sequences: Iterable[Located], checkpoint: str, data: TrainData) -> Iterator[tuple[float, Located]]:
    """Each one's mean over its targets."""
    loaded = storage.load(name := checkpoints.locate(checkpoint), False)
    if not data.corpus.train[0].has_vocabulary_of(load_tokenizer(name)):
        raise UserError(f"{checkpoint} has another tokenizer than this run. Name one of the run's own checkpoints.")
    collate = Collator(data.corpus.tokenizer.end_id, data.cfg.data.mask_documents)
    with connect(rank=0, world_size=1) as world:
        module = ModelWithLoss(loaded.model.to(world.device)).eval()
        for located in sequences:
            batch = collate([read_sample(*located[1:])])
            total = module.sequence_losses(*ComputeMode(world.device).to_device(*batch[:4])).item()
            yield total / max(1, count_targets(*located[1:])), located


def _sources(store: Store, spans: Spans) -> str:
    documents = (n for start, stop in spans for n in range(store.document_at(start), store.document_at(stop - 1) + 1))
    names = ["{}:{}".format(*store.source_of(n)) if store.inputs else f"document {n}" for n in documents]
    return f", from {printable(some(names, 8))}"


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
