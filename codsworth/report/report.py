"""A picture of one run, or of several overlaid."""

from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal

import numpy as np
from loguru import logger

from codsworth.checkpoint.metrics import is_number
from codsworth.checkpoint.run_dir import RunDir
from codsworth.config.recipe import differing_keys
from codsworth.errors import UserError, suggest
from codsworth.report.curves import TITLES, Curves, matches, read_curves
from codsworth.report.lines import Line, Series, over_key, over_training
from codsworth.report.results import Spent
from codsworth.report.tables import printable

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure

AXES = {"flops": "FLOPs", "seconds": "seconds of training"}
MARKS: dict[str, Literal[":", "--"]] = {"restart": ":", "stage": "--"}
MOST_PANELS = 120


def draw(
    runs: Sequence[RunDir], output: Path, x: str = "step", metrics: Sequence[str] = (), label: str | None = None
) -> None:
    """`x` is a field of Spent, or else what the runs' last values are drawn against.

    `metrics` may hold wildcards. `label` names a lone run in place of its folder.
    """
    if output.suffix.lower() not in (".png", ".svg", ".pdf"):
        raise UserError(f"{output} must end in .png, .svg or .pdf.")
    import matplotlib
    from matplotlib.figure import Figure

    is_swept = _is_swept(x, runs)
    curves = [read_curves(run, "step" if is_swept else x, metrics) for run in runs]
    names = _panels(curves, metrics, only_scores=is_swept)
    lines, ticks = over_key(curves, x) if is_swept else (over_training(curves), None)
    lines[0].label = label or lines[0].label
    if left_out := names[MOST_PANELS:]:
        logger.warning(f"{output} is limited to {MOST_PANELS} panels, and leaves out those from {left_out[0]} on.")
        names = names[:MOST_PANELS]

    columns, rows = min(len(names), 3), -(-len(names) // 3)
    figure = Figure(figsize=(max(4 * columns, 4.5), 3.1 * rows), dpi=100, layout="constrained")
    for index, name in enumerate(names, 1):
        axes = figure.add_subplot(rows, columns, index)
        axes.set_xlabel(printable(AXES.get(x, x)), parse_math=False)
        _panel(axes, name, lines, _place_ticks(axes, ticks) if ticks else None)
        if not ticks:
            axes.set_xlim(0, max(run.last_x for run in curves) * 1.02 or None)
            is_accuracy = "/acc" in name and any(name in run.scores for run in curves)
            if name in ("lr", "grad_norm", "tokens_per_s") or is_accuracy:
                axes.set_ylim(bottom=0)
    _legend(figure, lines, columns)
    output.parent.mkdir(parents=True, exist_ok=True)
    with matplotlib.rc_context({"pdf.fonttype": 42}):  # Publishers refuse the default, Type 3.
        figure.savefig(output)


def _is_swept(x: str, runs: Sequence[RunDir]) -> bool:
    if x in Spent._fields:
        return False
    known = ["parameters", *differing_keys([run.config() for run in runs])]
    if x not in known:
        raise UserError(
            f"--x {x} is neither a measure of training nor a key in which these runs differ. "
            f"Choose from: {', '.join([*Spent._fields, *known])}."
        )
    return True


def _panels(runs: list[Curves], patterns: Sequence[str], only_scores: bool) -> list[str]:
    found = list(dict.fromkeys(name for run in runs for name in run.by_name))
    for pattern in patterns:
        if not any(matches(name, pattern) for name in found):
            others = {name for run in runs for name in run.logged} - {pattern}
            raise UserError(f"--y {pattern} names no number in these runs' metrics. {suggest(pattern, others)}")
    if patterns:
        return list(dict.fromkeys(name for pattern in patterns for name in found if matches(name, pattern)))
    ordered = [*(name for name in TITLES if name in found), *(name for name in found if name not in TITLES)]
    scores = [name for name in ordered if any(name in run.scores for run in runs)]
    return (scores if only_scores else ordered) or ["loss"]


def _place_ticks(axes: "Axes", ticks: list[Any]) -> np.ndarray:
    """Returns where each lies. Numbers that span a wide range, as rates and sizes do, go on a log scale."""
    numeric = all(is_number(tick) and not isinstance(tick, bool) for tick in ticks)
    places = np.array(ticks, float) if numeric else np.arange(len(ticks))
    if numeric and 0 < 4 * places[0] <= places[-1]:
        axes.set_xscale("log")
    if not numeric or len(ticks) <= 8:  # Otherwise they would overlap.
        labels = [f"{tick:.4g}" if numeric and isinstance(tick, float) else printable(tick) for tick in ticks]
        slant: dict[str, Any] = {"rotation": 30, "ha": "right"} if len("".join(labels)) > 30 else {}
        axes.set_xticks(places, labels, parse_math=False, **slant)
        axes.minorticks_off()
    return places


def _panel(axes: "Axes", name: str, lines: list[Line], places: np.ndarray | None) -> None:
    axes.set_title(printable(TITLES.get(name, name)), parse_math=False, y=1)
    axes.grid(alpha=0.25)
    axes.spines[["top", "right"]].set_visible(False)
    for number, line in enumerate(lines):
        style = _style(number)
        if series := line.series.get(name):
            _plot(axes, series.x if places is None else places[series.x], series, style)
        for kind, positions in line.marks.items():
            for position in positions:
                axes.axvline(position, color=style["color"], linestyle=MARKS[kind], linewidth=1)


def _plot(axes: "Axes", x: np.ndarray, series: Series, style: dict[str, Any]) -> None:
    """The seeds' mean, in a band from their lowest value to their highest."""
    if series.extremes is not None:
        axes.plot(*series.extremes, color=style["color"], alpha=0.2, linewidth=0.7)
    if len(series.seeds) > 1:
        lowest, highest = np.nanmin(series.seeds, axis=0), np.nanmax(series.seeds, axis=0)
        if len(x) > 1:
            axes.fill_between(x, lowest, highest, color=style["color"], alpha=0.25, linewidth=0)
        else:
            axes.vlines(x, lowest, highest, color=style["color"], alpha=0.25, linewidth=4)
    axes.plot(x, np.nanmean(series.seeds, axis=0), marker="o" if series.is_sparse else None, markersize=3, **style)


def _style(number: int) -> dict[str, Any]:
    """There are ten colours."""
    return {"color": f"C{number}", "linestyle": ("-", "--", "-.", ":")[number // 10 % 4]}


def _legend(figure: "Figure", lines: list[Line], columns: int) -> None:
    from matplotlib.lines import Line2D

    entries = [(Line2D([], [], **_style(number)), line.label) for number, line in enumerate(lines) if line.label]
    for kind, dashes in MARKS.items():
        if any(len(line.marks.get(kind, ())) for line in lines):
            entries.append((Line2D([], [], color="gray", linestyle=dashes, linewidth=1), kind))
    if not entries:
        return
    handles, labels = zip(*entries)
    entry_inches = 0.7 + 0.085 * max(map(len, labels))
    width, height = figure.get_size_inches()
    across = max(1, min(len(entries), columns + 1, int(width / entry_inches)))
    figure.set_size_inches(max(width, min(entry_inches, 24)), height + 0.15 + 0.22 * -(-len(entries) // across))
    # The labels go in afterwards, because matplotlib drops one that starts with _ and reads $...$ as a formula.
    legend = figure.legend(handles, ["-"] * len(handles), loc="outside upper center", ncols=across, frameon=False)
    for text, label in zip(legend.get_texts(), labels):
        text.set(text=printable(label), parse_math=False)
