"""The two orders of a run, as pure functions in constant memory: a shuffle, and the turns of a mixture's corpora."""

import math
from collections.abc import Sequence
from fractions import Fraction
from functools import lru_cache

import numpy as np

LONGEST_PERIOD = 100_000


def permute(indices: np.ndarray, size: int, key: Sequence[int]) -> np.ndarray:
    """A keyed permutation of range(size), at the given indices only.

    A Feistel network permutes the next power of four. Applying it again until the result is in range keeps that
    one-to-one.
    """
    half = max(1, ((size - 1).bit_length() + 1) // 2)
    seed = np.zeros(1, np.uint64)
    for number in key:
        seed = _mix(seed + np.uint64(number))
    values = indices.astype(np.uint64)
    outside = np.ones(len(values), bool)
    while outside.any():
        left, right = values[outside] >> np.uint64(half), values[outside] & np.uint64(2**half - 1)
        for round_key in _mix(seed + np.arange(6, dtype=np.uint64)):
            left, right = right, left ^ (_mix(right + round_key) >> np.uint64(64 - half))
        values[outside] = left << np.uint64(half) | right
        outside = values >= size
    return values.astype(np.int64)


def _mix(x: np.ndarray) -> np.ndarray:
    """SplitMix64. Unlike a library's generator, it can never change under a released run."""
    x = x + np.uint64(0x9E3779B97F4A7C15)
    x = (x ^ (x >> np.uint64(30))) * np.uint64(0xBF58476D1CE4E5B9)
    x = (x ^ (x >> np.uint64(27))) * np.uint64(0x94D049BB133111EB)
    return x ^ (x >> np.uint64(31))


class Turns:
    """Corpora take turns in a repeating pattern, in which each is always within one sample of its weight."""

    def __init__(self, weights: Sequence[float]) -> None:
        self.quotas = _quotas(weights)
        self._corpus, self._nth = _pattern(self.quotas)

    def at(self, turns: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Whose each turn is, and how many that corpus has had before."""
        period, slot = np.divmod(turns, len(self._corpus))
        corpus = self._corpus[slot]
        return corpus, period * np.take(self.quotas, corpus) + self._nth[slot]

    def taken(self, turns: int) -> list[int]:
        """How many of the first so many turns each corpus has."""
        periods, slots = divmod(turns, len(self._corpus))
        in_last_period = np.bincount(self._corpus[:slots], minlength=len(self.quotas)).tolist()
        return [periods * quota + more for quota, more in zip(self.quotas, in_last_period)]


def _quotas(weights: Sequence[float]) -> tuple[int, ...]:
    """Whole numbers in the weights' proportions: exactly, unless that takes too long a pattern."""
    exact = [Fraction(str(weight)) for weight in weights]
    shares = [weight / sum(exact) for weight in exact]
    period = min(math.lcm(*(share.denominator for share in shares)), LONGEST_PERIOD)
    return tuple(max(1, round(share * period)) if share else 0 for share in shares)


@lru_cache(16)
def _pattern(quotas: tuple[int, ...]) -> tuple[np.ndarray, np.ndarray]:
    """Of the corpora that are not ahead of their share, serve the one that would soonest fall a whole sample behind."""
    period, served = sum(quotas), [0] * len(quotas)
    corpus, nth = np.empty(period, np.int64), np.empty(period, np.int64)
    for slot in range(period):
        due = (index for index, quota in enumerate(quotas) if served[index] * period < quota * (slot + 1))
        chosen = min(due, key=lambda index: (served[index] + 1) / quotas[index])
        corpus[slot], nth[slot] = chosen, served[chosen]
        served[chosen] += 1
    return corpus, nth
