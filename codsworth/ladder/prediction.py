"""The content of ladder.json: the plan before training, and then the prediction, its self-check and its warnings."""

import itertools
import shlex
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from codsworth.checkpoint.locate import run_path
from codsworth.checkpoint.run_dir import RunDir
from codsworth.config.keys import differing_keys
from codsworth.config.schema import Config
from codsworth.config.sizing import size_of
from codsworth.config.stages import stages, total_tokens
from codsworth.data.corpus import Corpus
from codsworth.data.dataset import TrainData
from codsworth.errors import CodsworthError
from codsworth.evaluation.validation import Validation
from codsworth.ladder.ladder_dir import FORMAT, PREDICTED, LadderDir, Results
from codsworth.ladder.rungs import FEWEST_RUNGS, effective_size, predicted_run, rung, rungs
from codsworth.ladder.scaling_law import Law, fit
from codsworth.model.creation import padded_vocab

MIN_STEPS = 80
MAX_EXTRAPOLATION = 10  # times the largest rung
MAX_ERROR = 0.03  # of the self-check
MAX_NOISE = 0.02

Row = dict[str, Any]  # one run of the ladder, or the predicted one


def plan_ladder(ladder: Config, corpus: Corpus) -> Results:
    """All that needs no training. Refuses other data than the rungs so far were trained on."""
    for size, run in LadderDir(run_path(ladder)).begun().items():
        run.check_data(rung(ladder, size), corpus.fingerprint)
    # Of the corpus that is read most often. Asking for each rung could mean packing its documents again.
    epochs = max(end for _, end in TrainData(corpus, ladder).epochs())
    ratio = float(ladder.ladder.tokens_per_parameter)
    target_size = ladder.ladder.predict
    assert target_size

    def describe(size: int, config: Config) -> Row:
        model = config.model
        in_matmuls = size_of(model) + padded_vocab(model, corpus.tokenizer.size) * model.width
        attention = 12 * model.layers * model.heads * model.head_dim  # FLOPs are counted as for MFU.
        return {
            "size": size,
            "effective_size": effective_size(config, ratio),
            "layers": model.layers,
            "width": model.width,
            "global_batch": config.train.global_batch,
            "warmup": config.schedule.warmup,
            "steps": config.train.steps,
            "tokens": total_tokens(config),
            "flops": sum((6 * in_matmuls + attention * stage.seq_len) * stage.tokens for stage in stages(config)),
            "epochs": epochs * total_tokens(config) / total_tokens(ladder),
        }

    rows = [describe(*pair) for pair in rungs(ladder).items()]
    target = describe(target_size, predicted_run(ladder))
    is_starved = bool(differing_keys([rung(ladder, target_size), ladder]))
    return {
        "tokens_per_parameter": ratio,
        "predicted_run": target,
        "rungs": rows,
        "validation": _validation_hashes(ladder, corpus),
        "warnings": list(plan_warnings(rows, target, is_starved)),
        "command": shlex.join(["codsworth", "train", "--config", str(run_path(ladder) / PREDICTED)]),
    }


def plan_warnings(rows: list[Row], target: Row, is_starved: bool) -> Iterator[str]:
    """`is_starved` says that a rung of the predicted size would have got a smaller batch or a shorter warmup."""
    if repeating := [row for row in rows if row["epochs"] > 1]:
        yield (
            f"The data repeats in {_naming(repeating)}, up to {repeating[-1]['epochs']:.3g} times, which bends the "
            "law. Add text, or lower ladder.sizes or ladder.tokens_per_parameter."
        )
    if target["epochs"] > 1:
        yield (
            f"The predicted run would repeat its data: {target['tokens']:,} tokens are {target['epochs']:.3g} epochs. "
            "The law takes every token for new, so with this corpus expect a worse score than it predicts."
        )
    if short := [row for row in rows if row["steps"] < MIN_STEPS]:
        yield (
            f"There are too few steps in {_naming(short)}: under {MIN_STEPS}, a score says more about the start of "
            "training than about size. Lower train.global_batch, or raise ladder.sizes or ladder.tokens_per_parameter."
        )
    if is_starved:
        yield (
            f"The predicted run has only {target['steps']:,} steps for its batch or its warmup, while the rungs get "
            "ones that suit them, so it may score worse than predicted. Lower train.global_batch or schedule.warmup."
        )
    yield from _extrapolation_warning(rows, target)


