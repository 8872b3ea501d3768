"""Validation loss and bits per byte, on a fixed sample, with every target counted once however many ranks share it."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Literal, NamedTuple

import numpy as np
import torch

from codsworth.config import mixture
from codsworth.config.schema import DataConfig
from codsworth.data.batches import RowCollator
from codsworth.data.corpus import Corpus
from codsworth.data.packing import Spans, cut_rows
from codsworth.data.samples import count_targets, read_sample, read_trained
from codsworth.data.store import Store
from codsworth.data.walks import Cursor, DocumentWalk
from codsworth.distributed import signals
from codsworth.distributed.world import World
from codsworth.evaluation.lockstep import in_lockstep
from codsworth.model.loss import ModelWithLoss
from codsworth.model.mode import ComputeMode

GOLDEN = (5**0.5 - 1) / 2


class Sample(NamedTuple):
    """Of one corpus."""

    rows: list[Spans]
    targets: int
    text_bytes: float  # that the targets stand for
    is_all: bool  # of its split


@dataclass(frozen=True)
class Validation:
    corpus: Corpus
    data: DataConfig
    weights: Sequence[float]  # of the corpora, as training has them now
    seq_len: int
    max_tokens: int | Literal["all"]
    batch_rows: int
    conventions: int  # Runs under version 1 take each split's first rows, and weight corpora by the tokens scored.

    @property
    def names(self) -> Sequence[str | None]:
        return mixture.names(self.data)

    @cached_property
    def samples(self) -> list[Sample]:
        """The corpora share max_tokens by weight. Named ones share it equally, so that no weight moves their scores."""
        shares = [1] * len(self.weights) if any(self.names) else self.weights
        samples = []
        for store, share in zip(self.corpus.val, shares):
            most = store.tokens if self.max_tokens == "all" else max(1, int(self.max_tokens * share / sum(shares)))
            samples.append(_sample(store, self._candidates(store), most if share else 0))
        return samples

    @property
    def coverage(self) -> float:
        """The share of the splits that the sample holds."""
        held = [
            store.tokens if sample.is_all else sum(stop - start - 1 for row in sample.rows for start, stop in row)
            for store, sample in zip(self.corpus.val, self.samples)
        ]
        return sum(held) / sum(store.tokens for store in self.corpus.val)

    def run(self, objective: ModelWithLoss, mode: ComputeMode, world: World) -> dict[str, float]:
        """Every rank must call this. It raises Interrupted on all of them if any got a signal."""
        collator = RowCollator(self.corpus.tokenizer.end_id, self.data.mask_documents)
        if mode.compiled:
            collator = collator.in_fixed_shapes(self.batch_rows, self.seq_len, widths=1)
        own: list[tuple[int, torch.Tensor]] = []  # each batch's corpus, and its rows' losses
        with in_lockstep(objective, world):
            for corpus, rows in list(self._batches())[world.rank :: world.world_size]:
                if signals.received:
                    break
                batch = collator([read_sample(self.corpus.val[corpus], spans) for spans in rows])
                inputs, targets = mode.on_device(batch.inputs), mode.on_device(batch.targets)
                with mode.autocast():
                    own.append(
                        (corpus, objective.row_losses(inputs, targets, *mode.layout(batch.positions, batch.starts)))
                    )
                world.progress()
        losses = [(corpus, loss) for corpus, rows in own for loss in rows.tolist()]  # Only now does the host wait.
        if signals.agreed(world):
            raise signals.Interrupted("Validation stopped on a signal.")
        gathered = [pair for share in world.gather(losses) for pair in share]
        nats = [_sum([loss for one, loss in gathered if one == corpus]) for corpus in range(len(self.samples))]
        return self._scores(nats)

    def _scores(self, nats: list[float]) -> dict[str, float]:
        scores, blended = dict[str, float](), []
        for name, weight, sample, loss in zip(self.names, self.weights, self.samples, nats):
            sums = loss, sample.targets, sample.text_bytes
            if name:
                scores |= {f"{score}/{name}": x for score, x in _per_target(*sums).items()}
            if weight and sample.targets:
                # A small split may not fill its share of the sample, and must still count as much as in training.
                factor = weight / sample.targets if self.conventions > 1 or any(self.names) else 1
                blended.append([x * factor for x in sums])
        blend = _per_target(*(_sum([sums[column] for sums in blended]) for column in range(3)))
        return blend | scores | {"n": sum(sample.targets for sample in self.samples)}

    def _batches(self) -> Iterator[tuple[int, list[Spans]]]:
        for corpus, sample in enumerate(self.samples):
            for first in range(0, len(sample.rows), self.batch_rows):
                yield corpus, sample.rows[first : first + self.batch_rows]

    def _candidates(self, store: Store) -> Iterator[Spans]:
        """Every row of a split, in an order in which the first few are spread over all of it."""
        if self.data.packing == "whole":  # Each window is a random sample of the documents.
            for window in DocumentWalk(store, Cursor(store.content, (0, 0), "whole", 0), self.seq_len).first_epoch():
                window.sort()
                yield from (window[index] for index in _spread(len(window)))
        else:
            rows = cut_rows(store, self.seq_len, self.data.packing)
            yield from ([rows.span(index)] for index in (_spread if self.conventions > 1 else range)(len(rows)))


def _spread(count: int) -> Iterator[int]:
    """Going round a split in strides of its golden section leaves no large gap, wherever it stops.

    So every source in the split gets its share, and no seed is involved.
    """
    stride = max(1, round(GOLDEN * count))
    while math.gcd(stride, count) > 1:  # so that every row comes once
        stride += 1
    return (index * stride % count for index in range(count))


def _sample(store: Store, candidates: Iterator[Spans], most: int) -> Sample:
    """The first rows, with that many targets in all, or every row."""
    rows, left, is_all = [], most, True
    for row in candidates:
        targets = count_targets(store, row)
        if targets and left:
            rows.append(row if targets <= left else _shortened(store, row, left))
        if targets > left:
            left, is_all = 0, False
            break
        left -= targets
    rows.sort()
    targeted = [(start + (index == 0), stop) for row in rows for index, (start, stop) in enumerate(row)]
    return Sample(rows, most - left, store.text_bytes(targeted), is_all)


def _shortened(store: Store, row: Spans, targets: int) -> Spans:
    """A row's beginning, up to that many targets."""
    trained = read_trained(store, row)
    tokens = 1 + (targets if trained is None else int(np.flatnonzero(trained[1:])[targets - 1]) + 1)
    kept = []
    for start, stop in row:
        if tokens > 0:
            kept.append((start, min(stop, start + tokens)))
        tokens -= stop - start
    return kept


def _per_target(nats: float, targets: float, text_bytes: float) -> dict[str, float]:
    if not targets:
        return {"val_loss": math.nan, "val_bpb": math.nan}
    return {"val_loss": nats / targets, "val_bpb": nats / math.log(2) / (text_bytes or targets)}


def _sum(values: list[float]) -> float:
    """Exact, and so the same in any order."""
    return math.fsum(values) if all(map(math.isfinite, values)) else math.nan
