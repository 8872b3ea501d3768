"""What a plot shows: a line for each experiment, with its seeds as a band, over training or over a swept key."""

import math
from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field
from fnmatch import fnmatchcase
from functools import cache

import numpy as np
from loguru import logger

from codsworth.checkpoint.metrics import BEFORE, Record, is_number, last_record
from codsworth.checkpoint.run_dir import RunDir
from codsworth.config.keys import value
from codsworth.config.stages import stages
from codsworth.errors import UserError
from codsworth.report.results import Result, Settings, differing_settings, group_seeds

TITLES = {  # These are plotted by default, and so are scores and callbacks' metrics.
    "loss": "Training loss",
    "val_loss": "Validation loss",
    "val_bpb": "Validation bits per byte",
    "lr": "Learning rate",
    "grad_norm": "Gradient norm",
    "tokens_per_s": "Tokens per second",
    "extra_loss": "Extra loss",
    "loss_scale": "Loss scale",
}
NOISY = ("loss", "extra_loss", "grad_norm", "tokens_per_s", "mfu")
MAX_POINTS = 2048  # of a curve, which is several for each pixel
MAX_KEYS = 4  # in a label


class Curve:
    """Points that share a bin merge into one. That downsamples a long run in bounded memory, and pools seeds."""

    def __init__(self) -> None:
        self.bins: dict[int, tuple[float, ...]] = {}

    def add(self, index: int, x: float, y: float) -> None:
        count, sum_x, sum_y, low, high = self.bins.get(index, (0, 0, 0, y, y))
        self.bins[index] = count + 1, sum_x + x, sum_y + y, min(low, y), max(high, y)

    def columns(self) -> tuple[np.ndarray, ...]:
        """Bin by bin: the mean x, and the mean, lowest and highest y."""
        count, sum_x, sum_y, low, high = np.array([self.bins[index] for index in sorted(self.bins)], float).T
        return sum_x / count, sum_y / count, low, high


class RunCurves(Result):
    """The metrics that match `patterns`, or else the usual ones, against `x`, which is a key of `cost`."""

    def __init__(self, run: RunDir, x: str, patterns: Sequence[str]) -> None:
        if not (last := last_record(run.metrics)):
            raise UserError(f"{run.path} has taken no step yet. Try again when it has.")
        self.curves: dict[str, Curve] = defaultdict(Curve)
        self.marks: list[tuple[str, float]] = []  # the x of each "restart" and "stage"
        self._x, self._patterns, self._steps_per_bin = x, patterns, last["step"] // MAX_POINTS + 1
        self._wants = cache(self._is_wanted)
        self._marked = {launch["after_step"] + 1: "restart" for launch in run.provenance()["launches"][1:]}
        self._marked |= {stage.steps.start: "stage" for stage in stages(run.config())[1:]}
        super().__init__(run)

    def add(self, record: Record) -> None:
        step, x_before = record["step"], self.cost[self._x] or 0
        super().add(record)
        if self.cost[self._x] is None:
            raise UserError(f"{self.run.path} did not record its FLOPs. Use --x tokens.")
        if step in self._marked:
            self.marks.append((self._marked[step], x_before))
        if f"{BEFORE}val_loss" in record:  # A run that starts from trained weights is scored before its first step.
            earlier = {name.removeprefix(BEFORE): y for name, y in record.items() if name.startswith(BEFORE)}
            self.kinds |= dict.fromkeys(earlier, "score")
            self._add_points(step - 1, x_before, earlier)
        self._add_points(step, self.cost[self._x], record)

    def _add_points(self, step: int, x: float, record: Record) -> None:
        index = math.ceil(step / self._steps_per_bin)
        for name, y in record.items():
            if self._wants(name) and is_number(y):
                self.curves[name].add(index, x, y)

    def _is_wanted(self, name: str) -> bool:
        if self._patterns:
            return any(matches(name, pattern) for pattern in self._patterns)
        kind = self.kinds[name]
        return name in TITLES or kind == "custom" or (kind == "score" and "/perplexity" not in name)


