"""Which row is sample number n? A pure function, in constant memory, so a loader's whole state is one integer."""

import math
from collections.abc import Sequence
from fractions import Fraction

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


class SampleOrder:
    """Corpora take turns in a repeating pattern, and each goes through its own rows in a new order every epoch."""

    def __init__(self, sizes: Sequence[int], weights: Sequence[float], seed: int) -> None:
        self.sizes, self.seed = sizes, seed
        self.quotas = _quotas(weights)
        self._corpus, self._nth = _pattern(self.quotas)

    def rows(self, samples: np.ndarray) -> list[tuple[int, int]]:
        """(corpus, row) for each sample number."""
        period, slot = np.divmod(samples, len(self._corpus))
        corpus = self._corpus[slot]
        epoch, row = np.divmod(period * np.take(self.quotas, corpus) + self._nth[slot], np.take(self.sizes, corpus))
        for one, its_epoch in set(zip(corpus.tolist(), epoch.tolist())):
            chosen = (corpus == one) & (epoch == its_epoch)
            row[chosen] = permute(row[chosen], self.sizes[one], (self.seed, one, its_epoch))
        return list(zip(corpus.tolist(), row.tolist()))

    def taken(self, samples: int) -> list[int]:
        """How many of the first `samples` samples each corpus gave."""
        periods, slots = divmod(samples, len(self._corpus))
        in_last_period = np.bincount(self._corpus[:slots], minlength=len(self.quotas)).tolist()
        return [periods * quota + more for quota, more in zip(self.quotas, in_last_period)]

    def epochs(self, samples: int) -> list[float]:
        return [samples * quota / sum(self.quotas) / size for quota, size in zip(self.quotas, self.sizes)]


def _quotas(weights: Sequence[float]) -> list[int]:
    """Whole numbers in the weights' proportions: exactly, unless that takes too long a pattern."""
    exact = [Fraction(str(weight)) for weight in weights]
    shares = [weight / sum(exact) for weight in exact]
    period = min(math.lcm(*(share.denominator for share in shares)), LONGEST_PERIOD)
    return [max(1, round(share * period)) for share in shares]


def _pattern(quotas: list[int]) -> tuple[np.ndarray, np.ndarray]:
    """Of the corpora that are not ahead of their share, serve the one that would soonest fall a whole sample behind."""
    period, served = sum(quotas), [0] * len(quotas)
    corpus, nth = np.empty(period, np.int64), np.empty(period, np.int64)
    for slot in range(period):
        due = (index for index, quota in enumerate(quotas) if served[index] * period < quota * (slot + 1))
        chosen = min(due, key=lambda index: (served[index] + 1) / quotas[index])
        corpus[slot], nth[slot] = chosen, served[chosen]
        served[chosen] += 1
    return corpus, nth
