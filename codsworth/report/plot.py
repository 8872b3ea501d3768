"""A figure of one run, or of several overlaid. matplotlib is imported only to draw."""

import math
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np
from loguru import logger

from codsworth.checkpoint.run_dir import RunDir
from codsworth.config.keys import differing_keys
from codsworth.console import printable
from codsworth.errors import UserError, suggest
from codsworth.report.curves import TITLES, Line, RunCurves, matches, over_key, over_training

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


@contextmanager
def figure_saved_to(output: Path) -> Iterator[Any]:
    if output.suffix.lower() not in (".png", ".svg", ".pdf"):
        raise UserError(f"{output} must end in .png, .svg or .pdf.")
    import matplotlib.figure

    with matplotlib.rc_context(STYLE):
        yield (figure := matplotlib.figure.Figure())
        output.parent.mkdir(parents=True, exist_ok=True)
        figure.savefig(output)


def draw(
    runs: Sequence[RunDir], output: Path, x: str = "step", metrics: Sequence[str] = (), label: str | None = None
) -> None:
    """`x` is one of COSTS, or else what the runs' last values are drawn against.

    `metrics` may hold wildcards. `label` names a lone run in place of its folder.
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
        lines[0].label = label or lines[0].label

        columns, rows = min(len(names), 3), math.ceil(len(names) / 3)
        legend: dict[str, Any] = {}
        for index, name in enumerate(names, 1):
            axes = figure.add_subplot(rows, columns, index, title=printable(TITLES.get(name, name)))
            axes.set_xlabel(printable(COSTS.get(x, x)))
            legend |= _draw_panel(axes, name, lines)
            if is_swept:
                _set_ticks(axes, ticks)
            else:
                axes.set_xlim(0, max(run.cost[x] for run in curves) * 1.02 or None)
                if name in ("lr", "grad_norm", "tokens_per_s") or "/acc" in name:
                    axes.set_ylim(bottom=0)
        legend.pop("", None)
        _lay_out(figure, rows, columns, legend)
        if is_swept:  # Its tick labels can be of any length.
            figure.tight_layout(rect=(0, 0, 1, 3.1 * rows / figure.get_figheight()))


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
    drawn, marks = {}, {}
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


def _lay_out(figure: Any, rows: int, columns: int, legend: dict[str, Any]) -> None:
    """With the legend on top, and margins in inches. A layout engine would double the time that every run pays."""
    entry_width = min(24, 0.7 + 0.085 * max(map(len, legend), default=0))
    width = max(4 * columns, 4.5, entry_width)
    across = min(columns + 1, int(width / entry_width))
    height = 3.1 * rows + 0.15 + 0.22 * math.ceil(len(legend) / across)
    figure.set_size_inches(width, height)
    figure.subplots_adjust(0.75 / width, 0.55 / height, 1 - 0.2 / width, (3.1 * rows - 0.3) / height, 0.25, 0.42)
    figure.legend(legend.values(), list(map(printable, legend)), loc="upper center", ncols=across)
