"""Model FLOPs utilisation: the share of the hardware's peak that the model's own arithmetic takes."""

from loguru import logger

from codsworth.callbacks.interface import Run
from codsworth.cluster import chips
from codsworth.cluster.world import World
from codsworth.model.mode import ComputeMode
from codsworth.run.metrics import Record


class Utilization:
    def __init__(self, flops_per_token: int, mode: ComputeMode, world: World) -> None:
        """Every rank must call this."""
        peak, self.basis = chips.peak_flops(mode.device, mode.dtype)
        logger.info(f"MFU is relative to {self.basis}: {peak / 1e12:.3g} TFLOP/s a rank.")
        self.tokens_per_s_at_peak = sum(world.gather(peak)) / max(flops_per_token, 1)

    def on_step(self, run: Run, record: Record) -> None:
        record["mfu"] = record["tokens_per_s"] / self.tokens_per_s_at_peak
