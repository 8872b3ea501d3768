"""The batch at each step. It follows from the stores, the config and the step, whatever the number of ranks.

In a run without stages, the batch at step n is sequences (n - 1) * global_batch to n * global_batch of one long list:

    sampler.py   which corpus of a mixture each sequence of that list comes from
    shuffle.py   where in that corpus's store it lies; by default, sequence i is the block at permute(i) * seq_len
    store.py     its tokens
    loader.py    which rank and micro-batch it goes to

`codsworth inspect RUN --step 7` prints a step's batch as text.
"""

import hashlib
import math
from collections.abc import Generator, Sequence
from contextlib import closing
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import torch
from loguru import logger
from numpy.lib.stride_tricks import sliding_window_view
from torch import Tensor

from codsworth.config.schema import Config
from codsworth.config.stages import Stage, block_length, stages_from
from codsworth.data.corpus import Corpus
from codsworth.data.exclusion import exclude
from codsworth.data.loader import MapDataset, create_distributed_dataloader, prefetch
from codsworth.data.sampler import Position, Sampler, open_shuffle
from codsworth.data.shuffle import Cursor
from codsworth.data.store import Spans, Store
from codsworth.distributed.world import World
from codsworth.errors import UserError
from codsworth.model.loss import IGNORE_INDEX

HASH_BITS = 48  # A sum of such hashes over 2**15 ranks still fits a 64-bit integer.
Sample = dict[str, Any]  # one sequence: see `as_sample`


class MicroBatch(NamedTuple):
    inputs: Tensor  # (B, T)
    targets: Tensor  # (B, T): the token after each input, or IGNORE_INDEX
    positions: Tensor | None  # (B, T), counted from each document's start, with data.mask_documents
    starts: Tensor | None  # those documents' bounds in the flattened batch: flash attention's cu_seqlens
    place: int  # the index of its first sequence in the global batch
    hash: int


class Batch(NamedTuple):
    micro_batches: list[MicroBatch]  # this rank's part of the global batch
    num_targets: int  # in the whole global batch, which is what the summed loss is divided by


class TrainData:
    """All that a run reads after its `first` position. Each stage goes on from where the one before left off."""

    def __init__(self, corpus: Corpus, cfg: Config, first: Position | None = None) -> None:
        self.corpus = corpus
        self.cfg = cfg
        self.first = first or initial_position(corpus, cfg)
        if cfg.data.exclude:
            exclude(corpus.train, cfg.data.exclude)
        self._stages = stages_from(cfg, self.first.step + 1)
        seq_len = self._stages[0].seq_len
        self._shuffles = [open_shuffle(store, at, seq_len) for store, at in zip(corpus.train, self.first.corpora)]
        for index, shuffle in enumerate(self._shuffles):
            if shuffle.is_empty and any(stage.weights[index] for stage in self._stages):
                raise UserError(
                    f"The corpus in {shuffle.store.path} has {shuffle.store.tokens} training tokens, too few for one "
                    f"sequence of {shuffle.cursor.block or seq_len}. Add text, or lower train.seq_len and any stage's."
                )
        self.go_to(self.first)

    def batches(self, steps: range, micro_batch: int, compiled: bool, world: World) -> Generator[Batch, None, None]:
        """This rank's batch for each of these steps, which lie in one stage. Close it to end the loader's workers."""
        if not steps:
            return
        dataset = self.dataset(steps.start)
        end_id = self.corpus.tokenizer.end_id
        skip = dataset.steps.index(steps.start)
        loader = load_micro_batches(dataset, dataset.stage, end_id, self.cfg, micro_batch, compiled, world, skip)
        with closing(loader):
            for step, micro_batches in zip(steps, loader):
                yield Batch(micro_batches, dataset.count_targets(step))

    def dataset(self, step: int) -> "StageDataset":
        """That of the stage which holds `step`."""
        if step < self._dataset.steps.start:
            self.go_to(self.first)
        while step >= self._dataset.steps.stop:
            self.go_to(self._dataset.position(self._dataset.steps[-1]))
        return self._dataset

    def position(self, step: int) -> Position:
        """Once `step` is done."""
        is_current = step == self._dataset.steps.start - 1
        return (self._dataset if is_current else self.dataset(step)).position(step)

    def go_to(self, position: Position) -> None:
        """A shortcut to a position that the run has saved. Working it out could mean packing all that came before."""
        step = position.step + 1
        stage = next((stage for stage in self._stages if step in stage.steps), self._stages[-1])
        sampler = Sampler(self._shuffles, position, stage.weights, stage.seq_len)
        self._dataset = StageDataset(stage, range(step, stage.steps.stop), sampler)

    def epochs(self) -> list[tuple[float, float]]:
        """How much of each corpus has been read at the first position, and will have been at the run's end."""
        before = [shuffle.epochs() for shuffle in self._shuffles]
        after = list(before)
        for stage in self._stages:
            sampler = Sampler(self._shuffles, self.first, stage.weights, stage.seq_len)
            steps = stage.steps.stop - max(stage.steps.start, self.first.step + 1)
            for index, count in enumerate(sampler.count_by_corpus(steps * stage.global_batch)):
                if count:
                    after[index] += sampler.shuffles[index].epochs(count) - sampler.shuffles[index].epochs()
        return list(zip(before, after))


