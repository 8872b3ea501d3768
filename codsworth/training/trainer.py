"""One optimizer step, and what the ranks tell each other about it.

On a GPU the host only queues work. It waits for the device once in a step, for the gradient's norm, and talks to the
other hosts once, while the device is busy with the update.
"""

import math
import time
from collections.abc import Sequence
from contextlib import nullcontext
from dataclasses import asdict, dataclass
from typing import NamedTuple

import torch
from torch.nn.utils import clip_grads_with_norm_

from codsworth.checkpoint.metrics import LARGEST_LOSS, Record
from codsworth.config.schema import Config
from codsworth.config.stages import stages
from codsworth.data.dataset import HASH_BITS, Batch
from codsworth.distributed.world import World
from codsworth.model.tensor_files import StateDict
from codsworth.training.averaging import WeightAverage
from codsworth.training.optim import Optimizers
from codsworth.training.parallel import DataParallel
from codsworth.tuning.tuner import Plans

LOSS_UNIT = 2**40  # Losses are summed as integers, so that the logged value doesn't depend on the ranks either.


class StepResult(NamedTuple):
    losses: list[float]  # for each of this rank's micro-batches in turn: the summed cross-entropy, and any other terms
    record: Record  # the metrics that are the same on every rank, and why the update was skipped, if it was
    began: float
    backward_done: float


class Trainer:
    def __init__(self, model: DataParallel, optimizer: Optimizers, plans: Plans, cfg: Config, world: World) -> None:
        self.model = model
        self.optimizer = optimizer
        self.plans = plans
        self.world = world
        self.seed = cfg.seed
        self.stages = stages(cfg)
        self.max_grad_norm = cfg.optim.clip
        self.step, self.tokens, self.bad_steps = 0, 0, 0  # Bad steps count while they come in a row.
        self.spikes = SpikeFilter()
        self.spike_factor = cfg.train.skip_spikes
        self.average = WeightAverage(model.loaded.module, cfg.train) if cfg.train.average else None

    def train_step(self, step: int, batch: Batch, lr_multiplier: float) -> StepResult:
        model = self.model
        self.step = step
        began = time.perf_counter()
        model.zero_grad()

        # Gradient accumulation. Each loss is a sum over its targets, so dividing each by the count in the whole global
        # batch gives the mean, however the batch was split among ranks and micro-batches.
        losses = []
        for micro_batch in batch.micro_batches:
            inputs, targets, *masking = model.mode.to_device(*micro_batch[:4])
            self._seed_dropout(step, micro_batch.place)
            # DDP all-reduces the gradients during the last backward pass alone.
            with nullcontext() if micro_batch is batch.micro_batches[-1] else model.no_sync():
                with model.mode.autocast():
                    outputs = model(inputs, targets, *masking)  # forward, up to the head: see model/loss.py
                losses.append(model.backward(outputs, targets, 1 / max(batch.num_targets, 1)))
            del outputs  # For some models these are all the logits.
            self.world.progress()
        model.finish_grad_sync()

        total_norm = model.grad_norm()
        grad_norm, *values = torch.cat([total_norm[None], *losses]).tolist()  # the step's one wait for the device
        backward_done = time.perf_counter()

        record = {"lr": self.optimizer.set_lr(lr_multiplier), "grad_norm": grad_norm}
        if not math.isfinite(grad_norm):
            record["skipped"] = "non-finite"
        elif self.spikes.is_spike(grad_norm, self.spike_factor):
            record["skipped"] = "spike"
        else:
            if 0 < self.max_grad_norm < grad_norm:
                clip_grads_with_norm_(model.parameters, self.max_grad_norm, total_norm)
            self.optimizer.step()  # the weight update: Muon in muon.py, and torch's AdamW
        return StepResult(values, record, began, backward_done)

    def finish_step(
        self, batch: Batch, result: StepResult, began: float, flags: Sequence[bool]
    ) -> tuple[Record, list[bool]]:
        """The step's metrics over all ranks, and for each flag whether any rank raised it. One all-reduce does both."""
        means = [loss / max(batch.num_targets, 1) for loss in result.losses]
        overflowed = not all(abs(mean) < LARGEST_LOSS for mean in means)
        units = [] if overflowed else [round(mean * LOSS_UNIT) for mean in means]
        own_hash = sum(micro_batch.hash for micro_batch in batch.micro_batches) % 2**HASH_BITS
        loss, extra_loss, overflows, batch_hash, *votes = self.world.sum(
            [sum(units[::2]), sum(units[1::2]), overflowed, own_hash, *flags]
        )
        done = time.perf_counter()
        self.tokens += batch.num_targets
        self.bad_steps = self.bad_steps + 1 if overflows or result.record.get("skipped") == "non-finite" else 0
        if self.average:
            self.average.update(self.step)

        record = {
            "step": self.step,
            "loss": math.nan if overflows else loss / LOSS_UNIT,
            "batch_hash": f"{batch_hash % 2**HASH_BITS:012x}",
            **result.record,
            "tokens": self.tokens,
            "tokens_per_s": batch.num_targets / (done - began),
            "data_s": result.began - began,
            "compute_s": result.backward_done - result.began,
            "optimizer_s": done - result.backward_done,
        }
        if extra_loss:
            record["extra_loss"] = extra_loss / LOSS_UNIT
        return record, [vote > 0 for vote in votes]

    def _seed_dropout(self, step: int, place: int) -> None:
        """Random state is never saved. It follows from how many sequences of the run come before this micro-batch."""
        before = sum(len(range(one.steps.start, min(step, one.steps.stop))) * one.global_batch for one in self.stages)
        seed = (self.seed * 0x9E3779B97F4A7C15 + self.stages[0].global_batch + before + place) % 2**63
        torch.default_generator.manual_seed(seed)
        if (device := self.model.mode.device).type != "cpu":
            torch.get_device_module(device).manual_seed(seed)

    def state_dict(self) -> StateDict:
        return {"tokens": self.tokens, "bad_in_a_row": self.bad_steps, "spikes": asdict(self.spikes)}

    def load_state_dict(self, state: StateDict) -> None:
        self.tokens = state["tokens"]
        self.bad_steps = state["bad_in_a_row"]
        self.spikes = SpikeFilter(**state["spikes"])


@dataclass
class SpikeFilter:
    """For train.skip_spikes."""

    usual_norm: float = 0.0
    norms_seen: int = 0

    def is_spike(self, norm: float, factor: float | None) -> bool:
        """Whether this gradient norm is `factor` times the running mean, which it then joins."""
        spike = factor is not None and self.norms_seen >= 10 and norm > factor * self.usual_norm
        # A spike counts only up to the threshold, so a lasting rise is soon accepted and a single one is forgotten.
        counted = factor * self.usual_norm if spike and factor else norm
        self.norms_seen += 1
        self.usual_norm += (counted - self.usual_norm) * max(0.1, 1 / self.norms_seen)
        return spike
