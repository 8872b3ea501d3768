"""What a ladder says: its doubts before it trains, and then the prediction, the self-check and further doubts."""

import itertools
import shlex
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

from codsworth.checkpoint.metrics import is_number
from codsworth.checkpoint.run_dir import RunDir
from codsworth.config.recipe import differing_keys, run_path
from codsworth.config.schema import Config
from codsworth.config.sizing import size_of
from codsworth.config.stages import stages, total_tokens
from codsworth.data.corpus import Corpus
from codsworth.data.samples import Samples
from codsworth.errors import CodsworthError
from codsworth.files import digest, read_json
from codsworth.model.creation import padded_vocab
from codsworth.tools.ladder import law
from codsworth.tools.ladder.folder import FORMAT, PREDICTED, Findings, folder_of
from codsworth.tools.ladder.rungs import FEWEST_RUNGS, effective_size, predicted_run, rung, rungs

FEWEST_STEPS = 80
FARTHEST = 10  # times the largest rung
LARGEST_ERROR = 0.03  # of the self-check
LARGEST_NOISE = 0.02

Row = dict[str, Any]  # one run of the ladder, or the predicted one


def describe(config: Config, size: int, ladder: Config, corpus: Corpus) -> Row:
    """A run's shape, length and cost. FLOPs are counted as for MFU."""
    model = config.model
    multiplied = size_of(model) + padded_vocab(model, corpus.tokenizer.size) * model.width
    flops = sum((6 * multiplied + 12 * model.layers * model.width * one.seq_len) * one.tokens for one in stages(config))
    return {
        "size": size,
        "effective_size": effective_size(config, float(ladder.ladder.tokens_per_parameter)),
        "layers": model.layers,
        "width": model.width,
        "global_batch": config.train.global_batch,
        "warmup": config.schedule.warmup,
        "steps": config.train.steps,
        "tokens": total_tokens(config),
        "flops": flops,
    }


def plan(ladder: Config, corpus: Corpus) -> Findings:
    """The part of the findings that needs no training."""
    predict = ladder.ladder.predict
    assert predict
    rows = [describe(config, size, ladder, corpus) for size, config in rungs(ladder).items()]
    target = describe(predicted_run(ladder), predict, ladder, corpus)
    epochs = max(end for _, end in Samples(corpus, ladder).epochs())  # of the corpus that is read most often
    for row in (*rows, target):  # Asking for each rung could mean packing its documents again.
        row["epochs"] = epochs * row["tokens"] / target["tokens"]
    is_starved = bool(differing_keys([rung(ladder, predict), ladder]))
    return {
        "tokens_per_parameter": ladder.ladder.tokens_per_parameter,
        "predicted_run": target,
        "rungs": rows,
        "validation": _validation(ladder, corpus),
        "warnings": list(doubts_beforehand(rows, target, is_starved)),
    }


def doubts_beforehand(rows: Sequence[Row], target: Row, is_starved: bool) -> Iterator[str]:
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
    if short := [row for row in rows if row["steps"] < FEWEST_STEPS]:
        yield (
            f"There are too few steps in {_naming(short)}: under {FEWEST_STEPS}, a score says more about the start of "
            "training than about size. Lower train.global_batch, or raise ladder.sizes or ladder.tokens_per_parameter."
        )
    if is_starved:
        yield (
            f"The predicted run has only {target['steps']:,} steps for its batch or its warmup, while the rungs get "
            "ones that suit them, so it may score worse than predicted. Lower train.global_batch or schedule.warmup."
        )
    if far := _too_far(rows, target):
        yield far


def conclude(ladder: Config, planned: Findings) -> Findings:
    """Adds what the rungs' folders hold by now."""
    rows = [row | _outcome(config) for row, config in zip(planned["rungs"], rungs(ladder).values())]
    command = shlex.join(["codsworth", "train", "--config", str(folder_of(ladder) / PREDICTED)])
    return judge(planned | {"rungs": rows}, folder_of(ladder).path) | {"command": command}


