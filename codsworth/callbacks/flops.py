"""The FLOPs of training so far, counted as MFU counts them."""

from collections.abc import Callable
from functools import cache
from pathlib import Path

from codsworth.callbacks.interface import Run
from codsworth.checkpoint.metrics import Record, is_number, last_record
from codsworth.config.stages import stage_at


class Flops:
    """It goes on from the metrics' last line, so that a checkpoint need hold nothing of it."""

    def __init__(self, flops_per_token: Callable[[int], int], metrics: Path) -> None:
        self._at_context, self._metrics = cache(flops_per_token), metrics
        self._tokens, self._flops = 0, 0

    def on_start(self, run: Run) -> None:
        last = last_record(self._metrics) or {}
        if is_number(last.get("tokens")) and is_number(last.get("flops")):  # Otherwise the next step counts them all.
            self._tokens, self._flops = last["tokens"], last["flops"]

    def on_step(self, run: Run, record: Record) -> None:
        self._flops += (record["tokens"] - self._tokens) * self._at_context(stage_at(run.config, run.step).seq_len)
        self._tokens = record["tokens"]
        record.setdefault("flops", self._flops)  # A user's callback may have its own count.