def with_scores(ladder: Config, plan: Results) -> Results:
    """Adds what the rungs' folders hold by now."""
    for row, config in zip(plan["rungs"], rungs(ladder).values()):
        run = RunDir(run_path(config))
        score = run.summary().get("val_bpb")
        state = "finished" if score else "diverged" if run.is_finished() or run.has_diverged() else "unfinished"
        row |= {"folder": run.path.name, "state": state, "val_bpb": score}
    return plan


def predict(measured: Results, folder: Path) -> Results:
    """Fits the law to the rungs that have a score, and checks it by predicting the largest from the others."""
    rows = measured["rungs"]
    target = measured["predicted_run"]
    if len(scored := [row for row in rows if row["val_bpb"]]) < FEWEST_RUNGS:
        states = ", ".join(f"{row['folder']} ({row['state']})" for row in rows if row not in scored)
        raise CodsworthError(
            f"A law needs {FEWEST_RUNGS} rungs, and {folder} has {len(scored)} with a score, but not {states}. "
            "`codsworth ladder` resumes unfinished ones. For those that diverged, lower optim.lr in a new run.dir."
        )
    *others, largest = scored
    law = fit_rows(scored, [target["effective_size"]])
    [check] = fit_rows(others, [largest["effective_size"]]).predictions
    error = check.predicted_bpb / largest["val_bpb"] - 1
    warnings = [*measured["warnings"], *_fit_warnings(rows, scored, law.noise, error)]
    return {
        "format": FORMAT,
        **law.predictions[0]._asdict(),
        **measured,
        "law": {"E": law.floor, "A": law.scale, "alpha": law.alpha, "noise": law.noise},
        "self_check": {"size": largest["size"], "val_bpb": largest["val_bpb"], **check._asdict(), "error": error},
        "warnings": list(dict.fromkeys([*warnings, *_extrapolation_warning(scored, target)])),
    }


def fit_rows(scored: list[Row], wanted: list[float]) -> Law:
    return fit([row["effective_size"] for row in scored], [row["val_bpb"] for row in scored], wanted)


def _fit_warnings(rows: list[Row], scored: list[Row], noise: float, error: float) -> Iterator[str]:
    if diverged := [row for row in rows if row["state"] == "diverged"]:
        yield (
            f"Training diverged in {_naming(diverged)}, which the law leaves out. The predicted run may diverge too: "
            "try a lower optim.lr."
        )
    if unfinished := [row for row in rows if row["state"] == "unfinished"]:
        yield f"Training has not finished in {_naming(unfinished)}, which the law leaves out. Run the ladder again."
    signs = []
    if abs(error) > MAX_ERROR:
        signs.append(f"the self-check is off by {error:+.1%}")
    if noise > MAX_NOISE:
        signs.append(f"the rungs lie about {noise:.1%} off any smooth curve")
    if worse := [larger for smaller, larger in itertools.pairwise(scored) if larger["val_bpb"] >= smaller["val_bpb"]]:
        signs.append(f"the score is no better in {_naming(worse)} than in the one below")
    if signs:
        yield f"The fit is poor: {'; '.join(signs)}. Do not rely on the prediction. Add larger rungs to ladder.sizes."


def _extrapolation_warning(rows: list[Row], target: Row) -> Iterator[str]:
    if (factor := target["size"] / rows[-1]["size"]) > MAX_EXTRAPOLATION:
        yield (
            f"The extrapolation is far: the predicted run is {factor:,.0f} times the size of the largest rung, and a "
            "curve can turn in ways that the rungs do not show. "
            f"Add a rung of {target['size'] // MAX_EXTRAPOLATION + 1:,} or more."
        )


def _validation_hashes(ladder: Config, corpus: Corpus) -> dict[str, str]:
    last = stages(ladder)[-1]
    return {"text": Validation(corpus, ladder.data, last.weights, last.seq_len, ladder.eval.max_tokens, 1).text}


def _naming(rows: list[Row]) -> str:
    return " and ".join(f"the rung of size {row['size']:,}" for row in rows)
