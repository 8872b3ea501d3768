"""A figure of runs: a line for each experiment, with its seeds as a band, over training or over a swept key.

matplotlib is imported only to draw.
"""

import math
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import numpy as np
from loguru import logger

from codsworth.checkpoint.metrics import is_number
from codsworth.checkpoint.run_dir import RunDir
from codsworth.config.keys import differing_keys, value
from codsworth.console import printable
from codsworth.errors import UserError, suggest
from codsworth.report.results import TITLES, Curve, RunCurves, Settings, differing_settings, group_seeds, matches
from codsworth.report.selection import parse_labels

COSTS = {"step": "step", "tokens": "tokens", "flops": "FLOPs", "seconds": "seconds of training"}  # with their labels
MARKS = {"restart": ":", "stage": "--"}
MAX_PANELS = 120
STYLE: Any = {
    "axes.grid": True,
    "grid.alpha": 0.25,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.titley": 1,  # Fixed, because finding a free height is slow.
    "legend.frameon": False,
    "text.parse_math": False,  # A user's names may hold a $.
    "pdf.fonttype": 42,  # Publishers refuse the default, Type 3.
}

NOISY = ("loss", "extra_loss", "grad_norm", "tokens_per_s", "mfu")
MAX_KEYS = 4  # in a label


@dataclass
class Line:
    label: str
    runs: list[RunCurves] = field(default_factory=list)  # whose marks and spikes are shown; a sweep's line has none
    points: list[RunCurves] = field(default_factory=list)  # those of a sweep's line
    curves: dict[str, Curve] = field(default_factory=lambda: defaultdict(Curve))


def can_draw(way: str) -> bool:
    """A bare GPU image trains, and may have no matplotlib."""
    if not (found := find_spec("matplotlib")):
        logger.warning(f"No plot without matplotlib. {way} draws it on another machine.")
    return bool(found)


@contextmanager
def figure_saved_to(output: Path) -> Iterator[Any]:
    if output.suffix.lower() not in (".png", ".svg", ".pdf"):
        raise UserError(f"{output} must end in .png, .svg or .pdf.")
    import matplotlib.figure

    with matplotlib.rc_context(STYLE):
        yield (figure := matplotlib.figure.Figure(layout="constrained"))
        output.parent.mkdir(parents=True, exist_ok=True)
        figure.savefig(output)


def draw(
    runs: Sequence[RunDir], output: Path, x: str = "step", metrics: Sequence[str] = (), labels: Sequence[str] = ()
) -> None:
    """`x` is one of COSTS, or else what the runs' last values are drawn against.

    `metrics` may hold wildcards. `labels` are as for --label.
    """
    with figure_saved_to(output) as figure:
        is_swept = x not in COSTS
        if is_swept and x not in (keys := ["parameters", *differing_keys([run.config() for run in runs])]):
            raise UserError(
                f"--x {x} is neither a measure of training nor a key in which these runs differ. "
                f"Choose from: {', '.join([*COSTS, *keys])}."
            )
        curves = [RunCurves(run, "step" if is_swept else x, metrics) for run in runs]
        names = _panel_names(curves, metrics, only_scores=is_swept)
        lines, ticks = over_key(curves, x) if is_swept else (over_training(curves), {})
        renamed = parse_labels(labels, curves, [*names, x]) if labels else {}
        for line in lines:
            own = {renamed.get(run) for run in line.runs if run in renamed} or set(map(renamed.get, line.points))
            if len(own) == 1:
                line.label = own.pop() or line.label
        columns = min(len(names), 3)
        rows = math.ceil(len(names) / 3)
        legend: dict[str, Any] = {}
        for index, name in enumerate(names, 1):
            title = renamed.get(name, TITLES.get(name, name))
            axes = figure.add_subplot(rows, columns, index, title=printable(title))
            axes.set_xlabel(printable(renamed.get(x, COSTS.get(x, x))))
            legend |= _draw_panel(axes, name, lines)
            if is_swept:
                _set_ticks(axes, ticks)
            else:
                axes.set_xlim(0, max(run.cost[x] for run in curves) * 1.02 or None)
                if name in ("lr", "grad_norm", "tokens_per_s") or "/acc" in name:
                    axes.set_ylim(bottom=0)
        legend.pop("", None)
        width = max(4 * columns, 1 + 0.085 * max(map(len, legend), default=0))  # in inches
        figure.set_size_inches(min(width, 24), 3.1 * rows + 0.22 * len(legend))
        figure.legend(legend.values(), list(map(printable, legend)), loc="outside upper center")


