"""metrics.jsonl: exactly one line for each finished step, whatever was interrupted."""

import json
import math
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from codsworth.files import write_text

EVALUATIONS = "evaluations.jsonl"  # written by `codsworth eval`, which must not touch a live run's metrics


def read_metrics(path: Path) -> list[dict[str, Any]]:
    """A last line that a kill cut short is left out."""
    lines = path.read_bytes().split(b"\n")[:-1] if path.exists() else []
    records = []
    for line in lines:
        try:
            records.append(json.loads(line))
        except ValueError:
            continue
    return records


def read_history(run: Path) -> list[dict[str, Any]]:
    """The metrics, together with the scores that were added after the fact."""
    by_step = {record["step"]: record for record in read_metrics(run / "metrics.jsonl")}
    for entry in read_metrics(run / EVALUATIONS):
        for task, summary in entry["scores"].items():
            # val may be other text than the run's own, and a quick look at a few items must not hide a full score.
            record = by_step.get(entry["step"], {})
            if task != "val" and summary["n"] >= record.get(f"{task}/n", 0):
                record |= {f"{task}/{name}": value for name, value in summary.items()}
    return list(by_step.values())


def rewrite_metrics(path: Path, records: Iterable[dict[str, Any]]) -> None:
    write_text(path, "".join(map(_line, records)))


def last_record(path: Path) -> dict[str, Any] | None:
    records = read_metrics(path)
    return records[-1] if records else None


def amend_last_record(path: Path, values: dict[str, Any]) -> None:
    *earlier, last = read_metrics(path)
    rewrite_metrics(path, [*earlier, last | values])


def copy_metrics(source: Path, target: Path, step: int) -> None:
    """Make `target` hold the records of `source` up to `step`. The two may be one file."""
    rewrite_metrics(target, [record for record in read_metrics(source) if record["step"] <= step])


def append_metrics(path: Path, record: dict[str, Any]) -> None:
    try:
        with path.open("a") as file:
            file.write(_line(record))
    except OSError as error:
        raise OSError(error.errno, error.strerror, str(path)) from error


def is_score(name: str) -> bool:
    """Validation figures, and task scores such as piqa/acc."""
    return name.startswith("val_") or ("/" in name and not name.endswith(("_stderr", "/n")) and "_norm/" not in name)


def _line(record: dict[str, Any]) -> str:
    # JSON has no NaN.
    finite = {key: None if isinstance(x, float) and not math.isfinite(x) else x for key, x in record.items()}
    return json.dumps(finite) + "\n"
