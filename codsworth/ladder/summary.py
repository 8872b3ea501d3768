"""A ladder's results for people: a table, a few sentences and a plot, or what one ladder gains over another."""

from pathlib import Path
from typing import NamedTuple

import numpy as np
from loguru import logger

from codsworth.checkpoint import provenance
from codsworth.checkpoint.locate import run_path
from codsworth.config.schema import Config
from codsworth.config.yaml_files import to_yaml
from codsworth.errors import UserError
from codsworth.files import write_json, write_text
from codsworth.ladder.ladder_dir import PLOT, PREDICTED, RESULTS, TABLE, LadderDir, Results
from codsworth.ladder.prediction import fit_rows
from codsworth.ladder.rungs import ladder_recipe, predicted_run
from codsworth.ladder.scaling_law import noise_at
from codsworth.report.plot import can_draw, figure_saved_to
from codsworth.report.results import Result
from codsworth.report.significance import margin
from codsworth.report.table_formats import Column, as_markdown, as_plain, escape_markdown, number_column

SPECS = dict.fromkeys(("size", "layers", "width", "global_batch", "warmup", "steps", "tokens"), ",")
SPECS |= {"flops": ".2e", "epochs": ",.3f", "val_bpb": ".4f"}


def write_results(ladder: Config, results: Results) -> None:
    """The JSON file comes last, and so marks the others as complete."""
    folder = run_path(ladder)
    write_text(folder / PREDICTED, to_yaml(predicted_run(ladder)))
    prose = "".join(f"\n{escape_markdown(line)}\n" for line in _sentences(results))
    write_text(folder / TABLE, as_markdown(_columns(results)) + prose)
    if can_draw("ladder.fit_only=true"):
        _draw(results, folder / PLOT)
    write_json(folder / RESULTS, results)
    print(f"{format_results(results)}\nWrote {RESULTS}, {TABLE} and {PLOT} in {folder}.")


def format_plan(plan: Results) -> str:
    fraction = sum(row["flops"] for row in plan["rungs"]) / plan["predicted_run"]["flops"]
    return (
        f"{as_plain(_columns(plan)[:-1])}\nAt {plan['tokens_per_parameter']:g} tokens for each parameter, "
        f"the rungs cost {fraction:.1%} of the predicted run's FLOPs."
    )


def format_results(results: Results) -> str:
    return "\n".join([as_plain(_columns(results)), "", *_sentences(results)])


def _columns(results: Results) -> list[Column]:
    """The last is of the scores, which a plan lacks."""
    rows = [
        *results["rungs"],
        results["predicted_run"] | {"state": "predicted", "val_bpb": results.get("predicted_bpb")},
    ]
    numbers = [number_column(name, (row.get(name) for row in rows), spec) for name, spec in SPECS.items()]
    return [["run", *(row.get("state", "rung") for row in rows)], *numbers]


def _sentences(results: Results) -> list[str]:
    target = results["predicted_run"]
    law = results["law"]
    check = results["self_check"]
    return [
        f"Predicted for model=sized model.size={target['size']} on {target['tokens']:,} tokens: "
        f"{results['predicted_bpb']:.4f} bits per byte, and likely from {results['low']:.4f} to "
        f"{results['high']:.4f}.",
        f"Self-check: the other rungs predict {check['predicted_bpb']:.4f} for size {check['size']:,}, which scored "
        f"{check['val_bpb']:.4f}. That is off by {check['error']:+.1%}.",
        f"The nearest power law: {law['E']:.3f} + {law['A']:.4g} * size^-{law['alpha']:.3f}",
        f"To train the predicted run: {results['command']}",
        *(f"Warning: {warning}" for warning in results["warnings"]),
    ]


def _draw(results: Results, output: Path) -> None:
    from matplotlib.ticker import EngFormatter, LogLocator

    scored = [row for row in results["rungs"] if row["val_bpb"]]
    check = results["self_check"]
    sizes = [row["effective_size"] for row in scored]
    target = results["predicted_run"]["effective_size"]
    span = np.geomspace(min(*sizes, target), max(*sizes, target), 40)
    curve, lows, highs = zip(*fit_rows(scored, span.tolist()).predictions)
    bpb = results["predicted_bpb"]
    low = results["low"]
    high = results["high"]
    with figure_saved_to(output) as figure:
        axes = figure.add_subplot(xscale="log", title=f"{results['tokens_per_parameter']:g} tokens for each parameter")
        axes.set(xlabel="parameters outside the embedding and head", ylabel="bits per byte")
        axes.fill_between(span, lows, highs, alpha=0.2)
        axes.plot(span, curve, label="the law, and where a run is likely to fall")
        axes.plot(sizes, [row["val_bpb"] for row in scored], "C0o", label="rungs")
        label = f"the largest, predicted from the others: {check['error']:+.1%}"
        axes.plot(sizes[-1], check["predicted_bpb"], "C2x", label=label)
        label = f"predicted: {bpb:.3f} ({low:.3f} to {high:.3f})"
        axes.errorbar(target, bpb, [[bpb - low], [high - bpb]], fmt="C1D", capsize=4, label=label)
        axes.xaxis.set(major_locator=LogLocator(subs=(1, 3)), major_formatter=EngFormatter(sep=""))
        axes.minorticks_off()
        axes.legend()


