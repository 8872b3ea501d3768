"""A run's data as a dataset: sample n is the nth row that the run trains on, whatever the ranks."""

import hashlib
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from codsworth.config.schema import Config
from codsworth.data.corpus import Corpus
from codsworth.data.loader import DistributedLoader
from codsworth.data.order import SampleOrder
from codsworth.data.packing import cut_rows
from codsworth.errors import UserError

HASH_BITS = 48  # A sum of these over 2**15 ranks still fits a 64-bit integer.
Span = tuple[int, int, int]  # a corpus, and where a row starts and stops in its stream of tokens


def as_sample(tokens: np.ndarray, place: int = 0) -> dict[str, Any]:
    """A row holds one token more than the context: the target of each input is the token after it.

    `place` is the row's index in its global batch. The rows' hashes add up to the batch's, in any order.
    """
    digest = hashlib.sha256(place.to_bytes(8) + tokens.tobytes()).digest()
    row_hash = int.from_bytes(digest[:8]) % 2**HASH_BITS
    return {"input_ids": tokens[:-1], "labels": tokens[1:], "place": place, "hash": row_hash}


class Samples:
    """Already mixed and shuffled, so a loader reads it in order, a global batch at a time."""

    def __init__(self, corpus: Corpus, config: Config, offset: int = 0) -> None:
        """`offset` is how many samples a branched run is ahead of a fresh one."""
        self.seq_len, self.packed = config.train.seq_len, config.data.packing == "packed"
        self.global_batch, self.steps, self.offset = config.train.global_batch, config.train.steps, offset
        self.rows = [cut_rows(store, self.seq_len, config.data.packing) for store in corpus.train]
        for rows in self.rows:
            if not len(rows):
                raise UserError(
                    f"The corpus in {rows.store.path} has {rows.store.tokens} training tokens, too few for one "
                    f"sequence of train.seq_len={self.seq_len}. Add text, or lower train.seq_len."
                )
        self.order = SampleOrder([len(rows) for rows in self.rows], corpus.weights, config.seed)

    def __len__(self) -> int:
        return self.steps * self.global_batch

    def __getitem__(self, index: int) -> dict[str, Any]:
        return self.__getitems__([index])[0]

    def __getitems__(self, indices: Sequence[int]) -> list[dict[str, Any]]:
        spans = self._spans_at(indices)
        return [as_sample(self.read(span), index % self.global_batch) for index, span in zip(indices, spans)]

    def skip(self, batches: int) -> None:
        self.offset += batches * self.global_batch

    def position(self, step: int) -> int:
        """Samples consumed once `step` is done."""
        return self.offset + step * self.global_batch

    def spans(self, step: int) -> list[Span]:
        """The rows of a step's global batch. Steps count from 1."""
        return self._spans_at(range((step - 1) * self.global_batch, step * self.global_batch))

    def targets(self, step: int) -> int:
        """The real targets in a step's global batch. Each rank works this out, so that none has to ask the others."""
        if self.packed:
            return self.global_batch * self.seq_len
        return sum(stop - start - 1 for _, start, stop in self.spans(step))

    def read(self, span: Span) -> np.ndarray:
        corpus, start, stop = span
        return self.rows[corpus].store.read(start, stop)

    def _spans_at(self, indices: Sequence[int]) -> list[Span]:
        chosen = self.order.rows(self.offset + np.array(indices, np.int64))
        return [(corpus, *self.rows[corpus].span(row)) for corpus, row in chosen]


@dataclass(frozen=True)
class DataPosition:
    """How far a run has read: the data's part of a checkpoint. It is the same on every rank."""

    samples: Samples
    loader: DistributedLoader

    def state_dict(self) -> dict[str, Any]:
        handed_out = self.loader.state_dict()
        step = handed_out["epoch"] * len(self.loader) + handed_out["batches"]
        position = self.samples.position(step)
        corpora = [
            {"store": rows.store.fingerprint, "rows": taken}
            for rows, taken in zip(self.samples.rows, self.samples.order.taken(position))
        ]
        return {"step": step, "samples": position, "seq_len": self.samples.seq_len, "corpora": corpora}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """A branch may have another global batch than the one that took these steps."""
        self.samples.offset = state["samples"] - state["step"] * self.samples.global_batch
        self.loader.load_state_dict({"epoch": 0, "batches": state["step"]})
