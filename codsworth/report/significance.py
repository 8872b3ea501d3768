"""Whether a difference is more than noise: between two recipes over their seeds, and between two ladders over size."""

import math
from collections.abc import Mapping
from typing import NamedTuple

import numpy as np
from scipy import stats

CONFIDENCE = 0.95
POWER = 0.8  # the chance of a verdict that counts as "would probably settle it"
MOST_SEEDS = 1000


def margin(stderr: float | np.ndarray, dof: float | np.ndarray = math.inf) -> np.ndarray:
    """Half of the confidence interval. The degrees of freedom are infinite where the noise is taken as known."""
    return stats.t.ppf((1 + CONFIDENCE) / 2, dof) * stderr


class Contrast(NamedTuple):
    difference: float
    low: float | None = None
    high: float | None = None
    pairs: int = 0  # 0 if the seeds were not paired
    more_seeds: int | None = None  # for each side, where the interval holds zero

    @property
    def is_decided(self) -> bool:
        return self.low is not None and self.high is not None and self.low * self.high > 0


def contrast(baseline: Mapping[int, float], other: Mapping[int, float], resolution: float = 0) -> Contrast:
    """Each has a score by seed. An accuracy moves in steps of `resolution`, so seeds may agree by mere chance.

    A seed decides the first weights and the order of the data, so two runs with one seed share much of their luck.
    Where most seeds are common to both, this is therefore the paired t-test, and otherwise Welch's.
    """
    seeds = min(len(baseline), len(other))
    paired = [other[seed] - baseline[seed] for seed in baseline if seed in other]
    if len(paired) > max(1, seeds / 2):
        seeds = len(paired)
        difference = float(np.mean(paired))
        samples = [paired]
    else:
        samples = [list(other.values()), list(baseline.values())]
        difference = float(np.mean(samples[0]) - np.mean(samples[1]))
        paired = []
    if seeds < 2:
        return Contrast(difference)

    counts = np.array(list(map(len, samples)))
    variances = np.array([max(np.std(sample, ddof=1), resolution, 1e-12) for sample in samples]) ** 2 / counts
    stderr = math.sqrt(variances.sum())
    dof = variances.sum() ** 2 / (variances**2 / (counts - 1)).sum()
    half = float(margin(stderr, dof))
    found = Contrast(difference, difference - half, difference + half, len(paired))

    # Supposing that the difference and the noise are what they seem to be.
    more = np.arange(1, MOST_SEEDS)
    later_dof = dof * (seeds + more - 1) / (seeds - 1)
    later_stderr = stderr * np.sqrt(seeds / (seeds + more))
    enough = more[margin(later_stderr, later_dof) + stats.t.ppf(POWER, later_dof) * later_stderr < abs(difference)]
    return found if found.is_decided or not len(enough) else found._replace(more_seeds=int(enough[0]))
