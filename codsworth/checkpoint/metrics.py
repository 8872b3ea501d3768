"""metrics.jsonl: exactly one line for each finished step, whatever was interrupted.

A long run's file is hundreds of megabytes, so it is read a line at a time.
"""

import json
import math
import mmap
import re
from collections.abc import Container, Iterator, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any, TypeGuard

from loguru import logger

from codsworth import bucket
from codsworth.files import replacing

METRICS = "metrics.jsonl"
EVALUATIONS = "evaluations.jsonl"  # written by `codsworth eval`, which must not touch a live run's metrics
LARGEST_LOSS = 1e4  # for each target; more than that counts as an overflow

Record = dict[str, Any]  # One line. It has an integer "step"; callbacks may add any JSON value.

_OWN_FIELDS = re.compile(
    r"step|(extra_)?loss|loss_scale|lr|skipped|tokens(_per_s)?|batch_hash|mfu|flops|(data|compute|optimizer)_s"
    r"|grad_norm|(grad|update)_norm/layer_.*|before/val_.*|val_text|.*/items_hash"
)
BEFORE = "before/"  # starts the names of the scores from before a run's first step, which that step's record holds
_VALIDATION_SCORES = ("val_loss", "val_bpb")
_TASK_SCORES = ("acc", "acc_norm", "perplexity", "score", "score_dclm")  # The last two are CORE's.


def iter_metrics(path: Path, warn: bool = False) -> Iterator[Record]:
    """A damaged line is left out, and so is a last line that a kill cut short."""
    if not bucket.fetch(path).exists():
        return
    with path.open("rb") as file:
        for number, line in enumerate(file, 1):
            if not line.endswith(b"\n"):
                break
            if record := _parse(line):
                yield record
            elif warn and line.strip():
                logger.warning(f"{path}:{number} is damaged. Going on without it, and without any more such lines.")
                warn = False


def read_history(run: Path) -> Iterator[Record]:
    """The metrics, together with the scores that were added after the fact."""
    later: dict[int, list[tuple[str, Record]]] = {}
    for entry in iter_metrics(run / EVALUATIONS, warn=True):
        scores = entry["scores"] if isinstance(entry.get("scores"), dict) else {}
        tasks = [(task, summary) for task, summary in scores.items() if isinstance(summary, dict)]
        later.setdefault(entry["step"], []).extend(tasks)
    for record in iter_metrics(run / METRICS, warn=True):
        if "val_loss" in record:
            record = with_shots_in_names(record)
        for task, summary in later.get(record["step"], ()):
            if task == "val":  # A score of another text than the run's own gets a name of its own.
                if (text := summary.get("val_text")) and text != record.get("val_text"):
                    record |= {f"{name}/@{text}": summary.get(name) for name in _VALIDATION_SCORES}
                continue
            added = with_shots_in_names({f"{task}/{name}": value for name, value in summary.items()})
            count = next((name for name in added if name.endswith("/n")), "")
            items = added.get(count)
            items_before = record.get(count)
            # A quick look at a few items must not hide a full score.
            if is_number(items) and not (is_number(items_before) and items < items_before):
                label = count.removesuffix("/n")
                if record.get(f"{label}/items_hash") != summary.get("items_hash"):  # No score of other items stays.
                    record = {name: x for name, x in record.items() if name.rpartition("/")[0] != label}
                record |= added
        yield record


def with_shots_in_names(record: Record) -> Record:
    """piqa/acc becomes piqa-5shot/acc, so that it is never ranked or drawn together with the zero-shot score."""
    renamed = {}
    for name, value in record.items():
        task, _, score = name.rpartition("/")
        if not record.keys() >= {f"{task}/n", f"{task}/shots"}:
            renamed[name] = value
        elif score != "shots":
            renamed[f"{task}-{record[f'{task}/shots']}shot/{score}"] = value
    return renamed


def last_record(path: Path) -> Record:
    """Empty if there is none. It is read from the end."""
    with suppress(FileNotFoundError, ValueError), bucket.fetch(path).open("rb") as file:
        text = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)  # An empty file cannot be mapped.
        start = text.rfind(b"\n")
        while (end := start) > 0:
            start = text.rfind(b"\n", 0, end)
            if record := _parse(text[start + 1 : end]):
                return record
    return {}


def copy_metrics(source: Path, target: Path, step: int, /, **scores: float) -> None:
    """Make `target` hold the records of `source` up to `step`, whose own gains `scores`. The two may be one file."""
    with replacing(target) as new:
        for record in iter_metrics(source, warn=True):
            if record["step"] <= step:
                new.write(_line(record | scores if record["step"] == step else record))


def append_metrics(path: Path, record: Mapping[str, object]) -> None:
    with path.open("ab") as file:
        file.write(_line(record))


def is_number(value: object) -> TypeGuard[float]:
    """One that can be averaged and drawn without overflow."""
    return isinstance(value, int | float) and abs(value) < 1e150


def is_score(name: str, record: Container[str]) -> bool:
    """Validation figures, and task scores such as piqa/acc.

    A task's scores come with its count of items. That tells them from a callback's probe/acc.
    """
    task, _, score = name.rpartition("/")
    is_task_score = bool(task) and score.removeprefix("clean_") in _TASK_SCORES and f"{task}/n" in record
    return is_task_score or name.partition("/")[0] in _VALIDATION_SCORES


def is_item_count(name: str, record: Container[str]) -> bool:
    task, _, count = name.rpartition("/")
    return count in ("n", "seen") and any(f"{task}/{score}" in record for score in _TASK_SCORES)


def is_custom(name: str, record: Container[str]) -> bool:
    """Whether somebody's callback added this name, and not Codsworth."""
    is_ours = _OWN_FIELDS.fullmatch(name)
    return not (is_ours or is_score(name.removesuffix("_stderr"), record) or is_item_count(name, record))


def _parse(line: bytes) -> Record | None:
    try:
        record = json.loads(line)
    except (ValueError, RecursionError):
        return None
    step = record.get("step") if isinstance(record, dict) else None
    return record if type(step) is int and 0 <= step < 2**63 else None


def _line(record: Mapping[str, object]) -> bytes:
    finite = {name: None if isinstance(x, float) and not math.isfinite(x) else x for name, x in record.items()}
    return json.dumps(finite).encode() + b"\n"  # JSON has no NaN.


def describe_scores(record: Record) -> str:
    return "  ".join(f"{name} {x:.4f}" for name, x in record.items() if is_score(name, record) and is_number(x))
