"""A picture of one run, or of several overlaid."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np

from codsworth.config.recipe import differing_keys, value
from codsworth.errors import UserError
from codsworth.run.folder import RunFolder
from codsworth.run.metrics import is_score, read_history

PANELS = {
    "loss": "Training loss",
    "val_loss": "Validation loss",
    "val_bpb": "Validation bits per byte",
    "lr": "Learning rate",
    "grad_norm": "Gradient norm",
    "tokens_per_s": "Tokens per second",
}
NOISY = ("loss", "grad_norm", "tokens_per_s")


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

    named = sorted(zip(labels(runs), runs), key=lambda pair: pair[0])
    runs = [run for _, run in named]
    histories = [read_history(run.path) for run in runs]
    if empty := [run for run, history in zip(runs, histories) if not history]:
        raise UserError(f"{empty[0].path} has taken no step yet. Try again when it has.")
    names = dict.fromkeys(name for history in histories for record in history for name in record)
    panels = PANELS | {name: name for name in names if is_score(name) and "/acc" in name}
    rows = -(-len(panels) // 3)
    figure = Figure(figsize=(12, 3.1 * rows + 0.4), dpi=100, layout="constrained")
    for index, (name, title) in enumerate(panels.items(), 1):
        axes = figure.add_subplot(rows, 3, index)
        axes.set(title=title, xlabel="step")
        axes.grid(alpha=0.25)
        axes.spines[["top", "right"]].set_visible(False)
        for number, ((label, run), history) in enumerate(zip(named, histories)):
            _curve(axes, history, name, f"C{number}", label.replace("$", r"\$"))
            for launch in run.provenance()["launches"][1:]:
                axes.axvline(launch["after_step"], color=f"C{number}", linestyle=":", linewidth=1, label="restart")
        axes.set_xlim(0, max(history[-1]["step"] for history in histories) * 1.02)
        if name in ("lr", "grad_norm", "tokens_per_s") or "/acc" in name:
            axes.set_ylim(bottom=0)
    handles = dict(zip(*figure.axes[0].get_legend_handles_labels()[::-1]))
    figure.legend(
        handles.values(), handles.keys(), loc="outside upper center", ncols=min(len(handles), 3), frameon=False
    )
    output.parent.mkdir(parents=True, exist_ok=True)
    figure.savefig(output)


def _curve(axes: Any, history: list[dict[str, Any]], name: str, color: str, label: str) -> None:
    points = [(record["step"], record[name]) for record in history if record.get(name) is not None]
    steps, values = np.array(points, float).reshape(-1, 2).T
    if name in NOISY and (window := len(values) // 50) > 1:
        axes.plot(steps, values, color=color, alpha=0.2, linewidth=0.7)
        steps, values = (np.convolve(series, np.ones(window) / window, "valid") for series in (steps, values))
    axes.plot(steps, values, color=color, label=label, marker="o" if is_score(name) else None, markersize=3)
