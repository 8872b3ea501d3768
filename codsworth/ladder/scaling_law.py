"""The scaling law: bits per byte = E + A * size^-alpha, with room to bend.

A handful of noisy rungs cannot pin down three numbers, and a least-squares fit of them swings wildly. So this is a
Bayesian average over a grid of curves. Real curves also leave any power law: their slope drifts as a random walk, away
from the largest rung. That lets tiny rungs bend without tilting the prediction, and widens the interval with distance.
Sizes and scores are in logarithms, relative to the largest rung's, so a difference is a relative error.
"""

import itertools
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

ALPHAS = np.geomspace(0.04, 1.2, 48)
FLOORS = np.linspace(0, 0.96, 49)  # E, as a fraction of the largest rung's score
NOISES = np.geomspace(0.002, 0.25, 15)  # how far the largest rung's score lies from the curve, by seed and by shape
BENDS = np.geomspace(0.004, 0.128, 6)  # how far the slope drifts while the size grows e-fold
# The priors are log-normal: a median, and the standard deviation of the logarithm.
ALPHA_PRIOR = (0.25, 0.5)
NOISE_PRIOR = (0.006, 0.7)
BEND_PRIOR = (0.014, 0.6)
NOISE_POWER = 0.2  # Noise falls as this power of the size.
SIGMAS = 2  # on each side of a prediction, for an interval of about 95%


class Prediction(NamedTuple):
    predicted_bpb: float
    low: float
    high: float


class Law(NamedTuple):
    """The most probable curve, and what the whole posterior predicts."""

    floor: float  # E
    scale: float  # A
    alpha: float
    noise: float  # of the largest rung, as a fraction of its score
    predictions: list[Prediction]


def fit(sizes: Sequence[float], scores: Sequence[float], wanted: Sequence[float]) -> Law:
    """From the bits per byte of runs of some sizes, those of one new run at each of the `wanted` sizes."""
    top_size, top_score = max(zip(sizes, scores))
    known = len(sizes)
    log_sizes = np.log(np.divide([*sizes, *wanted], top_size))
    alphas, floors = (axis.reshape(-1, 1) for axis in np.meshgrid(ALPHAS, FLOORS))
    curves = np.log(floors + (1 - floors) * np.exp(-alphas * log_sizes))  # (curves, sizes)
    residuals = np.log(np.divide(scores, top_score)) - curves[:, :known]

    # Around each curve the scores are a Gaussian process, so the rungs' likelihood and the rest follow in closed form.
    posteriors = []
    for noise, bend in itertools.product(NOISES, BENDS):
        kernel = _covariance(log_sizes, noise, bend)
        among = kernel[:known, :known]
        across = kernel[:known, known:]
        inverse = np.linalg.inv(among)
        likelihood = -((residuals @ inverse * residuals).sum(1) + np.linalg.slogdet(among)[1]) / 2
        prior = _log_prior(alphas[:, 0], *ALPHA_PRIOR) + _log_prior(noise, *NOISE_PRIOR) + _log_prior(bend, *BEND_PRIOR)
        variance = np.diag(kernel)[known:] - (across * (inverse @ across)).sum(0)
        posteriors.append((likelihood + prior, curves[:, known:] + residuals @ inverse @ across, variance, noise))
    log_weights, means, variances, noises = map(np.array, zip(*posteriors))

    weights = np.exp(log_weights - log_weights.max())  # (kernels, curves)
    weights /= weights.sum()
    mean = np.tensordot(weights, means)
    margin = SIGMAS * np.sqrt(np.tensordot(weights, (means - mean) ** 2) + weights.sum(1) @ variances)
    predictions = list(map(Prediction, *top_score * np.exp([mean, mean - margin, mean + margin])))
    best = weights.sum(0).argmax()
    alpha = alphas[best, 0]
    floor = floors[best, 0]
    level = top_score * np.exp(residuals[best].mean())
    return Law(level * floor, level * (1 - floor) * top_size**alpha, alpha, weights.sum(1) @ noises, predictions)


def noise_at(log_sizes: np.ndarray, noise: float) -> np.ndarray:
    """`noise` is the largest rung's."""
    return noise * np.exp(-NOISE_POWER * log_sizes)


def _covariance(log_sizes: np.ndarray, noise: float, bend: float) -> np.ndarray:
    """A free level, a little tilt to bridge the grid's gaps, the integral of the slope's walk, and each run's noise."""
    distances = abs(log_sizes)
    products = np.outer(log_sizes, log_sizes)
    near = np.minimum.outer(distances, distances)
    far = np.maximum.outer(distances, distances)
    walk = (products > 0) * near**2 * (3 * far - near) / 6
    return 1 + 0.005**2 * products + bend**2 * walk + np.diag(noise_at(log_sizes, noise) ** 2)


def _log_prior(value: np.ndarray | float, median: float, std: float) -> np.ndarray:
    return -((np.log(value / median) / std) ** 2) / 2