def _panel_names(runs: list[RunCurves], patterns: Sequence[str], only_scores: bool) -> list[str]:
    kinds = {name: run.kinds[name] for run in runs for name in run.curves}
    names = []
    for pattern in patterns:
        if not (matching := [name for name in kinds if matches(name, pattern)]):
            others = {name for run in runs for name in run.kinds} - {pattern}
            raise UserError(f"--y {pattern} names no number in these runs' metrics. {suggest(pattern, others)}")
        names += matching
    usual = [name for name in (*TITLES, *kinds) if name in kinds and (kinds[name] == "score" or not only_scores)]
    names = list(dict.fromkeys(names or usual or ["loss"]))
    if len(names) > MAX_PANELS:
        logger.warning(f"A plot is limited to {MAX_PANELS} panels, so those from {names[MAX_PANELS]} on are left out.")
    return names[:MAX_PANELS]


def _draw_panel(axes: Any, name: str, lines: list[Line]) -> dict[str, Any]:
    """Each line's mean, in a band from its lowest seed to its highest. Returns the legend's entries."""
    drawn = {}
    marks = {}
    for number, line in enumerate(lines):
        color, dashes = f"C{number}", ("-", "--", "-.", ":")[number // 10 % 4]  # There are ten colours.
        for kind, x in {mark for run in line.runs for mark in run.marks}:
            marks[kind] = axes.axvline(x, color=color, linestyle=MARKS[kind], linewidth=1)
        if name not in line.curves:
            continue
        if len(line.runs) == 1:  # Its every spike, which smoothing would hide.
            xs, _, low, high = line.runs[0].curves[name].columns()
            axes.plot(xs.repeat(2), np.ravel([low, high], "F"), color=color, alpha=0.2, linewidth=0.7)
        xs, mean, low, high = line.curves[name].columns()
        if (low < high).any():
            axes.fill_between(xs, low, high, color=color, alpha=0.25)
        marker = "o" if len(xs) < 40 else None
        [drawn[line.label]] = axes.plot(xs, mean, color=color, linestyle=dashes, marker=marker, markersize=3)
    return drawn | marks


def _set_ticks(axes: Any, ticks: dict[float, object]) -> None:
    """Numbers that span a wide range, as learning rates and sizes do, go on a log scale."""
    if 0 < 4 * min(ticks) <= max(ticks):
        axes.set_xscale("log")
        axes.xaxis.set_major_formatter("{x:g}")
        axes.minorticks_off()
    if len(ticks) <= 8 or list(ticks) != list(ticks.values()):  # Many numbers are better served by a plain scale.
        labels = [f"{tick:.4g}" if isinstance(tick, float) else printable(tick) for tick in ticks.values()]
        axes.set_xticks(list(ticks), labels, rotation=30 if len("".join(labels)) > 30 else 0)


def over_training(runs: list[RunCurves]) -> list[Line]:
    groups = group_seeds(runs, lambda run: run.cost["step"])
    groups.sort(key=lambda group: [*map(_order, group[0].values()), _order(group[1][0].run.path)])
    labels = _labels([settings for settings, _ in groups])
    lines = []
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
    labels = _labels(settings)
    lines = []
    for label, _ in sorted(dict(zip(labels, settings)).items(), key=lambda pair: list(map(_order, pair[1].values()))):
        points = [(at, run) for at, run, own in zip(bins, runs, labels) if own == label]
        seeds = Counter(at for at, _ in points).values()
        if max(seeds) > 1:
            label += f" ({' to '.join(map(str, sorted({min(seeds), max(seeds)})))} seeds)"
        lines.append(line := Line(label.strip(), points=[run for _, run in points]))
        for at, run in points:
            for name in run.curves:
                if is_number(run.latest.get(name)):
                    line.curves[name].add(at, xs[at], run.latest[name])
    return lines, dict(zip(xs, distinct))


def _labels(settings: list[Settings]) -> list[str]:
    def distinct(keys: list[str]) -> int:
        return len({repr([one[key] for key in keys]) for one in settings})

    keys = list(settings[0])
    more = ""
    if len(keys) > MAX_KEYS:  # as when whole models differ. Each key that is kept tells more of them apart.
        keys = [key for count, key in enumerate(keys) if distinct(keys[: count + 1]) > distinct(keys[:count])]
        more = ", ..."
    return [", ".join(f"{key}={one[key]}" for key in keys) + more for one in settings]


def _order(found: object) -> tuple[bool, float, str]:
    """Numbers by size, and then the rest by name."""
    return (False, found, "") if is_number(found) else (True, 0, str(found))
