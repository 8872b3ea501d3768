"""The scaling law: bits per byte = E + A * size^-alpha, with room to bend.

A handful of noisy rungs cannot pin down three numbers, and a least-squares fit of them swings wildly. So every curve on
a grid gets a say, by how likely it is beforehand and how well it explains the rungs. Real curves also leave any power
law: their slope drifts as a random walk, away from the largest rung. That lets tiny rungs bend without tilting the
prediction, and widens the interval with distance. Everything is in logarithms, where a difference is a relative error.
"""

import itertools
import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

ALPHAS = np.geomspace(0.04, 1.2, 48)
FLOORS = np.linspace(0, 0.96, 49)  # E, as a share of the largest rung's score
NOISES = np.geomspace(0.002, 0.25, 15)  # how far the largest rung's score lies from the curve, by seed and by shape
BENDS = np.geomspace(0.004, 0.128, 6)  # how far the slope drifts while the size grows e-fold
# The priors are log-normal: a median, and the standard deviation of the logarithm.
USUAL_ALPHA, USUAL_NOISE, USUAL_BEND = (0.25, 0.5), (0.006, 0.7), (0.014, 0.6)
NOISE_POWER = 0.2  # Noise falls as this power of the size.
DEVIATIONS = 2  # on each side of a prediction, for an interval of about 95%


class Prediction(NamedTuple):
    bpb: float
    low: float
    high: float


@dataclass(frozen=True)
class Law:
    """The likeliest curve, and what all of them together predict."""

    floor: float  # E
    scale: float  # A
    alpha: float
    noise: float  # of the largest rung, as a share of its score
    predictions: list[Prediction]


def fit(sizes: Sequence[float], scores: Sequence[float], wanted: Sequence[float]) -> Law:
    """From the bits per byte of runs of some sizes, those of one new run at each of the `wanted` sizes."""
    top, known = max(sizes), len(sizes)
    places, observed = np.log(np.array([*sizes, *wanted]) / top), np.log(scores)
    alphas, floors = (axis.reshape(-1, 1) for axis in np.meshgrid(ALPHAS, FLOORS))
    curves = np.log(floors + (1 - floors) * np.exp(-alphas * places))  # (curves, places), and 0 at the largest rung
    residuals = observed - observed[np.argmax(sizes)] - curves[:, :known]

    # Around each curve the scores are a Gaussian process, so the rungs' likelihood and the rest follow in closed form.
    log_weights, means, variances = [], [], []
    kinds = list(itertools.product(NOISES, BENDS))
    for noise, bend in kinds:
        covariance = _covariance(places, noise, bend)
        among, across = covariance[:known, :known], covariance[:known, known:]
        inverse = np.linalg.inv(among)
        likelihood = -((residuals @ inverse * residuals).sum(1) + np.linalg.slogdet(among)[1]) / 2
        prior = _log_prior(alphas[:, 0], *USUAL_ALPHA) + _log_prior(noise, *USUAL_NOISE) + _log_prior(bend, *USUAL_BEND)
        log_weights.append(likelihood + prior)
        means.append(curves[:, known:] + residuals @ inverse @ across)
        variances.append(np.diag(covariance)[known:] - (across * (inverse @ across)).sum(0))

    weights = np.exp(np.array(log_weights) - np.max(log_weights))  # (kinds, curves)
    weights /= weights.sum()
    mean = np.tensordot(weights, np.array(means))
    spread = np.sqrt(np.tensordot(weights, (np.array(means) - mean) ** 2) + weights.sum(1) @ np.array(variances))
    top_score = scores[int(np.argmax(sizes))]
    predictions = [
        Prediction(*(top_score * math.exp(middle + side * DEVIATIONS * width) for side in (0, -1, 1)))
        for middle, width in zip(mean, spread)
    ]
    best = int(weights.sum(0).argmax())
    alpha, floor = float(alphas[best, 0]), float(floors[best, 0])
    level = top_score * math.exp(residuals[best].mean())
    noise = float(weights.sum(1) @ [noise for noise, _ in kinds])
    return Law(level * floor, level * (1 - floor) * top**alpha, alpha, noise, predictions)


def noise_at(places: np.ndarray, noise: float) -> np.ndarray:
    """`places` are logarithms of sizes over the largest rung's, whose noise is `noise`."""
    return noise * np.exp(-NOISE_POWER * places)


def _covariance(places: np.ndarray, noise: float, bend: float) -> np.ndarray:
    """A free level, a little tilt to bridge the grid's gaps, the integral of the slope's walk, and each run's noise."""
    near, far = np.minimum.outer(abs(places), abs(places)), np.maximum.outer(abs(places), abs(places))
    products = np.outer(places, places)
    walk = (products > 0) * near**2 * (3 * far - near) / 6
    return 1 + 0.005**2 * products + bend**2 * walk + np.diag(noise_at(places, noise) ** 2)


def _log_prior(value: np.ndarray | float, median: float, deviation: float) -> np.ndarray:
    return -((np.log(value / median) / deviation) ** 2) / 2
