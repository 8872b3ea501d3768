"""A picture of one run, or of several overlaid."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np
from loguru import logger

from codsworth.config.recipe import differing_keys, value
from codsworth.errors import UserError
from codsworth.run.folder import RunFolder
from codsworth.run.metrics import is_custom, is_number, is_score, read_history

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure

PANELS = {
    "loss": "Training loss",
    "val_loss": "Validation loss",
    "val_bpb": "Validation bits per byte",
    "lr": "Learning rate",
    "grad_norm": "Gradient norm",
    "tokens_per_s": "Tokens per second",
}
SOME_RUNS_PANELS = {"extra_loss": "Extra loss", "loss_scale": "Loss scale"}
NOISY = ("loss", "extra_loss", "grad_norm", "tokens_per_s")
MOST_PANELS = 120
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
class _Drawn:
    """All that the picture needs of one run."""

    label: str
    restarts: list[int]
    last_step: int = 0
    curves: dict[str, Curve] = field(default_factory=lambda: defaultdict(Curve))
    scores: set[str] = field(default_factory=set)


def labels(runs: Sequence[RunFolder]) -> list[str]:
    """The keys in which the runs differ, or their folders where those don't tell them apart."""
    configs = [run.config() for run in runs]
    keys = differing_keys(configs)
    found = [", ".join(f"{key}={value(config, key)}" for key in keys) for config in configs]
    if len(set(found)) < len(runs) or not 0 < len(keys) <= 4:
        return [str(run.path) for run in runs]
    return found


def draw(runs: Sequence[RunFolder], output: Path) -> None:
    if output.suffix.lower() not in (".png", ".svg"):
        raise UserError(f"{output} must end in .png or .svg.")
    from matplotlib.figure import Figure

    drawn = sorted(map(_read, runs, labels(runs)), key=lambda run: run.label)
    names = list(dict.fromkeys([*PANELS, *(name for run in drawn for name in run.curves)]))
    if left_out := names[MOST_PANELS:]:
        logger.warning(f"{output} is limited to {MOST_PANELS} panels, and leaves out those from {left_out[0]} on.")
        names = names[:MOST_PANELS]
    rows = -(-len(names) // 3)
    figure = Figure(figsize=(12, 3.1 * rows + 0.4), dpi=100, layout="constrained")
    for index, name in enumerate(names, 1):
        _panel(figure.add_subplot(rows, 3, index), name, drawn)
    _legend(figure, drawn)
    output.parent.mkdir(parents=True, exist_ok=True)
    figure.savefig(output)


def _read(folder: RunFolder, label: str) -> _Drawn:
    run = _Drawn(label, [launch["after_step"] for launch in folder.provenance()["launches"][1:]])
    has_panel = dict.fromkeys(PANELS | SOME_RUNS_PANELS, True)
    for record in read_history(folder.path):
        run.last_step = record["step"]
        for name, number in record.items():
            if name not in has_panel:
                has_panel[name] = is_custom(name, record) or (is_score(name, record) and "/perplexity" not in name)
            if has_panel[name] and is_number(number):
                if name not in run.curves and is_score(name, record):
                    run.scores.add(name)
                run.curves[name].add(run.last_step, number)
    if not run.last_step:
        raise UserError(f"{folder.path} has taken no step yet. Try again when it has.")
    return run


def _panel(axes: "Axes", name: str, runs: list[_Drawn]) -> None:
    axes.set_title(_printable((PANELS | SOME_RUNS_PANELS).get(name, name)), parse_math=False)
    axes.set_xlabel("step")
    axes.grid(alpha=0.25)
    axes.spines[["top", "right"]].set_visible(False)
    for number, run in enumerate(runs):
        color = f"C{number}"
        steps, means, lowest, highest = run.curves.get(name, Curve()).columns()
        if len(steps) >= 100:  # Faintly, every extreme, so that neither merging nor smoothing hides a spike.
            axes.plot(steps.repeat(2), np.ravel([lowest, highest], "F"), color=color, alpha=0.2, linewidth=0.7)
        if name in NOISY and (window := len(steps) // 50) > 1:
            steps, means = (np.convolve(series, np.ones(window) / window, "valid") for series in (steps, means))
        is_sparse = name in run.scores or len(steps) < run.last_step / 2 < MOST_POINTS or len(steps) == 1
        axes.plot(steps, means, color=color, marker="o" if is_sparse else None, markersize=3)
        for step in run.restarts:
            axes.axvline(step, color=color, linestyle=":", linewidth=1)
    axes.set_xlim(0, max(run.last_step for run in runs) * 1.02)
    if name in ("lr", "grad_norm", "tokens_per_s") or ("/acc" in name and any(name in run.scores for run in runs)):
        axes.set_ylim(bottom=0)


def _legend(figure: "Figure", runs: list[_Drawn]) -> None:
    from matplotlib.lines import Line2D

    entries = [(Line2D([], [], color=f"C{number}"), run.label) for number, run in enumerate(runs)]
    if any(run.restarts for run in runs):
        entries.append((Line2D([], [], color="gray", linestyle=":", linewidth=1), "restart"))
    handles = [handle for handle, _ in entries]
    # The labels go in afterwards, because matplotlib drops one that starts with _ and reads $...$ as a formula.
    legend = figure.legend(
        handles, ["-"] * len(handles), loc="outside upper center", ncols=min(len(handles), 3), frameon=False
    )
    for text, (_, label) in zip(legend.get_texts(), entries):
        text.set(text=_printable(label), parse_math=False)


def _printable(name: str) -> str:
    """A file's name may hold bytes that are not text, and a font cannot draw those."""
    return "".join(character if character.isprintable() else "?" for character in name)
