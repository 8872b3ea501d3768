"""A run's data as datasets, one for each stage. A step's batch follows from the config, whatever the ranks."""

import hashlib
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from codsworth.config.schema import Config
from codsworth.config.stages import Stage, stage_at, stages_from
from codsworth.data.corpus import Corpus
from codsworth.data.packing import Spans
from codsworth.data.position import Position, Reader, beginning, is_position, open_walks
from codsworth.data.store import Store
from codsworth.data.walks import has_rows
from codsworth.errors import UserError

HASH_BITS = 48  # A sum of these over 2**15 ranks still fits a 64-bit integer.
NO_TARGET = -100


def as_sample(tokens: np.ndarray, place: int = 0, trained: np.ndarray | None = None) -> dict[str, Any]:
    """A row holds one token more than the context: the target of each input is the token after it.

    `place` is the row's index in its global batch. The rows' hashes add up to the batch's, in any order.
    """
    digest = hashlib.sha256(place.to_bytes(8) + tokens.tobytes()).digest()
    row_hash = int.from_bytes(digest[:8]) % 2**HASH_BITS
    labels = tokens[1:] if trained is None else np.where(trained[1:], tokens[1:], NO_TARGET)
    return {"input_ids": tokens[:-1], "labels": labels, "place": place, "hash": row_hash}


def read_sample(store: Store, spans: Spans, place: int = 0) -> dict[str, Any]:
    sample = as_sample(read_tokens(store, spans), place, read_trained(store, spans))
    if store.has_masks:  # Some templates end each turn with the end-of-text id, so that cannot tell.
        sample["ends_document"] = np.concatenate([store.ends_document(*span) for span in spans])[:-1]
    return sample


def read_tokens(store: Store, spans: Spans) -> np.ndarray:
    return np.concatenate([store.read(*span) for span in spans])


def read_trained(store: Store, spans: Spans) -> np.ndarray | None:
    """Which of a row's tokens are trained on. In chat data that is the assistant's, and in plain text all: None."""
    return np.concatenate([store.trained(*span) for span in spans]) if store.has_masks else None


def count_targets(store: Store, spans: Spans) -> int:
    trained = read_trained(store, spans)
    return sum(stop - start for start, stop in spans) - 1 if trained is None else int(trained[1:].sum())


@dataclass(frozen=True)
class StageSamples:
    """Already mixed and shuffled, so a loader reads it in order, a global batch at a time."""

    stage: Stage
    steps: range  # those of the stage that are still to come
    reader: Reader

    def __len__(self) -> int:
        return len(self.steps) * self.stage.global_batch

    def __getitem__(self, index: int) -> dict[str, Any]:
        return self.__getitems__([index])[0]

    def __getitems__(self, indices: Sequence[int]) -> list[dict[str, Any]]:
        return [
            read_sample(self.reader.walks[corpus].store, spans, index % self.stage.global_batch)
            for index, (corpus, spans) in zip(indices, self.reader.rows(indices))
        ]

    def rows(self, step: int) -> list[tuple[int, Spans]]:
        """For each row of a step's global batch, its corpus and where in that it lies."""
        first = self.steps.index(step) * self.stage.global_batch
        return self.reader.rows(range(first, first + self.stage.global_batch))

    def targets(self, step: int) -> int:
        """The real targets in a step's global batch. Each rank works this out, so that none has to ask the others."""
        walks = self.reader.walks
        read = [walk for walk, weight in zip(walks, self.stage.weights) if weight]
        if all(walk.is_always_full and not walk.store.has_masks for walk in read):
            return self.stage.global_batch * self.stage.seq_len
        return sum(count_targets(walks[corpus].store, spans) for corpus, spans in self.rows(step))

    def position(self, step: int) -> Position:
        """Once `step` is done."""
        return self.reader.after((step + 1 - self.steps.start) * self.stage.global_batch, step)


class Samples:
    """All that a run reads after its `first` position. Each stage goes on from where the one before left off."""

    def __init__(self, corpus: Corpus, config: Config, first: Position | None = None) -> None:
        self.first, self.config = first or beginning(corpus, config), config
        self._stages = stages_from(config, self.first.step + 1)
        self._walks = open_walks(corpus, self.first, self._stages[0].seq_len)
        for index, walk in enumerate(self._walks):
            if not has_rows(walk) and any(stage.weights[index] for stage in self._stages):
                context = walk.cursor.block or walk.seq_len
                staged = context != config.train.seq_len
                raise UserError(
                    f"The corpus in {walk.store.path} has {walk.store.tokens} training tokens, too few for one "
                    f"sequence of {'the longest context in train.stages, ' if staged else 'train.seq_len='}{context}. "
                    f"Add text, or {'set data.packing=whole' if staged else 'lower train.seq_len'}."
                )
        self._current = self._following(self.first)

    def at(self, step: int) -> StageSamples:
        """Those of the stage that holds `step`."""
        if step < self._current.steps.start:
            self._current = self._following(self.first)
        while step >= self._current.steps.stop:
            self._current = self._following(self._current.position(self._current.steps[-1]))
        return self._current

    def go_to(self, position: Position) -> None:
        """A shortcut to a position that the run has saved. Working it out could mean packing all that came before."""
        self._current = self._following(position)

    def position(self, step: int) -> Position:
        """Once `step` is done."""
        is_near = step == self._current.steps.start - 1
        return (self._current if is_near else self.at(step)).position(step)

    def epochs(self) -> list[tuple[float, float]]:
        """How much of each corpus has been read at the first position, and will have been at the run's end."""
        before = [walk.epochs() for walk in self._walks]
        after = list(before)
        for stage in self._stages:
            reader = Reader(self.first, self._walks, stage.weights, stage.seq_len)
            steps = stage.among(range(self.first.step + 1, stage.steps.stop))
            for index, rows in enumerate(reader.taken(len(steps) * stage.global_batch)):
                after[index] += rows and reader.walks[index].epochs(rows) - reader.walks[index].epochs()
        return list(zip(before, after))

    def _following(self, position: Position) -> StageSamples:
        stage = stage_at(self.config, position.step + 1)
        reader = Reader(position, self._walks, stage.weights, stage.seq_len)
        return StageSamples(stage, range(position.step + 1, stage.steps.stop), reader)


@dataclass(frozen=True)
class DataPosition:
    """The data's part of a checkpoint. It is the same on every rank."""

    samples: Samples
    steps_done: Callable[[], int]

    def state_dict(self) -> dict[str, Any]:
        step = self.steps_done()
        return self.samples.position(step).to_dict() | {"seq_len": stage_at(self.samples.config, step).seq_len}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Only a shortcut, so it can pass over an older format, and over a parent's state."""
        if is_position(state) and state["step"] > self.samples.first.step:
            self.samples.go_to(Position.from_dict(state))
