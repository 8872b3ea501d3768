"""Progress: a bar on a terminal, and a plain line every few steps anywhere else."""

import sys
import time
from datetime import timedelta
from typing import Any

from loguru import logger

from codsworth.callbacks.interface import Run
from codsworth.checkpoint.metrics import Record, describe_scores
from codsworth.console import progress_bar


class Progress:
    _bar: Any = None

    def on_start(self, run: Run) -> None:
        self._first = run.step + 1
        self._began = time.monotonic()
        if sys.stderr.isatty():
            self._bar = progress_bar()
            self._task = self._bar.add_task("starting", total=run.config.train.steps, completed=run.step)
            self._bar.start()

    def on_step(self, run: Run, record: Record) -> None:
        step = run.step
        last = run.config.train.steps
        pace = (time.monotonic() - self._began) / max(step - self._first, 1)
        if step == self._first:  # It may have spent minutes compiling.
            self._began = time.monotonic()
        extra = f" + {record['extra_loss']:.4f}" if "extra_loss" in record else ""
        line = (
            f"step {step}/{last}  loss {record['loss']:.4f}{extra}  {record['tokens_per_s']:,.0f} tokens/s  "
            f"MFU {record['mfu']:.0%}  {timedelta(seconds=round(pace * (last - step)))} left"
        )
        if self._bar:
            self._bar.update(self._task, completed=step, description=line)
        if step % run.config.log.every == 0 or step in (self._first, last):
            logger.log("DEBUG" if self._bar else "INFO", line)
        if "skipped" in record:
            logger.warning(
                f"Skipped step {step} ({record['skipped']}): loss {record['loss']:.4g}, "
                f"gradient norm {record['grad_norm']:.4g}."
            )
        if "val_loss" in record:
            logger.info(f"step {step}  {describe_scores(record)}")

    def close(self, *_: Run) -> None:
        if self._bar:
            self._bar.stop()

    on_end = close
