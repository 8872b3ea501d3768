"""metrics.jsonl: exactly one line for each finished step, whatever was interrupted.

A long run's file is hundreds of megabytes, so it is read a line at a time.
"""

import json
import math
import os
import shutil
from collections.abc import Container, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any, BinaryIO, TypeGuard

from loguru import logger

from codsworth.files import aside, sync

METRICS = "metrics.jsonl"
EVALUATIONS = "evaluations.jsonl"  # written by `codsworth eval`, which must not touch a live run's metrics
LARGEST_LOSS = 1e4  # for each target; more than that counts as an overflow

Record = dict[str, Any]  # One line. It has an integer "step"; callbacks may add any JSON value.

_STEP_FIELDS = frozenset(
    ("step", "loss", "extra_loss", "loss_scale", "lr", "grad_norm", "skipped", "tokens", "batch_hash"),
) | {"tokens_per_s", "mfu", "data_s", "compute_s", "optimizer_s", "flops"}
BEFORE = "before/"  # starts the names of the scores from before a run's first step, which that step's record holds
_VALIDATION_SCORES = ("val_loss", "val_bpb")
_TASK_SCORES = ("acc", "acc_norm", "perplexity")


def iter_metrics(path: Path, warn: bool = False) -> Iterator[Record]:
    """A damaged line is left out, and so is a last line that a kill cut short."""
    return (record for record, _ in _valid_lines(path, warn))


def read_metrics(path: Path) -> list[Record]:
    """All records at once. Use iter_metrics or last_record where the run may be long."""
    return list(iter_metrics(path))


def read_history(run: Path, warn: bool = True) -> Iterator[Record]:
    """The metrics, together with the scores that were added after the fact."""
    later: dict[int, list[tuple[str, Record]]] = {}
    for entry in iter_metrics(run / EVALUATIONS, warn):
        scores = entry["scores"] if isinstance(entry.get("scores"), dict) else {}
        # val may be other text than the run's own.
        tasks = [(task, summary) for task, summary in scores.items() if task != "val" and isinstance(summary, dict)]
        later.setdefault(entry["step"], []).extend(tasks)
    for record in iter_metrics(run / METRICS, warn):
        if "val_loss" in record:
            record = _with_shots_in_names(record)
        for task, summary in later.get(record["step"], ()):
            added = _with_shots_in_names({f"{task}/{name}": value for name, value in summary.items()})
            count = next((name for name in added if name.endswith("/n")), "")
            items, items_before = added.get(count), record.get(count)
            # A quick look at a few items must not hide a full score.
            if is_number(items) and not (is_number(items_before) and items < items_before):
                record |= added
        yield record


def _with_shots_in_names(record: Record) -> Record:
    """piqa/acc becomes piqa-5shot/acc, so that it is never ranked or drawn together with the zero-shot score."""
    shots = {
        task: record[f"{task}/shots"]
        for task in (name[:-2] for name in record if name.endswith("/n"))
        if f"{task}/shots" in record
    }
    renamed = {}
    for name, value in record.items():
        task, _, score = name.rpartition("/")
        if task not in shots:
            renamed[name] = value
        elif score != "shots":
            renamed[f"{task}-{shots[task]}shot/{score}"] = value
    return renamed


def last_record(path: Path) -> Record | None:
    return _last(path)[0]


def amend_last_record(path: Path, values: Mapping[str, object]) -> None:
    last, start = _last(path)
    if last is not None:
        with _replacing(path) as new, path.open("rb") as old:
            shutil.copyfileobj(old, new)
            new.truncate(new.seek(start))
            new.write(_line({**last, **values}))


def copy_metrics(source: Path, target: Path, step: int) -> None:
    """Make `target` hold the records of `source` up to `step`. The two may be one file."""
    with _replacing(target) as new:
        new.writelines(line for record, line in _valid_lines(source, warn=True) if record["step"] <= step)


def append_metrics(path: Path, record: Mapping[str, object]) -> None:
    with _naming(path), path.open("ab") as file:
        file.write(_line(record))


def is_number(value: object) -> TypeGuard[float]:
    """One that can be averaged and drawn without overflow."""
    return isinstance(value, int | float) and abs(value) < 1e150


def is_score(name: str, record: Container[str] | None = None) -> bool:
    """Validation figures, and task scores such as piqa/acc.

    A task's scores come with its count of items. Give the record, and a callback's probe/acc is told from them.
    """
    task, _, score = name.rpartition("/")
    is_task_score = bool(task) and score in _TASK_SCORES and (record is None or f"{task}/n" in record)
    return is_task_score or name.partition("/")[0] in _VALIDATION_SCORES


def is_item_count(name: str, record: Container[str]) -> bool:
    return name.endswith("/n") and f"{name.removesuffix('/n')}/acc" in record


def is_custom(name: str, record: Container[str]) -> bool:
    """Whether somebody's callback added this name, and not Codsworth."""
    is_ours = name in _STEP_FIELDS or name.startswith(("grad_norm/layer_", "update_norm/layer_", f"{BEFORE}val_"))
    return not (is_ours or is_score(name.removesuffix("_stderr"), record) or is_item_count(name, record))


def _valid_lines(path: Path, warn: bool) -> Iterator[tuple[Record, bytes]]:
    if not path.exists():
        return
    damaged, first = 0, 0
    with path.open("rb") as file:
        for number, line in enumerate(file, 1):
            if not line.endswith(b"\n"):
                break
            if (record := _parse(line)) is not None:
                yield record, line
            elif line.strip():
                damaged, first = damaged + 1, first or number
    if damaged and warn:
        others = f", and so are {damaged - 1:,} more lines" if damaged > 1 else ""
        logger.warning(f"{path}:{first} is damaged{others}. Going on with the rest.")


def _last(path: Path) -> tuple[Record | None, int]:
    """The last valid record, and the byte at which its line starts."""
    if not path.exists() or not path.stat().st_size:
        return None, 0
    with path.open("rb") as file:
        size, window = file.seek(0, os.SEEK_END), 2**16
        while True:
            start = file.seek(max(0, size - window))
            *lines, cut_short = file.read(size - start).split(b"\n")
            at = size - len(cut_short)
            for line in reversed(lines[1:] if start else lines):  # The window may begin in the middle of a line.
                at -= len(line) + 1
                if (record := _parse(line)) is not None:
                    return record, at
            if not start:
                return None, 0
            window *= 4


def _parse(line: bytes) -> Record | None:
    try:
        record = json.loads(line)
    except (ValueError, RecursionError):
        return None
    step = record.get("step") if isinstance(record, dict) else None
    return record if type(step) is int and 0 <= step < 2**63 else None


def _line(record: Mapping[str, object]) -> bytes:
    plain = {name: x.tolist() if hasattr(x, "tolist") else x for name, x in record.items()}  # tensors and numpy's
    finite = {name: None if isinstance(x, float) and not math.isfinite(x) else x for name, x in plain.items()}
    return json.dumps(finite, default=str).encode() + b"\n"  # JSON has no NaN.


@contextmanager
def _replacing(path: Path) -> Iterator[BinaryIO]:
    """A kill at any moment leaves the old file or the new."""
    temporary = aside(path)
    try:
        with _naming(path):
            with temporary.open("wb") as file:
                yield file
            sync(temporary)
            temporary.replace(path)
    finally:
        temporary.unlink(missing_ok=True)


@contextmanager
def _naming(path: Path) -> Iterator[None]:
    """A full disk's error names no file by itself."""
    try:
        yield
    except OSError as error:
        raise OSError(error.errno, error.strerror, str(path)) from error
