"""What a picture shows: a line for each recipe, with its seeds as a band, over training or over a swept key."""

from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field

import numpy as np
from loguru import logger

from codsworth.checkpoint.metrics import is_number
from codsworth.config.recipe import value
from codsworth.errors import UserError
from codsworth.report.curves import MOST_POINTS, Curves
from codsworth.report.results import Settings, differing_settings, parameters, pool_seeds

NOISY = ("loss", "extra_loss", "grad_norm", "tokens_per_s", "mfu")
MOST_KEYS = 4  # in a label


@dataclass
class Series:
    """One metric of one line."""

    x: np.ndarray
    seeds: np.ndarray  # (seeds, points), with NaN where a seed has no value
    is_sparse: bool = True
    extremes: np.ndarray | None = None  # (2, points): a lone run's every spike, which smoothing would hide


@dataclass
class Line:
    label: str
    series: dict[str, Series]
    marks: dict[str, np.ndarray] = field(default_factory=dict)


def over_training(runs: list[Curves]) -> list[Line]:
    configs = [run.config for run in runs]
    settings = differing_settings([run.run for run in runs], configs)
    groups = pool_seeds([(repr(one), run.last_step) for one, run in zip(settings, runs)], configs)
    groups.sort(key=lambda group: [*map(_order, settings[group[0]].values()), _order(runs[group[0]].run.path)])
    pools = [[runs[index] for index in group] for group in groups]
    lines = []
    for pool, label in zip(pools, _labels([settings[group[0]] for group in groups], pools)):
        names = dict.fromkeys(name for run in pool for name in run.by_name)
        marks = {
            kind: _x_at(pool, sorted({step for run in pool for step in run.marks[kind] if step < run.last_step}))
            for kind in pool[0].marks
        }
        seeds = f" ({len(pool)} seeds)" if len(pool) > 1 else ""
        lines.append(Line(label + seeds, {name: _pooled(pool, name) for name in names}, marks))
    return lines


def _pooled(pool: list[Curves], name: str) -> Series:
    columns = [run.by_name[name].columns() for run in pool if name in run.by_name]
    points = columns[0].shape[1]
    is_sparse = name in pool[0].scores or points < pool[0].last_step / 2 < MOST_POINTS or points == 1
    extremes = None
    if len(pool) == 1 and points >= 100:
        steps, _, lowest, highest = columns[0]
        extremes = np.array([_x_at(pool, steps).repeat(2), np.ravel([lowest, highest], "F")])
    curves = [_smoothed(steps, means) if name in NOISY else (steps, means) for steps, means, *_ in columns]
    steps = np.unique(np.concatenate([steps for steps, _ in curves]))
    seeds = np.array([np.interp(steps, own, means, left=np.nan, right=np.nan) for own, means in curves])
    return Series(_x_at(pool, steps), seeds, is_sparse, extremes)


def _smoothed(steps: np.ndarray, means: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    window = max(1, len(steps) // 50)
    return np.convolve(steps, np.ones(window), "valid") / window, np.convolve(means, np.ones(window), "valid") / window


def _x_at(pool: list[Curves], steps: Sequence[float] | np.ndarray) -> np.ndarray:
    """Seeds agree in it, unless it is time."""
    return np.mean([run.x_at(steps) for run in pool], axis=0)


def over_key(runs: list[Curves], key: str) -> tuple[list[Line], list[object]]:
    """Each run's last values against its value of `key`. Returns those too, in order; a Series' x are their indices."""
    runs = _complete(runs)
    xs = [parameters(run.run) if key == "parameters" else value(run.config, key) for run in runs]
    ticks = sorted({repr(x): x for x in xs}.values(), key=_order)
    places = [list(map(repr, ticks)).index(repr(x)) for x in xs]
    settings = _apart_from(places, differing_settings([run.run for run in runs], [run.config for run in runs]))
    by_line: dict[str, list[int]] = defaultdict(list)
    for index in sorted(range(len(runs)), key=lambda index: list(map(_order, settings[index].values()))):
        by_line[repr(settings[index])].append(index)
    groups = list(by_line.values())
    lines = []
    for group, label in zip(groups, _described([settings[group[0]] for group in groups])):
        names = dict.fromkeys(name for index in group for name in runs[index].by_name)
        series = {name: _at_places([(places[i], runs[i].latest.get(name)) for i in group]) for name in names}
        counts = Counter(places[index] for index in group).values()
        seeds = " to ".join(map(str, sorted({min(counts), max(counts)}))) + " seeds"
        lines.append(Line(label if max(counts) == 1 else f"{label} ({seeds})" if label else seeds, series))
    return lines, ticks


def _complete(runs: list[Curves]) -> list[Curves]:
    """Half a run's loss beside the others' last would pass for a bad value of the key."""
    short = [run for run in runs if run.last_step < run.config.train.steps]
    if len(short) == len(runs):
        raise UserError("None of these runs has finished, so they have no last scores. Wait, or use --x step.")
    for run in short:
        logger.warning(f"Leaving out {run.run.path}, which is at step {run.last_step} of {run.config.train.steps}.")
    return [run for run in runs if run.last_step >= run.config.train.steps]


def _apart_from(places: list[int], settings: list[Settings]) -> list[Settings]:
    """Without the keys that follow from the x-axis, as a model's depth may from its width."""
    free = [
        key for key in settings[0] if len({(x, repr(one[key])) for x, one in zip(places, settings)}) > len({*places})
    ]
    return [{key: one[key] for key in free} for one in settings]


def _at_places(found: list[tuple[int, float | None]]) -> Series:
    values: dict[int, list[float]] = defaultdict(list)
    for place, number in sorted(found, key=lambda pair: pair[0]):
        if number is not None:
            values[place].append(number)
    seeds = np.full((max(map(len, values.values()), default=1), len(values)), np.nan)
    for column, numbers in enumerate(values.values()):
        seeds[: len(numbers), column] = numbers
    return Series(np.array(list(values), int), seeds)


def _labels(settings: list[Settings], pools: list[list[Curves]]) -> list[str]:
    """The keys in which the runs differ, or their folders where those don't tell them apart."""
    described = _described(settings)
    return [
        label if label and described.count(label) == 1 else str(pool[0].run.path)
        for label, pool in zip(described, pools)
    ]


def _described(settings: list[Settings]) -> list[str]:
    keys = list(settings[0])
    if len(keys) > MOST_KEYS:  # as when whole models differ. Each key that is kept tells more of them apart.

        def told_apart(by: list[str]) -> int:
            return len({repr([one[key] for key in by]) for one in settings})

        keys = [key for count, key in enumerate(keys) if told_apart(keys[: count + 1]) > told_apart(keys[:count])]
    more = ["..."] if keys and len(keys) < len(settings[0]) else []
    return [", ".join([*(f"{key}={one[key]}" for key in keys), *more]) for one in settings]


def _order(found: object) -> tuple[bool, float, str]:
    """Numbers by size, and then the rest by name."""
    return (False, found, "") if is_number(found) else (True, 0, str(found))
