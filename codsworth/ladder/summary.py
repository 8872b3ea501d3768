"""A ladder's results for people: a table with a few sentences, and a plot."""

from pathlib import Path

import numpy as np

from codsworth.checkpoint.locate import run_path
from codsworth.config.schema import Config
from codsworth.config.yaml_files import to_yaml
from codsworth.files import write_json, write_text
from codsworth.ladder.ladder_dir import PLOT, PREDICTED, RESULTS, TABLE, Results
from codsworth.ladder.prediction import fit_rows
from codsworth.ladder.rungs import predicted_run
from codsworth.report.plot import can_draw, figure_saved_to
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
    print(f"{format_results(results)}\nWrote {RESULTS}, {TABLE} and {PLOT} in {folder}.", flush=True)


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
    target, law, check = results["predicted_run"], results["law"], results["self_check"]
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

    scored, check = [row for row in results["rungs"] if row["val_bpb"]], results["self_check"]
    sizes, target = [row["effective_size"] for row in scored], results["predicted_run"]["effective_size"]
    span = np.geomspace(min(*sizes, target), max(*sizes, target), 40)
    curve, lows, highs = zip(*fit_rows(scored, span.tolist()).predictions)
    bpb, low, high = results["predicted_bpb"], results["low"], results["high"]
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
