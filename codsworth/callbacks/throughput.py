"""Model FLOPs utilisation (MFU), which is the fraction of the hardware's peak that the model's own arithmetic takes."""

import re

from loguru import logger

from codsworth.callbacks.interface import Run
from codsworth.checkpoint.metrics import METRICS, Record, last_record
from codsworth.config.stages import Stage
from codsworth.distributed.world import World
from codsworth.model.interface import LanguageModel
from codsworth.tuning.hardware import GPUS, ComputeMode, device_name, matmul_rate


class Throughput:
    def __init__(self, model: LanguageModel, stages: list[Stage], mode: ComputeMode, world: World) -> None:
        """Every rank must call this."""
        name = device_name(mode.device)
        self._known = next((gpu for gpu in GPUS.values() if re.search(gpu.pattern, name)), None)
        peak = self._known.peak_flops if self._known else matmul_rate(mode.device, mode.dtype)
        self.basis = f"the {name}'s dense {self._known.precision} peak" if self._known else "a measured matmul rate"
        logger.info(f"MFU is relative to {self.basis}: {peak / 1e12:.3g} TFLOP/s a rank.")
        self._peak = sum(world.gather(peak))
        self.flops_per_token = {stage: max(model.flops_per_token(stage.seq_len), 1) for stage in stages}

    def mfu(self, tokens_per_s: float, stage: Stage) -> float:
        rate = tokens_per_s * self.flops_per_token[stage]
        if not self._known:  # A short measurement on a busy machine may fall below what the run itself reaches.
            self._peak = max(self._peak, rate)
        return rate / self._peak

    def on_start(self, run: Run) -> None:
        """The count of FLOPs goes on from the metrics' last line, so that a checkpoint need hold nothing of it."""
        last = last_record(run.folder / METRICS)
        self._flops = last.get("flops") or 0
        self._tokens = last["tokens"] if self._flops else 0

    def on_step(self, run: Run, record: Record) -> None:
        stage = next(stage for stage in self.flops_per_token if run.step in stage.steps)
        self._flops += (record["tokens"] - self._tokens) * self.flops_per_token[stage]
        self._tokens = record["tokens"]
        record |= {"mfu": self.mfu(record["tokens_per_s"], stage), "flops": self._flops}
