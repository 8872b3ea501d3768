"""A run's metrics as curves, in bounded memory."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field
from fnmatch import fnmatchcase

import numpy as np

from codsworth.checkpoint.metrics import BEFORE, Record, is_custom, is_number, is_score
from codsworth.checkpoint.run_dir import RunDir
from codsworth.config.schema import Config
from codsworth.config.stages import stages
from codsworth.errors import UserError
from codsworth.report.results import with_spent

TITLES = {
    "loss": "Training loss",
    "val_loss": "Validation loss",
    "val_bpb": "Validation bits per byte",
    "lr": "Learning rate",
    "grad_norm": "Gradient norm",
    "tokens_per_s": "Tokens per second",
    "extra_loss": "Extra loss",
    "loss_scale": "Loss scale",
}
MOST_POINTS = 2048  # of a curve, which is several for each pixel


class Curve:
    """A metric over the steps, in bounded memory: when it has too many points, neighbours merge."""

    def __init__(self) -> None:
        self._points: list[tuple[float, float, float, float]] = []  # step, mean, lowest, highest
        self._stride = 1  # the values that each point stands for
        self._steps: list[int] = []  # with _values, the point that is still filling
        self._values: list[float] = []

    def add(self, step: int, value: float) -> None:
        self._steps.append(step)
        self._values.append(value)
        if len(self._values) < self._stride:
            return
        self._points.append(self._filling())
        self._steps, self._values = [], []
        if len(self._points) == MOST_POINTS:
            pairs = zip(self._points[::2], self._points[1::2])
            self._points = [((a[0] + b[0]) / 2, (a[1] + b[1]) / 2, min(a[2], b[2]), max(a[3], b[3])) for a, b in pairs]
            self._stride *= 2

    def columns(self) -> np.ndarray:
        """(4, points): the step, and the mean, lowest and highest value there."""
        return np.array([*self._points, *([self._filling()] if self._values else [])], float).reshape(-1, 4).T

    def _filling(self) -> tuple[float, float, float, float]:
        count = len(self._values)
        return sum(self._steps) / count, sum(self._values) / count, min(self._values), max(self._values)


@dataclass
class Curves:
    """All that a picture needs of one run."""

    run: RunDir
    config: Config
    marks: dict[str, list[int]]  # the steps after which there came a "restart", or a new "stage"
    last_step: int = 0
    by_name: dict[str, Curve] = field(default_factory=lambda: defaultdict(Curve))
    latest: dict[str, float | None] = field(default_factory=dict)
    scores: set[str] = field(default_factory=set)  # those of the names that are scores
    logged: set[str] = field(default_factory=set)  # every name, drawn or not
    axis: Curve = field(default_factory=Curve)  # the x of each step
    last_x: float = 0

    def x_at(self, steps: Sequence[float] | np.ndarray) -> np.ndarray:
        known, xs, *_ = self.axis.columns()
        return np.interp(steps, [0, *known, self.last_step], [0, *xs, self.last_x])


def read_curves(run: RunDir, x: str, patterns: Sequence[str]) -> Curves:
    """`x` is a field of Spent. Without `patterns`, the metrics that are usually worth a look."""
    config = run.config()
    marks = {
        "restart": [launch["after_step"] for launch in run.provenance()["launches"][1:]],
        "stage": [stage.steps.start - 1 for stage in stages(config)[1:]],
    }
    curves = Curves(run, config, marks)
    is_drawn: dict[str, bool] = {}
    for record, spent in with_spent(run):
        if (position := getattr(spent, x)) is None:
            raise UserError(f"{run.path} did not record its FLOPs, and they cannot be worked out. Use --x tokens.")
        curves.last_step, curves.last_x = spent.step, position
        curves.axis.add(spent.step, position)
        if f"{BEFORE}val_loss" in record:  # A run that starts from trained weights is scored before its first step.
            earlier = {name.removeprefix(BEFORE): found for name, found in record.items() if name.startswith(BEFORE)}
            _add(curves, earlier, spent.step - 1, is_drawn, patterns)
        _add(curves, record, spent.step, is_drawn, patterns)
    if not curves.last_step:
        raise UserError(f"{run.path} has taken no step yet. Try again when it has.")
    return curves


def matches(name: str, pattern: str) -> bool:
    return name == pattern or fnmatchcase(name, pattern)


def _add(curves: Curves, record: Record, step: int, is_drawn: dict[str, bool], patterns: Sequence[str]) -> None:
    for name, number in record.items():
        if name not in is_drawn:
            is_drawn[name] = any(matches(name, one) for one in patterns) if patterns else _is_usual(name, record)
            curves.logged.add(name)
            if is_score(name, record):
                curves.scores.add(name)
        if not is_drawn[name]:
            continue
        if is_number(number):
            curves.by_name[name].add(step, number)
            curves.latest[name] = number
        elif number is None:  # not finite
            curves.latest[name] = None


def _is_usual(name: str, record: Record) -> bool:
    return name in TITLES or is_custom(name, record) or (is_score(name, record) and "/perplexity" not in name)
