"""Validation loss and bits per byte, on a fixed sample, with every target counted once however many ranks share it."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import chain
from typing import Any, Literal, NamedTuple

import numpy as np
import torch

from codsworth.config.schema import DataConfig
from codsworth.config.stages import corpus_names
from codsworth.data.corpus import Corpus
from codsworth.data.dataset import Collator, count_targets, read_sample, read_trained
from codsworth.data.shuffle import Cursor, DocumentShuffle, cut_blocks
from codsworth.data.store import Spans, Store
from codsworth.distributed import signals
from codsworth.distributed.world import World
from codsworth.errors import UserError
from codsworth.evaluation.lockstep import in_lockstep
from codsworth.files import digest
from codsworth.model.loss import ModelWithLoss
from codsworth.tuning.hardware import ComputeMode

GOLDEN = (5**0.5 - 1) / 2


class Subset(NamedTuple):
    """Of one corpus."""

    sequences: list[Spans]
    targets: int
    text_bytes: float  # that the targets stand for
    is_all: bool  # of its split


@dataclass
class Validation:
    corpus: Corpus
    data: DataConfig
    weights: Sequence[float]  # of the corpora, as training has them now
    seq_len: int
    max_tokens: int | Literal["all"]
    batch_size: int

    @cached_property
    def samples(self) -> list[Subset]:
        """The corpora share max_tokens by weight. Named ones share it equally, so that no weight moves their scores."""
        parts = [1] * len(self.weights) if any(corpus_names(self.data)) else self.weights
        samples = []
        for store, seen, part in zip(self.corpus.val, self.corpus.seen, parts):
            most = store.tokens if self.max_tokens == "all" else max(1, int(self.max_tokens * part / sum(parts)))
            candidates = (_without(seen, store, one) if seen else one for one in self._candidates(store))
            samples.append(_sample(store, filter(None, candidates), most if part else 0))
        if not any(weight and sample.targets for weight, sample in zip(self.weights, samples)):
            raise UserError(
                f"No validation text is left to score: it is trained on, or has no answer within {self.seq_len} "
                "tokens. Raise train.seq_len, or set data.val_source."
            )
        return samples

    @cached_property
    def text(self) -> str:
        """A hash of the text that the blended score is of. Which part of a split is sampled depends on the tokens."""
        parts = [
            (text, round(weight / sum(self.weights), 6), None if sample.is_all else (store.content, sample.targets))
            for text, weight, sample, store in zip(self.corpus.val_texts(), self.weights, self.samples, self.corpus.val)
            if weight
        ]
        return digest(sorted(parts, key=repr))[:8]

    @property
    def coverage(self) -> float:
        """The fraction of the splits that the sample holds."""
        held = [
            store.tokens
            if sample.is_all
            else sum(stop - start - 1 for sequence in sample.sequences for start, stop in sequence)
            for store, sample in zip(self.corpus.val, self.samples)
        ]
        return sum(held) / sum(store.tokens for store in self.corpus.val)

    def run(self, module: ModelWithLoss, mode: ComputeMode, world: World) -> dict[str, Any]:
        """Every rank must call this. It raises Interrupted on all of them if any got a signal."""
        fixed_shape = (self.seq_len, self.batch_size) if mode.compiled else ()
        collator = Collator(self.corpus.tokenizer.end_id, self.data.mask_documents, *fixed_shape)
        own: list[list[torch.Tensor]] = [[] for _ in self.samples]  # by corpus: the losses of each batch's sequences
        work = [
            (corpus, sample.sequences[first : first + self.batch_size])
            for corpus, sample in enumerate(self.samples)
            for first in range(0, len(sample.sequences), self.batch_size)
        ]
        with in_lockstep(module, world):
            for corpus, sequences in work[world.rank :: world.world_size]:
                if signals.received:
                    break
                batch = collator([read_sample(self.corpus.val[corpus], spans) for spans in sequences])
                with mode.autocast():
                    own[corpus].append(module.sequence_losses(*mode.to_device(*batch[:4])))
                world.progress()
        signals.stop_if_agreed(world, "Validation")
        # Only now does the host wait for the device.
        gathered = world.gather([[loss for batch in batches for loss in batch.tolist()] for batches in own])
        nats = [_sum(list(chain(*losses))) for losses in zip(*gathered)]

        scores = dict[str, float]()
        blended = []
        for name, weight, sample, loss in zip(corpus_names(self.data), self.weights, self.samples, nats):
            sums = loss, sample.targets, sample.text_bytes
            if name:
                scores |= {f"{score}/{name}": x for score, x in _per_target(*sums).items()}
            if weight and sample.targets:
                # A small split may not fill its part of the sample, and must still count as much as in training.
                blended.append([x * (weight / sample.targets) for x in sums])
        blend = _per_target(*(_sum([sums[column] for sums in blended]) for column in range(3)))
        return blend | scores | {"val_text": self.text, "n": sum(sample.targets for sample in self.samples)}

    def _candidates(self, store: Store) -> Iterator[Spans]:
        """Every sequence of a split, in an order in which the first few are spread over all of it."""
        cursor = Cursor.first(store, (0, 0), self.data, 0)
        if cursor.packing == "whole" or cursor.whole_turns:  # Each window is a random sample of the documents.
            for window in DocumentShuffle(store, cursor, self.seq_len).first_epoch():
                window.sort()
                yield from (window[index] for index in _spread(len(window)))
        else:
            sequences = cut_blocks(store, self.seq_len, self.data.packing)
            yield from ([sequences.span(index)] for index in _spread(len(sequences)))


def _without(documents: set[int], store: Store, sequence: Spans) -> Spans:
    kept = []
    for start, stop in sequence:
        first, last = map(store.document_at, (start, stop - 1))
        others = [store.span_of(one) for one in range(first, last + 1) if one not in documents]
        kept += [(max(start, begin), min(stop, end)) for begin, end in others]
    return kept


def _spread(count: int) -> Iterator[int]:
    """Going round a split in strides of its golden section leaves no large gap, wherever it stops.

    So every source in the split gets its part, and no seed is involved.
    """
    stride = max(1, round(GOLDEN * count))
    while math.gcd(stride, count) > 1:  # so that every sequence comes once
        stride += 1
    return (index * stride % count for index in range(count))


def _sample(store: Store, candidates: Iterator[Spans], most: int) -> Subset:
    """The first sequences, with that many targets in all, or every sequence."""
    sequences = []
    left = most
    is_all = True
    for sequence in candidates:
        targets = count_targets(store, sequence)
        if targets and left:
            sequences.append(sequence if targets <= left else _truncated(store, sequence, left))
        if targets > left:
            left = 0
            is_all = False
            break
        left -= targets
    sequences.sort()
    targeted = [(start + (index == 0), stop) for sequence in sequences for index, (start, stop) in enumerate(sequence)]
    return Subset(sequences, most - left, store.text_bytes(targeted), is_all)


def _truncated(store: Store, sequence: Spans, targets: int) -> Spans:
    """A sequence's beginning, up to that many targets."""
    trained = read_trained(store, sequence)
    tokens = 1 + (targets if trained is None else int(np.flatnonzero(trained[1:])[targets - 1]) + 1)
    kept = []
    for start, stop in sequence:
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