def judge(measured: Findings, folder: Path) -> Findings:
    """Fits the law to the rungs that have a score, and checks it."""
    rows, target = measured["rungs"], measured["predicted_run"]
    scored, lost = ([row for row in rows if bool(row["val_bpb"]) == has] for has in (True, False))
    if len(scored) < FEWEST_RUNGS:
        states = ", ".join(f"{row['folder']} ({row['state']})" for row in lost)
        raise CodsworthError(
            f"A law needs {FEWEST_RUNGS} rungs, and {folder} has {len(scored)} with a score, but not {states}. "
            "`codsworth ladder` goes on with unfinished ones. For those that diverged, lower optim.lr in a new run.dir."
        )
    found = fit_rows(scored, [target["effective_size"]])
    [prediction], check = found.predictions, _self_check(scored)
    warnings = [*measured["warnings"], *_left_out(lost), _too_far(scored, target)]
    warnings += _doubts_of_fit(scored, found, check)
    return {
        "format": FORMAT,
        "predicted_bpb": prediction.bpb,
        "low": prediction.low,
        "high": prediction.high,
        **measured,
        "law": {"E": found.floor, "A": found.scale, "alpha": found.alpha, "noise": found.noise},
        "self_check": check,
        "warnings": list(dict.fromkeys(filter(None, warnings))),
    }


def fit_rows(scored: Sequence[Row], wanted: Sequence[float]) -> law.Law:
    return law.fit([row["effective_size"] for row in scored], [row["val_bpb"] for row in scored], wanted)


def _outcome(config: Config) -> Row:
    run = RunDir(run_path(config))
    score = read_json(run / "summary.json").get("val_bpb") if run.is_finished() else None
    if is_number(score) and score > 0:
        return {"folder": run.path.name, "state": "finished", "val_bpb": score}
    state = "diverged" if run.has_diverged() or run.is_finished() else "unfinished"
    return {"folder": run.path.name, "state": state, "val_bpb": None}


def _self_check(scored: Sequence[Row]) -> Row:
    *others, largest = scored
    [(bpb, low, high)] = fit_rows(others, [largest["effective_size"]]).predictions
    actual = largest["val_bpb"]
    found = {"size": largest["size"], "val_bpb": actual, "predicted_bpb": bpb, "low": low, "high": high}
    return found | {"error": bpb / actual - 1}


def _left_out(lost: Sequence[Row]) -> Iterator[str]:
    if diverged := [row for row in lost if row["state"] == "diverged"]:
        yield (
            f"Training diverged in {_naming(diverged)}, which the law leaves out. The predicted run may diverge too: "
            "try a lower optim.lr."
        )
    if unfinished := [row for row in lost if row["state"] == "unfinished"]:
        yield f"Training has not finished in {_naming(unfinished)}, which the law leaves out. Run the ladder again."


def _doubts_of_fit(scored: Sequence[Row], found: law.Law, check: Mapping[str, float]) -> Iterator[str]:
    worse = [larger for smaller, larger in itertools.pairwise(scored) if larger["val_bpb"] >= smaller["val_bpb"]]
    signs = {
        f"the self-check is off by {check['error']:+.1%}": abs(check["error"]) > LARGEST_ERROR,
        f"the rungs lie about {found.noise:.1%} off any smooth curve": found.noise > LARGEST_NOISE,
        f"the score is no better in {_naming(worse)} than in the one below": worse,
    }
    if seen := [sign for sign, is_seen in signs.items() if is_seen]:
        yield f"The fit is poor: {'; '.join(seen)}. Do not rely on the prediction. Add larger rungs to ladder.sizes."


def _too_far(rows: Sequence[Row], target: Row) -> str | None:
    if (reach := target["size"] / rows[-1]["size"]) <= FARTHEST:
        return None
    return (
        f"The extrapolation is far: the predicted run is {reach:,.0f} times the size of the largest rung, and a "
        f"curve can turn in ways that the rungs do not show. Add a rung of {target['size'] // FARTHEST + 1:,} or more."
    )


def _validation(ladder: Config, corpus: Corpus) -> dict[str, str]:
    """Stores keep no text, so `text` goes by its length, which no tokenizer changes. `sample` goes by the tokens."""
    last = stages(ladder)[-1]
    splits = [store.manifest["splits"]["val"] for store in corpus.val]
    shares = [round(weight / sum(last.weights), 9) for weight in last.weights]
    text = [[split["documents"], split["bytes"], share] for split, share in zip(splits, shares) if share]
    sample = [[store.content for store in corpus.val], last.seq_len, ladder.data.packing, ladder.eval.max_tokens]
    return {"text": digest(sorted(text))[:12], "sample": digest(sample)[:12]}


def _naming(rows: Sequence[Row]) -> str:
    return f"the rung{'s' * (len(rows) > 1)} of size {' and '.join(format(row['size'], ',') for row in rows)}"
