"""A ladder's findings for people: a table with a few sentences, and a plot."""

import math
from collections.abc import Sequence
from pathlib import Path

import numpy as np
from loguru import logger

from codsworth.config.compose import to_yaml
from codsworth.config.schema import Config
from codsworth.files import write_json, write_text
from codsworth.report import tables
from codsworth.report.tables import Column, mean_of
from codsworth.tools.ladder.findings import fit_rows
from codsworth.tools.ladder.folder import FINDINGS, PLOT, PREDICTED, TABLE, Findings, folder_of
from codsworth.tools.ladder.rungs import predicted_run

FORMS = dict.fromkeys(("size", "layers", "width", "global_batch", "warmup", "steps", "tokens"), ",")
FORMS |= {"flops": ".2e", "epochs": ",.3f"}


def write(ladder: Config, findings: Findings) -> None:
    """The JSON file comes last, and so marks the others as whole."""
    folder = folder_of(ladder)
    write_text(folder / PREDICTED, to_yaml(predicted_run(ladder)))
    lines = [*_conclusions(findings), *(f"Warning: {warning}" for warning in findings["warnings"])]
    prose = "".join(f"\n{tables.markdown_text(line)}\n" for line in lines)
    write_text(folder / TABLE, tables.as_markdown(_columns(findings)) + prose)
    try:
        draw(findings, folder / PLOT)
    except ModuleNotFoundError as error:  # A bare GPU image trains, and may have no matplotlib.
        logger.warning(f"No picture without {error.name}. ladder.fit_only=true draws it on another machine.")
    write_json(folder / FINDINGS, findings)


def as_plan(planned: Findings) -> str:
    share = sum(row["flops"] for row in planned["rungs"]) / planned["predicted_run"]["flops"]
    return (
        f"{tables.as_plain(_columns(planned))}\nAt {planned['tokens_per_parameter']:g} tokens for each parameter, "
        f"the rungs cost {share:.1%} of the predicted run's FLOPs."
    )


def as_text(findings: Findings) -> str:
    warnings = [f"Warning: {warning}" for warning in findings["warnings"]]
    return "\n".join([tables.as_plain(_columns(findings)), "", *_conclusions(findings), *warnings])


def _columns(findings: Findings) -> list[Column]:
    """A plan has no scores yet."""
    rungs = findings["rungs"]
    rows = [*rungs, findings["predicted_run"] | {"val_bpb": findings.get("predicted_bpb")}]
    forms = FORMS | ({"val_bpb": ".4f"} if "predicted_bpb" in findings else {})
    figures = [(name, [mean_of([row[name]], form) for row in rows]) for name, form in forms.items()]
    return [("run", [*(row.get("state", "rung") for row in rungs), "predicted"]), *figures]


def _conclusions(findings: Findings) -> list[str]:
    target, law, check = findings["predicted_run"], findings["law"], findings["self_check"]
    return [
        f"Predicted for model=sized model.size={target['size']} on {target['tokens']:,} tokens: "
        f"{findings['predicted_bpb']:.4f} bits per byte, and likely from {findings['low']:.4f} to "
        f"{findings['high']:.4f}.",
        f"Self-check: the other rungs predict {check['predicted_bpb']:.4f} for size {check['size']:,}, which scored "
        f"{check['val_bpb']:.4f}. That is off by {check['error']:+.1%}.",
        f"The nearest power law: {law['E']:.3f} + {law['A']:.4g} * size^-{law['alpha']:.3f}",
        f"To train the predicted run: {findings['command']}",
    ]


def draw(findings: Findings, output: Path) -> None:
    from matplotlib.figure import Figure

    scored = [row for row in findings["rungs"] if row["val_bpb"]]
    target, check, predicted = findings["predicted_run"], findings["self_check"], findings["predicted_bpb"]
    sizes, goal = [row["effective_size"] for row in scored], target["effective_size"]
    span = np.geomspace(min(*sizes, goal), max(*sizes, goal), 40)
    curve, low, high = np.array(fit_rows(scored, span.tolist()).predictions).T

    figure = Figure(figsize=(6.4, 4.2), dpi=120, layout="constrained")
    axes = figure.add_subplot(xscale="log", xlabel="parameters outside the embedding and head", ylabel="bits per byte")
    axes.fill_between(span, low, high, alpha=0.2, linewidth=0)
    axes.plot(span, curve, label="the law, and where a run is likely to fall")
    axes.plot(sizes, [row["val_bpb"] for row in scored], "o", color="C0", label="rungs")
    label = f"the largest, predicted from the others: {check['error']:+.1%}"
    axes.plot(sizes[-1], check["predicted_bpb"], "x", color="C2", markersize=8, label=label)
    reach = [[predicted - findings["low"]], [findings["high"] - predicted]]
    label = f"predicted: {predicted:.3f} ({findings['low']:.3f} to {findings['high']:.3f})"
    axes.errorbar(goal, predicted, reach, fmt="D", color="C1", capsize=4, label=label)
    axes.set_xticks(*_ticks([row["size"] for row in (*scored, target)]))
    axes.minorticks_off()
    axes.set_title(f"{findings['tokens_per_parameter']:g} tokens for each parameter")
    axes.grid(alpha=0.25)
    axes.spines[["top", "right"]].set_visible(False)
    axes.legend(frameon=False)
    figure.savefig(output)


def _ticks(sizes: Sequence[int]) -> tuple[list[int], list[str]]:
    """At the sizes, leaving out those whose labels would overlap a larger one's."""
    room, kept = math.log(max(sizes) / min(sizes)) / 12, [max(sizes)]
    for size in sorted(sizes, reverse=True):
        if math.log(kept[-1] / size) > room:
            kept.append(size)
    powers = [min(int(math.log10(size)) // 3, 4) for size in kept]
    return kept, [f"{size / 1000**power:.3g}{' kMBT'[power]}" for size, power in zip(kept, powers)]
