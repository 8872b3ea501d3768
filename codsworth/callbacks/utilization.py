"""Model FLOPs utilisation: the share of the hardware's peak that the model's own arithmetic takes."""

from collections.abc import Callable
from functools import cache

from loguru import logger

from codsworth.callbacks.interface import Run
from codsworth.checkpoint.metrics import Record
from codsworth.config.stages import stage_at
from codsworth.distributed.world import World
from codsworth.model.mode import ComputeMode
from codsworth.tuning import hardware as chips


class Utilization:
    def __init__(self, flops_per_token: Callable[[int], int], mode: ComputeMode, world: World) -> None:
        """`flops_per_token` is given the context. Every rank must call this."""
        peak, self.basis = chips.peak_flops(mode.device, mode.dtype)
        logger.info(f"MFU is relative to {self.basis}: {peak / 1e12:.3g} TFLOP/s a rank.")
        self._peak, self._flops_per_token = sum(world.gather(peak)), cache(flops_per_token)

    def of(self, tokens_per_s: float, context: int) -> float:
        return tokens_per_s * max(self._flops_per_token(context), 1) / self._peak

    def on_step(self, run: Run, record: Record) -> None:
        record["mfu"] = self.of(record["tokens_per_s"], stage_at(run.config, run.step).seq_len)