class Trend(NamedTuple):
    """A straight line through the gains, against the logarithm of the size. Margins are of about 95%."""

    verdict: str
    slope: float  # for each doubling
    slope_margin: float
    margins: list[float]  # of each gain, and last of that at the predicted size


def trend(sizes: list[int], gains: np.ndarray, noise: float, predict: int) -> Trend:
    """`noise` is that of the gain at the largest size. If the gains scatter more than it explains, they overrule it."""
    log_sizes = np.log(np.divide(sizes, max(sizes)))
    at_target = np.array([np.log(predict / max(sizes)), 1])
    stds = noise_at(log_sizes, noise)
    line, covariance = np.polyfit(log_sizes, gains, 1, w=1 / stds, cov="unscaled")
    reduced_chi2 = (((gains - np.polyval(line, log_sizes)) / stds) ** 2).sum() / max(len(sizes) - 2, 1)
    variances = [covariance[0, 0], *stds**2, at_target @ covariance @ at_target]
    slope_margin, *margins = margin(np.sqrt(max(1, reduced_chi2) * np.array(variances)))
    verdict = "cannot be told from noise" if abs(line[0]) <= slope_margin else "grows" if line[0] > 0 else "fades"
    return Trend(verdict, line[0] * np.log(2), slope_margin * np.log(2), margins)


def compare_ladders(one: LadderDir, other: LadderDir) -> tuple[list[Column], list[str]]:
    """A table, and the sentences that go under it. The predicted size is the first ladder's."""
    first = _finished_results(one)
    second = _finished_results(other)
    ours, theirs = ({Result(run).val_text() for run in ladder.begun().values()} - {None} for ladder in (one, other))
    if first["validation"] != second["validation"] and not (ours and ours == theirs):
        raise UserError(
            f"{one.path} and {other.path} were scored on different validation text, so a gain would mean nothing. "
            "Give both the same data.val_source, and with different tokenizers eval.max_tokens=all."
        )
    scored = [{row["size"]: row for row in results["rungs"] if row["val_bpb"]} for results in (first, second)]
    if len(sizes := sorted(scored[0].keys() & scored[1].keys())) < 2:
        raise UserError(
            f"{one.path} and {other.path} have fewer than two sizes in common. Run both with the same ladder.sizes, "
            "which trains only the rungs that are new."
        )
    target = first["predicted_run"]["size"]
    own = second["predicted_run"]
    [predicted] = fit_rows(
        list(scored[1].values()), [own["effective_size"] if own["size"] == target else target]
    ).predictions
    before = [*(scored[0][size]["val_bpb"] for size in sizes), first["predicted_bpb"]]
    after = [*(scored[1][size]["val_bpb"] for size in sizes), predicted.predicted_bpb]
    percent = 100 * (1 - np.divide(after, before))
    noises = [
        noise_at(np.log(sizes[-1] / max(rows)), results["law"]["noise"])
        for rows, results in zip(scored, (first, second))
    ]
    verdict, slope, slope_margin, margins = trend(sizes, percent[:-1], 100 * np.hypot(*noises), target)

    columns: list[Column] = [
        ["run", *("rung" for _ in sizes), "predicted"],
        number_column("size", [*sizes, target], ","),
        number_column("first_bpb", before, ".4f"),
        number_column("second_bpb", after, ".4f"),
        number_column("gain_percent", percent, "+.2f"),
        number_column("margin", margins, ".2f"),
    ]
    changes = provenance.differences(ladder_recipe(one.config()), ladder_recipe(other.config()))
    subject = "Whether the gain changes with size" if "noise" in verdict else "As the size rises, the gain"
    return columns, [
        f"From {one.path} to {other.path}: {'; '.join(changes) or 'the same settings'}.",
        f"{subject} {verdict}: {slope:+.2f} ± {slope_margin:.2f} percentage points for each doubling. "
        "A gain above 0 means that the second is better.",
    ]


def _finished_results(folder: LadderDir) -> Results:
    if not (results := folder.results()):
        raise UserError(f"{folder.path} is a ladder that has not finished. Wait for it, or run its command again.")
    if results["warnings"]:
        logger.warning(f"{folder.path} has warnings of its own, which `codsworth inspect` shows.")
    return results
