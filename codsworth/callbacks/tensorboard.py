"""TensorBoard's event files, as a mirror of metrics.jsonl: one event for each step, whatever was interrupted.

SummaryWriter's `purge_step` only asks readers to ignore the steps that a resume takes again, and not all of them obey.
So each launch writes them anew.
"""

import time
from typing import Any

from codsworth.callbacks.interface import Run
from codsworth.checkpoint.metrics import METRICS, Record, is_number, iter_metrics
from codsworth.console import printable
from codsworth.errors import require


class TensorBoard:
    _writer: Any = None

    def __init__(self) -> None:
        self._protos = require("tensorboard.compat.proto.event_pb2", "tensorboard", "log.tensorboard")

    def on_start(self, run: Run) -> None:
        from tensorboard.summary.writer.event_file_writer import EventFileWriter

        for file in run.folder.glob("tensorboard/events.out.tfevents.*"):
            file.write_bytes(b"")  # A TensorBoard that is open would not get past a file that is gone.
        self._writer = EventFileWriter(str(run.folder / "tensorboard"), flush_secs=10)
        self._writer.add_event(self._protos.Event(session_log={"status": "START"}))  # It then drops what it has.
        for record in iter_metrics(run.folder / METRICS):
            self.on_step(run, record)

    def on_step(self, run: Run, record: Record) -> None:
        numbers = [name for name, x in record.items() if name != "step" and is_number(x)]
        summary = {"value": [{"tag": printable(name), "simple_value": record[name]} for name in numbers]}
        self._writer.add_event(self._protos.Event(wall_time=time.time(), step=record["step"], summary=summary))

    def close(self) -> None:
        if self._writer:
            self._writer.close()