def check_conversations_fit(corpus: Corpus, cfg: Config, step: int) -> None:
    """Counts those that are too long for a stage after `step`, and refuses if that is most of them."""
    for index, store in enumerate(corpus.train):
        lengths = {stage.seq_len for stage in stages_from(cfg, step + 1) if store.has_masks and stage.weights[index]}
        for seq_len in sorted(lengths):
            spans = sliding_window_view(store.offsets, 2)
            needed = np.diff(store.whole_turns(spans, store.tokens))[:, 0] - 1
            too_long = needed > seq_len
            left_out = (np.diff(store.whole_turns(spans, seq_len)) == 0).sum()
            said = f"{too_long.sum():,} of the {len(spans):,} conversations in {store.path} exceed {seq_len} tokens"
            if too_long.mean() > 0.5:
                most, nearly_all = np.quantile(needed, [0.5, 0.95], method="higher")
                raise UserError(
                    f"{said}. Set train.seq_len, or that of their stage, to {nearly_all}, which fits 95% of them, or "
                    f"at least to {most}."
                )
            if too_long.any():
                logger.info(f"{said}: {left_out:,} are left out, and the others end after their last whole turn.")


def initial_position(corpus: Corpus, cfg: Config, step: int = 0) -> Position:
    """Nothing read yet, and every corpus shuffled to suit the sequence lengths of all steps after `step`."""
    stages = stages_from(cfg, step + 1)
    packing = cfg.data.packing
    # Unless they are packed, the sequences of one length are no fixed number of another's.
    by_documents = packing == "whole" or (packing == "padded" and len({stage.seq_len for stage in stages}) > 1)
    block = 0 if by_documents else block_length(stages)
    cursors = (Cursor.first(store, (cfg.seed, index), cfg.data, block) for index, store in enumerate(corpus.train))
    return Position(step, 0, tuple(cursors))


@dataclass
class StageDataset:
    """A map-style dataset that is already mixed and shuffled. A loader reads it in order, a global batch at a time."""

    stage: Stage
    steps: range  # those of the stage that are still to come
    sampler: Sampler

    def __len__(self) -> int:
        return len(self.steps) * self.stage.global_batch

    def __getitem__(self, index: int) -> Sample:
        return self.__getitems__([index])[0]

    def __getitems__(self, indices: Sequence[int]) -> list[Sample]:
        return [
            read_sample(self.sampler.shuffles[corpus].store, spans, index % self.stage.global_batch)
            for index, (corpus, spans) in zip(indices, self.sampler.locate(indices))
        ]

    def locate(self, step: int) -> list[tuple[int, Spans]]:
        """The batch at a step: for each of its sequences, the corpus and where in that store it lies."""
        first = self.steps.index(step) * self.stage.global_batch
        return self.sampler.locate(range(first, first + self.stage.global_batch))

    def count_targets(self, step: int) -> int:
        """In a step's global batch. Each rank works this out, so that none has to ask the others."""
        shuffles = self.sampler.shuffles
        used = [shuffle for shuffle, weight in zip(shuffles, self.stage.weights) if weight]
        if all(one.is_always_full and not (one.store.has_masks or len(one.store.excluded)) for one in used):
            return self.stage.global_batch * self.stage.seq_len
        return sum(count_targets(shuffles[corpus].store, spans) for corpus, spans in self.locate(step))

    def position(self, step: int) -> Position:
        """Once `step` is done."""
        return self.sampler.advance((step + 1 - self.steps.start) * self.stage.global_batch, step)


def as_sample(tokens: np.ndarray, place: int = 0, trained: np.ndarray | None = None) -> Sample:
    """seq_len + 1 tokens make a sequence: the target of each input is the token after it.

    `place` is its index in the global batch. The sequences' hashes add up to the batch's, in any order.
    """
    digest = hashlib.sha256(place.to_bytes(8) + tokens.tobytes()).digest()
    labels = tokens[1:] if trained is None else np.where(trained[1:], tokens[1:], IGNORE_INDEX)
    return {
        "input_ids": tokens[:-1],
        "labels": labels,
        "place": place,
        "hash": int.from_bytes(digest[:8]) % 2**HASH_BITS,
    }


