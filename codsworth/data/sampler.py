"""Which sequence comes next: the corpora take turns by their weights, and each gives the next of its own shuffle.

There is no random state. A Position says how far a run has read, and all that follows is arithmetic.
"""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from fractions import Fraction
from functools import lru_cache
from typing import Any

import numpy as np
import pydantic
from pydantic_core import to_jsonable_python

from codsworth.data.shuffle import BlockShuffle, Cursor, DocumentShuffle, cut_blocks
from codsworth.data.store import Spans, Store

LONGEST_PERIOD = 100_000  # of the pattern of turns
Shuffle = BlockShuffle | DocumentShuffle


@dataclass(frozen=True)
class Position:
    """The data's part of a checkpoint, which holds these fields by name. It is the same on every rank."""

    step: int  # the last one done
    samples: int  # sequences that have been read or skipped
    corpora: tuple[Cursor, ...]
    quotas: tuple[int, ...] = ()  # the mixture's weights, as whole numbers, when the last sequence was read
    turn: int = 0  # sequences since they last changed
    set_aside: tuple[Cursor, ...] = ()  # corpora that a branch has dropped, and a later one may take up again

    def to_dict(self) -> dict[str, Any]:
        return to_jsonable_python(self)

    @staticmethod
    def from_dict(saved: Mapping[str, Any]) -> "Position":
        return pydantic.TypeAdapter(Position).validate_python(saved)


def open_shuffle(store: Store, cursor: Cursor, seq_len: int) -> Shuffle:
    if cursor.block:
        return BlockShuffle(store, cursor, seq_len, cut_blocks(store, cursor.block, cursor.packing))
    return DocumentShuffle(store, cursor, seq_len)


class Sampler:
    """The sequences that follow a position, for as long as the weights and the sequence length stay as they are.

    The corpora take turns in a repeating pattern, in which each is always within one sequence of its weight.
    """

    def __init__(self, shuffles: Sequence[Shuffle], position: Position, weights: Sequence[float], seq_len: int) -> None:
        """`shuffles` are any over the same stores. They are moved to the position, and keep their indexes."""
        self.shuffles = [replace(one, cursor=at, seq_len=seq_len) for one, at in zip(shuffles, position.corpora)]
        self._position = position
        self._quotas = _quotas(weights)
        self._corpus, self._nth = _pattern(self._quotas)
        self._turn = position.turn if position.quotas == self._quotas else 0
        self._had = self._turns_among(self._turn)

    def locate(self, indices: Sequence[int]) -> list[tuple[int, Spans]]:
        """For each of these sequences, counted from the position: its corpus, and where in that store it lies."""
        corpora, nth = self.turns(np.array(indices, np.int64))
        spans = {one: iter(self.shuffles[one].spans(nth[corpora == one].tolist())) for one in set(corpora.tolist())}
        return [(corpus, next(spans[corpus])) for corpus in corpora.tolist()]

    def turns(self, indices: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Each sequence's corpus, and its index within that."""
        period, slot = np.divmod(self._turn + indices, len(self._corpus))
        corpora = self._corpus[slot]
        return corpora, period * np.take(self._quotas, corpora) + self._nth[slot] - self._had[corpora]

    def count_by_corpus(self, count: int) -> list[int]:
        """How many of the next `count` sequences each corpus gives."""
        return (self._turns_among(self._turn + count) - self._had).tolist()

    def advance(self, count: int, step: int) -> Position:
        """The position after `count` sequences, which end `step`."""
        before = replace(self._position, step=step)
        if not count:
            return before
        cursors = tuple(
            one.advance(n) if n else one.cursor for one, n in zip(self.shuffles, self.count_by_corpus(count))
        )
        turn = self._turn + count
        return replace(before, samples=before.samples + count, corpora=cursors, quotas=self._quotas, turn=turn)

    def _turns_among(self, turns: int) -> np.ndarray:
        periods, slots = divmod(turns, len(self._corpus))
        in_last_period = np.bincount(self._corpus[:slots], minlength=len(self._quotas))
        return periods * np.array(self._quotas, object) + in_last_period  # Python's integers cannot overflow.


def _quotas(weights: Sequence[float]) -> tuple[int, ...]:
    """Whole numbers in the weights' proportions: exactly, unless that takes too long a pattern."""
    exact = [Fraction(str(weight)) for weight in weights]
    fractions = [weight / sum(exact) for weight in exact]
    period = min(math.lcm(*(fraction.denominator for fraction in fractions)), LONGEST_PERIOD)
    return tuple(max(1, round(fraction * period)) if fraction else 0 for fraction in fractions)


@lru_cache(16)
def _pattern(quotas: tuple[int, ...]) -> tuple[np.ndarray, np.ndarray]:
    """Whose each turn of one period is, and how many that corpus has had before.

    Of the corpora that are not ahead of their quota, serve the one that would soonest fall a whole sequence behind.
    """
    period = sum(quotas)
    served = [0] * len(quotas)
    corpus, nth = np.empty((2, period), np.int64)
    for slot in range(period):
        due = (index for index, quota in enumerate(quotas) if served[index] * period < quota * (slot + 1))
        chosen = min(due, key=lambda index: (served[index] + 1) / quotas[index])
        corpus[slot] = chosen
        nth[slot] = served[chosen]
        served[chosen] += 1
    return corpus, nth
