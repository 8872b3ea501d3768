"""TensorBoard's event files, as a mirror of metrics.jsonl: one event for each step, whatever was interrupted."""

import os
import time
from pathlib import Path
from typing import Any

from codsworth.callbacks.interface import Run
from codsworth.checkpoint.metrics import Record, is_number, iter_metrics
from codsworth.checkpoint.run_dir import RunDir
from codsworth.errors import require
from codsworth.report.tables import printable

PREFIX = "events.out.tfevents."
HEADER_BYTES, FOOTER_BYTES = 12, 4  # around each event: its length in 8 bytes, and two checksums


class TensorBoard:
    def __init__(self, folder: RunDir) -> None:
        self._protos = require("tensorboard.compat.proto.event_pb2", "tensorboard", "log.tensorboard")
        self._folder, self._metrics = folder / "tensorboard", folder.metrics
        self._writer: Any = None

    def on_start(self, run: Run) -> None:
        from tensorboard.summary.writer.record_writer import RecordWriter

        self._folder.mkdir(exist_ok=True)
        # The checkpoint's own step goes too, since its evaluation may have been done again.
        earlier = sorted(self._folder.glob(f"{PREFIX}[0-9][0-9][0-9][0-9][0-9][0-9]"))
        known = max((self._cut_back(file, run.step) for file in earlier), default=0)
        # Readers take the files in the order of their names, and nodes' clocks may differ.
        number = int(earlier[-1].suffix[1:]) + 1 if earlier else 0
        self._writer = RecordWriter((self._folder / f"{PREFIX}{number:06d}").open("wb"))
        self._write(step=0, file_version="brain.Event:2")
        # This makes a TensorBoard that is open forget the steps that it has read, and that will be taken again.
        self._write(step=known + 1, session_log={"status": self._protos.SessionLog.START})
        for record in iter_metrics(self._metrics):
            if record["step"] > known:
                self._add(record)
        self._writer.flush()

    def on_step(self, run: Run, record: Record) -> None:
        self._add(record)
        self._writer.flush()

    def close(self) -> None:
        if self._writer:
            self._writer.close()

    def _add(self, record: Record) -> None:
        numbers = {name: x for name, x in record.items() if name != "step" and is_number(x)}
        scalars = [{"tag": printable(name), "simple_value": float(x)} for name, x in numbers.items()]
        self._write(step=record["step"], summary={"value": scalars})

    def _write(self, **fields: object) -> None:
        self._writer.write(self._protos.Event(wall_time=time.time(), **fields).SerializeToString())

    def _cut_back(self, path: Path, first_lost: int) -> int:
        """End the file before that step, or where a crash damaged it. Returns the last step that it still holds."""
        from google.protobuf.message import DecodeError

        size, sound, last = path.stat().st_size, 0, 0
        with path.open("rb") as file:
            while length := int.from_bytes(file.read(HEADER_BYTES)[:8], "little"):
                if sound + HEADER_BYTES + length + FOOTER_BYTES > size:
                    break
                try:
                    event = self._protos.Event.FromString(file.read(length))
                except DecodeError:
                    break
                if event.step >= first_lost:
                    break
                sound, last = file.seek(FOOTER_BYTES, os.SEEK_CUR), event.step if event.HasField("summary") else last
        if sound < size:
            os.truncate(path, sound)
        return last