def read_sample(store: Store, spans: Spans, place: int = 0) -> Sample:
    sample = as_sample(read_tokens(store, spans), place, read_trained(store, spans))
    if store.has_masks:  # Some chat templates end each turn with the end-of-text id, so that cannot tell.
        sample["ends_document"] = np.concatenate([store.ends_document(*span) for span in spans])[:-1]
    return sample


def read_tokens(store: Store, spans: Spans) -> np.ndarray:
    tokens = np.concatenate([store.read(*span) for span in spans])
    return tokens if (excluded := _excluded(store, spans)) is None else np.where(excluded, store.marks[1], tokens)


def read_trained(store: Store, spans: Spans) -> np.ndarray | None:
    """Which tokens are trained on. In chat data that is the assistant's, and in plain text all of them: None."""
    trained = np.concatenate([store.trained(*span) for span in spans]) if store.has_masks else None
    if (excluded := _excluded(store, spans)) is None:
        return trained
    return ~excluded if trained is None else trained & ~excluded


def _excluded(store: Store, spans: Spans) -> np.ndarray | None:
    """Which tokens belong to documents of data.exclude, if any do."""
    if len(store.excluded) and (found := np.concatenate([store.is_excluded(*span) for span in spans])).any():
        return found
    return None


def count_targets(store: Store, spans: Spans) -> int:
    trained = read_trained(store, spans)
    return sum(stop - start for start, stop in spans) - 1 if trained is None else int(trained[1:].sum())


@dataclass
class Collator:
    """Stacks sequences into a micro-batch, padded on the right."""

    end_id: int
    mask_documents: bool = False
    # A compiled model compiles anew for each shape. These two keep the shapes few.
    pad_to_multiple_of: int = 1
    batch_size: int = 0  # Sequences without any target fill a smaller micro-batch up to this.

    def __call__(self, samples: Sequence[Sample]) -> MicroBatch:
        longest = max(len(sample["labels"]) for sample in samples)
        multiple = self.pad_to_multiple_of
        shape = max(len(samples), self.batch_size), -(-longest // multiple) * multiple
        inputs = np.full(shape, self.end_id)
        targets = np.full(shape, IGNORE_INDEX)
        ends = np.zeros(shape, bool)
        for index, sample in enumerate(samples):
            ids = sample["input_ids"]
            inputs[index, : len(ids)] = ids
            targets[index, : len(ids)] = sample["labels"]
            ends[index, : len(ids)] = sample.get("ends_document", ids == self.end_id)
        positions = starts = None
        if self.mask_documents:
            is_start = torch.from_numpy(ends).roll(1, 1)
            is_start[:, 0] = True
            columns = torch.arange(shape[1])
            positions = columns - (columns * is_start).cummax(1).values  # the distance to the latest start
            starts = torch.cat([is_start.flatten().nonzero()[:, 0], torch.tensor([inputs.size])])
        place = samples[0]["place"]
        summed_hash = sum(sample["hash"] for sample in samples)
        return MicroBatch(torch.from_numpy(inputs), torch.from_numpy(targets), positions, starts, place, summed_hash)


def load_micro_batches(
    dataset: MapDataset,
    stage: Stage,
    end_id: int,
    cfg: Config,
    micro_batch: int,
    compiled: bool,
    world: World,
    skip: int = 0,
) -> Generator[list[MicroBatch], None, None]:
    """For each step but the first `skip`, this rank's part of the global batch, in micro-batches."""
    few_shapes = (stage.seq_len // math.gcd(stage.seq_len, 4), micro_batch) if compiled else ()  # at most four widths
    cuda = world.device.type == "cuda"  # On a CPU, a worker would only take a core from the model.
    loader = create_distributed_dataloader(
        dataset,
        micro_batch,
        global_batch=stage.global_batch,
        same_micro_batches=cfg.train.bitwise,
        shuffle=False,  # The dataset comes shuffled.
        collate_fn=Collator(end_id, cfg.data.mask_documents, *few_shapes),
        rank=world.rank,
        world_size=world.world_size,
        num_workers=(2 if cuda else 0) if cfg.data.num_workers == "auto" else cfg.data.num_workers,
        prefetch_factor=cfg.data.prefetch_factor,
        pin_memory=cuda and cfg.data.pin_memory,
    )
    loader.load_state_dict({"epoch": 0, "batches": skip})
    return prefetch(loader)
