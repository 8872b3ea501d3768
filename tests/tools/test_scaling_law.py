"""The law, on curves whose truth is known."""

import numpy as np
import pytest

from codsworth.ladder.scaling_law import fit
from codsworth.ladder.summary import trend

SIZES = np.array([2e4, 4e4, 8e4, 1.6e5, 3.3e5])


def chinchilla(size, ratio=20):
    """The fit of Hoffmann et al., 2022."""
    return 1.69 + 406.4 / size**0.34 + 410.7 / (ratio * size) ** 0.28


CURVES = {
    "chinchilla": lambda size: chinchilla(size * 1000),
    "chinchilla, larger and shorter": lambda size: chinchilla(size * 1e4, 5),
    "no floor": lambda size: 8 * size**-0.11,
    "bent at the small end": lambda size: 1.3 + 2 / (1 + (size / 6e4) ** 0.6),
}


def width(sizes, scores, wanted):
    [(_, low, high)] = fit(sizes, scores, [wanted]).predictions
    return high / low - 1


@pytest.mark.parametrize("rungs", [3, 5])
@pytest.mark.parametrize("name", CURVES)
def test_three_times_the_largest_rung_is_predicted_closely_and_within_the_interval(name, rungs):
    draw, curve, sizes = np.random.default_rng(0), CURVES[name], SIZES[-rungs:]
    errors, covered = [], []
    for _ in range(10):
        *scores, truth = curve(np.append(sizes, 1e6)) * draw.normal(1, 0.005, rungs + 1)
        [(bpb, low, high)] = fit(sizes, scores, [1e6]).predictions
        errors.append(abs(bpb / truth - 1))
        covered.append(low < truth < high)
        assert high / low < 1.16  # Any interval that is wide enough would cover.
    assert np.median(errors) < 0.02 and sum(covered) >= 9


def test_the_interval_allows_for_rungs_that_are_noisier_than_usual():
    draw, curve, covered = np.random.default_rng(1), CURVES["chinchilla"], 0
    for _ in range(30):
        *scores, truth = curve(np.append(SIZES, 3e6)) * draw.normal(1, 0.02, 6)
        [(_, low, high)] = fit(SIZES, scores, [3e6]).predictions
        covered += low < truth < high
    assert covered >= 26


def test_the_interval_widens_with_distance_with_fewer_rungs_and_with_a_surprise():
    scores = CURVES["chinchilla"](SIZES)
    usual = width(SIZES, scores, 1e6)
    assert width(SIZES, scores, 1e7) > 2 * usual
    assert width(SIZES[2:], scores[2:], 1e6) > 1.1 * usual
    assert width(SIZES, scores * [1, 1, 1, 1, 1.06], 1e6) > 1.3 * usual


def test_a_stray_tiny_rung_moves_the_prediction_less_than_a_stray_large_one():
    scores = CURVES["chinchilla"](SIZES)
    strays = 1, [1.04, 1, 1, 1, 1], [1, 1, 1, 1, 1.04]
    usual, tiny, large = (fit(SIZES, scores * stray, [1e6]).predictions[0].predicted_bpb for stray in strays)
    assert abs(tiny / usual - 1) < 0.015 < 0.04 < large / usual - 1


def test_the_stated_power_law_passes_through_the_rungs():
    scores = 1.2 + 40 * SIZES**-0.33
    law = fit(SIZES[::-1], scores[::-1], [1e6])
    np.testing.assert_allclose(law.floor + law.scale * SIZES**-law.alpha, scores, rtol=0.01)


@pytest.mark.parametrize("scores", [[3, 3, 3], [2, 3, 4], [8, 0.01, 5], [9, 1, 0.1]])
def test_scores_that_follow_no_law_still_give_an_ordered_interval(scores):
    [(bpb, low, high)] = fit(SIZES[:3], scores, [1e9]).predictions
    assert 0 < low < bpb < high < np.inf


@pytest.mark.parametrize(
    ("gains", "verdict"),
    [
        ([0, 0.02, 0.04, 0.06, 0.08], "grows"),
        ([0.08, 0.06, 0.04, 0.02, 0], "fades"),
        ([0.05, 0.052, 0.049, 0.054, 0.055], "cannot be told from noise"),
        ([-0.1, 0.1, -0.1, 0.1, 0.02], "cannot be told from noise"),  # It rises, but scatters far more.
    ],
)
def test_a_gain_is_said_to_change_only_beyond_the_noise(gains, verdict):
    assert trend(SIZES, np.array(gains), 0.007, 10**6).verdict == verdict
