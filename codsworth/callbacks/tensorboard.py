"""TensorBoard's event files, as a mirror of metrics.jsonl: one event for each step, whatever was interrupted.

SummaryWriter's `purge_step` only asks readers to ignore the steps that a resume takes again, and not all of them obey.
So a launch also cuts those steps from the files.
"""

import os
import time
from pathlib import Path
from typing import Any

from codsworth.callbacks.interface import Run
from codsworth.checkpoint.metrics import Record, is_number, iter_metrics
from codsworth.checkpoint.run_dir import RunDir
from codsworth.console import printable
from codsworth.errors import require

PREFIX = "events.out.tfevents."
FRAMING_BYTES = 16  # around each event: its length, and two checksums


class TensorBoard:
    def __init__(self, folder: RunDir) -> None:
        self._protos = require("tensorboard.compat.proto.event_pb2", "tensorboard", "log.tensorboard")
        self._folder, self._metrics = folder / "tensorboard", folder.metrics
        self._writer: Any = None

    def on_start(self, run: Run) -> None:
        from tensorboard.summary.writer.record_writer import RecordWriter

        self._folder.mkdir(exist_ok=True)
        # Numbered, because readers take the files in the order of their names, and nodes' clocks may differ.
        earlier = sorted(self._folder.glob(f"{PREFIX}??????"), reverse=True)
        # The checkpoint's own step goes too, since its evaluation may have been done again.
        last_kept = next(filter(None, (self._truncate(file, run.step) for file in earlier)), 0)
        number = int(earlier[0].suffix[1:]) + 1 if earlier else 0
        self._writer = RecordWriter((self._folder / f"{PREFIX}{number:06d}").open("wb"))
        self._write(file_version="brain.Event:2")
        self._write(step=last_kept + 1, session_log={"status": "START"})  # the purge, for a TensorBoard that is open
        for record in iter_metrics(self._metrics):
            if record["step"] > last_kept:
                self.on_step(run, record)

    def on_step(self, run: Run, record: Record) -> None:
        scalars = [
            {"tag": printable(name), "simple_value": float(x)}
            for name, x in record.items()
            if name != "step" and is_number(x)
        ]
        self._write(step=record["step"], summary={"value": scalars})

    def close(self) -> None:
        if self._writer:
            self._writer.close()

    def _write(self, **fields: object) -> None:
        self._writer.write(self._protos.Event(wall_time=time.time(), **fields).SerializeToString())
        self._writer.flush()

    def _truncate(self, path: Path, first_lost: int) -> int:
        """End the file before that step, or where a crash damaged it. Returns the last step that it still holds."""
        from tensorboard.backend.event_processing.event_file_loader import RawEventFileLoader

        size = last = 0
        for stored in RawEventFileLoader(str(path)).Load():
            if (event := self._protos.Event.FromString(stored)).step >= first_lost:
                break
            size += len(stored) + FRAMING_BYTES
            last = event.step if event.HasField("summary") else last
        os.truncate(path, size)
        return last
