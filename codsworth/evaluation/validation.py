"""Validation loss and bits per byte, on a fixed sample, with every target counted once however many ranks share it."""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property

import torch

from codsworth.cluster import signals
from codsworth.cluster.world import World
from codsworth.data.batches import RowCollator
from codsworth.data.corpus import Corpus
from codsworth.data.packing import Rows, cut_rows
from codsworth.data.samples import as_sample
from codsworth.model.loss import Objective
from codsworth.model.mode import ComputeMode

Span = tuple[int, int]  # where a row starts and stops in its split
GOLDEN = (5**0.5 - 1) / 2


@dataclass(frozen=True)
class Validation:
    corpus: Corpus
    seq_len: int
    packing: str
    mask_documents: bool
    max_tokens: int
    batch_rows: int
    conventions: int  # Runs under version 1 take each split's first rows, and weight corpora by the tokens scored.

    @cached_property
    def samples(self) -> list[list[Span]]:
        """For each corpus, rows that hold up to its weight's share of max_tokens."""
        total, spread = sum(self.corpus.weights), self.conventions > 1
        return [
            _sample(cut_rows(store, self.seq_len, self.packing), max(1, int(self.max_tokens * weight / total)), spread)
            for store, weight in zip(self.corpus.val, self.corpus.weights)
        ]

    @property
    def is_partial(self) -> bool:
        return sum(store.tokens for store in self.corpus.val) - 1 > self.max_tokens

    def run(self, objective: Objective, mode: ComputeMode, world: World) -> dict[str, float]:
        """Every rank must call this. It raises Interrupted on all of them if any got a signal."""
        collator = RowCollator(self.corpus.tokenizer.end_id, self.mask_documents)
        if mode.compiled:
            collator = collator.in_fixed_shapes(self.batch_rows, self.seq_len, widths=1)
        own: list[tuple[int, torch.Tensor]] = []  # each batch's corpus, and its rows' losses
        for corpus, spans in list(self._batches())[world.rank :: world.world_size]:
            if signals.received:
                break
            batch = collator([as_sample(self.corpus.val[corpus].read(*span)) for span in spans])
            inputs, targets = mode.on_device(batch.inputs), mode.on_device(batch.targets)
            with mode.autocast():
                own.append((corpus, objective.row_losses(inputs, targets, *mode.layout(batch.positions, batch.starts))))
            world.progress()
        losses = [(corpus, loss) for corpus, rows in own for loss in rows.tolist()]  # Only now does the host wait.
        if signals.agreed(world):
            raise signals.Interrupted("Validation stopped on a signal.")
        gathered = [pair for share in world.gather(losses) for pair in share]
        nats = [_sum([loss for one, loss in gathered if one == corpus]) for corpus in range(len(self.samples))]
        return self._scores(nats)

    @cached_property
    def _sizes(self) -> tuple[list[int], list[float]]:
        """Each corpus's targets in the sample, and the bytes of text that they stand for."""
        targets = [[(start + 1, stop) for start, stop in spans] for spans in self.samples]
        counts = [sum(stop - start for start, stop in spans) for spans in targets]
        return counts, [store.text_bytes(spans) for store, spans in zip(self.corpus.val, targets)]

    def _scores(self, nats: list[float]) -> dict[str, float]:
        counts, text_bytes = self._sizes
        # A small split may not fill its share of the sample, and must still count as much as it does in training.
        factors = [weight / count if self.conventions > 1 else 1 for weight, count in zip(self.corpus.weights, counts)]
        loss, count, size = (_sum([x * f for x, f in zip(column, factors)]) for column in (nats, counts, text_bytes))
        return {"val_loss": loss / count, "val_bpb": loss / math.log(2) / (size or count), "n": sum(counts)}

    def _batches(self) -> Iterator[tuple[int, list[Span]]]:
        for corpus, spans in enumerate(self.samples):
            for first in range(0, len(spans), self.batch_rows):
                yield corpus, spans[first : first + self.batch_rows]


def _sample(rows: Rows, targets: int, spread: bool) -> list[Span]:
    """Rows with that many targets in all, or every row.

    Going round the split in strides of its golden section leaves no large gap, wherever it stops. So every source in
    the split gets its share, and no seed is involved.
    """
    stride = max(1, round(GOLDEN * len(rows))) if spread else 1
    while math.gcd(stride, len(rows)) > 1:  # so that every row comes once
        stride += 1
    spans = []
    for index in range(len(rows)):
        start, stop = rows.span(index * stride % len(rows))
        spans.append((start, min(stop, start + targets + 1)))
        if (targets := targets - (stop - start - 1)) <= 0:
            break
    return sorted(spans)


def _sum(values: list[float]) -> float:
    """Exact, and so the same in any order."""
    return math.fsum(values) if all(map(math.isfinite, values)) else math.nan