def matches(name: str, pattern: str) -> bool:
    return name == pattern or fnmatchcase(name, pattern)


@dataclass
class Line:
    label: str
    runs: list[RunCurves] = field(default_factory=list)  # whose marks and spikes are shown; a sweep's line has none
    curves: dict[str, Curve] = field(default_factory=lambda: defaultdict(Curve))


def over_training(runs: list[RunCurves]) -> list[Line]:
    groups = group_seeds(runs, lambda run: run.cost["step"])
    groups.sort(key=lambda group: [*map(_order, group[0].values()), _order(group[1][0].run.path)])
    labels, lines = _labels([settings for settings, _ in groups]), []
    for label, (_, seeds) in zip(labels, groups):
        if not label or labels.count(label) > 1:
            label = str(seeds[0].run.path)
        lines.append(line := Line(f"{label} ({len(seeds)} seeds)" if len(seeds) > 1 else label, seeds))
        for run in seeds:
            for name, curve in run.curves.items():
                window = max(1, len(curve.bins) // 50) if name in NOISY else 1  # a moving average over 2% of the run
                xs, ys = (np.convolve(column, np.ones(window), "valid") / window for column in curve.columns()[:2])
                for point in zip(sorted(curve.bins), xs, ys):
                    line.curves[name].add(*point)
    return lines


def over_key(runs: list[RunCurves], key: str) -> tuple[list[Line], dict[float, object]]:
    """Each finished run's last metrics against its value of `key`. Also returns the axis's values, by their x."""
    unfinished = [run for run in runs if run.cost["step"] < run.config.train.steps]
    if not (runs := [run for run in runs if run not in unfinished]):
        raise UserError("None of these runs has finished, so they have no last scores. Wait, or use --x step.")
    for run in unfinished:  # Half a run's loss would pass for a bad value of the key.
        logger.warning(f"Leaving out {run.run.path}, which is at step {run.cost['step']} of {run.config.train.steps}.")
    values = [run.parameters() if key == "parameters" else value(run.config, key) for run in runs]
    distinct = sorted({repr(one): one for one in values}.values(), key=_order)
    xs: list = distinct if all(type(one) in (int, float) for one in distinct) else list(range(len(distinct)))
    bins = list(map(distinct.index, values))

    # A key that follows from the x-axis, as a model's depth may from its width, starts no new line.
    settings = differing_settings(runs)
    free = [key for key in settings[0] if len({(at, repr(one[key])) for at, one in zip(bins, settings)}) > len(xs)]
    settings = [{key: one[key] for key in free} for one in settings]
    labels, lines = _labels(settings), []
    for label, _ in sorted(dict(zip(labels, settings)).items(), key=lambda pair: list(map(_order, pair[1].values()))):
        points = [(at, run) for at, run, own in zip(bins, runs, labels) if own == label]
        seeds = Counter(at for at, _ in points).values()
        if max(seeds) > 1:
            label += f" ({' to '.join(map(str, sorted({min(seeds), max(seeds)})))} seeds)"
        lines.append(line := Line(label.strip()))
        for at, run in points:
            for name in run.curves:
                if is_number(run.latest.get(name)):
                    line.curves[name].add(at, xs[at], run.latest[name])
    return lines, dict(zip(xs, distinct))


def _labels(settings: list[Settings]) -> list[str]:
    def distinct(keys: list[str]) -> int:
        return len({repr([one[key] for key in keys]) for one in settings})

    keys, more = list(settings[0]), ""
    if len(keys) > MAX_KEYS:  # as when whole models differ. Each key that is kept tells more of them apart.
        keys, more = (
            [key for count, key in enumerate(keys) if distinct(keys[: count + 1]) > distinct(keys[:count])],
            ", ...",
        )
    return [", ".join(f"{key}={one[key]}" for key in keys) + more for one in settings]


def _order(found: object) -> tuple[bool, float, str]:
    """Numbers by size, and then the rest by name."""
    return (False, found, "") if is_number(found) else (True, 0, str(found))
