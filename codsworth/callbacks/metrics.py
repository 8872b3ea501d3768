"""metrics.jsonl."""

from pathlib import Path

from codsworth.callbacks.interface import Run
from codsworth.checkpoint.metrics import Record, append_metrics


class MetricsFile:
    def __init__(self, path: Path) -> None:
        self._path = path

    def on_step(self, run: Run, record: Record) -> None:
        append_metrics(self._path, record)
