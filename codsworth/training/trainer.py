"""One optimizer step: gradients over the micro-batches, their norm, the update, and what the ranks tell each other.

On a GPU the host only queues work. It waits for the device once in a step, for the gradient's norm, and talks to the
other hosts once, while the device is busy with the update.
"""

import math
import time
from collections.abc import Callable, Iterator, Mapping
from dataclasses import asdict
from typing import Any, NamedTuple

import torch
from torch import Tensor

from codsworth.checkpoint.metrics import LARGEST_LOSS, Record
from codsworth.config.schema import Config
from codsworth.config.stages import stages
from codsworth.data.batches import Batch
from codsworth.data.samples import HASH_BITS
from codsworth.distributed.world import World
from codsworth.model.loss import ModelWithLoss
from codsworth.model.mode import ComputeMode
from codsworth.model.shards import local
from codsworth.training.optim import Optimizers
from codsworth.training.parallel import GradientSum
from codsworth.training.stability import LossScale, SpikeFilter

LOSS_UNIT = 2**40  # Losses are summed as integers, so that the logged value doesn't depend on the ranks either.


class Gradient(NamedTuple):
    """What the host learns of a step's backward passes."""

    norm: float  # the same on every rank, and so is every decision that follows from it
    loss_scale: float  # .grad is this many times too large
    losses: list[float]  # summed, for each of this rank's micro-batches
    extra_losses: list[float]


class Trainer:
    def __init__(
        self,
        objective: ModelWithLoss,
        gradient_sum: GradientSum,
        optimizers: Optimizers,
        mode: ComputeMode,
        config: Config,
        world: World,
    ) -> None:
        self.objective, self.gradient_sum, self.optimizers = objective, gradient_sum, optimizers
        self.mode, self.world = mode, world
        self.seed, self.stages = config.seed, stages(config)
        self.clip, self.spike_factor = config.optim.clip, config.train.skip_spikes
        self.tokens, self.bad_in_a_row, self.spikes = 0, 0, SpikeFilter()
        self.loss_scale = LossScale() if mode.precision == "fp16" else None
        self._parameters = [parameter for parameter in objective.parameters() if parameter.requires_grad]

    def step(
        self, step: int, batches: Iterator[Batch], rate_share: float, poll: Callable[[], Mapping[str, bool]] = dict
    ) -> tuple[Record, set[str]]:
        """Returns the step's metrics, and the flags that `poll` raised on any rank, which travel with the loss."""
        began = time.perf_counter()
        batch = next(batches)
        loaded = time.perf_counter()
        gradient = self._gradient(step, batch)
        computed = time.perf_counter()

        finite = math.isfinite(gradient.norm)
        spike = finite and self.spikes.is_spike(gradient.norm, self.spike_factor)
        if finite and not spike:
            self._update(gradient, rate_share)
        totals, raised = self._sum_over_ranks(gradient, batch, poll())
        done = time.perf_counter()

        self.tokens += batch.targets
        self.bad_in_a_row = 0 if finite and math.isfinite(totals["loss"]) else self.bad_in_a_row + 1
        record = {"step": step, **totals, "lr": self.optimizers.peak_rates[0] * rate_share, "grad_norm": gradient.norm}
        if spike or not finite:
            record["skipped"] = "spike" if spike else "non-finite"
        if self.loss_scale:
            record["loss_scale"] = gradient.loss_scale
        record |= {"tokens": self.tokens, "tokens_per_s": batch.targets / (done - began)}
        record |= {"data_s": loaded - began, "compute_s": computed - loaded, "optimizer_s": done - computed}
        return record, raised

    def backward(self, step: int, batch: Batch, loss_scale: float) -> tuple[list[Tensor], list[Tensor]]:
        """Leave the global batch's mean gradient, times `loss_scale`, in every .grad. Nothing here waits for a GPU."""
        # Every loss is a sum, so dividing each by the same count gives the mean, however the batch was split.
        # The other two factors are taken out again before the update.
        weight = self.gradient_sum.divisor * loss_scale / max(batch.targets, 1)
        losses, extra_losses = [], []
        micro_batches = self.gradient_sum.begin(batch.micro_batches)
        for micro_batch in micro_batches:
            last = micro_batch is micro_batches[-1]
            inputs, targets = self.mode.on_device(micro_batch.inputs), self.mode.on_device(micro_batch.targets)
            layout = self.mode.layout(micro_batch.positions, micro_batch.starts)
            self._seed(step, micro_batch.place)
            with self.gradient_sum.micro_batch(last):
                with self.mode.autocast():
                    outputs = self.gradient_sum.forward(inputs, targets, *layout)
                if last:
                    self.world.note_collective()
                losses.append(self.objective.backward(outputs, targets, weight))
            if outputs.extra_loss is not None:
                extra_losses.append(outputs.extra_loss.detach().float())
            del outputs  # For some models these are all the logits.
            self.world.progress()
        self.gradient_sum.finish()
        return losses, extra_losses

    def _gradient(self, step: int, batch: Batch) -> Gradient:
        for loss_scale in self.loss_scale.attempts() if self.loss_scale else [1.0]:
            losses, extra_losses = self.backward(step, batch, loss_scale)
            on_device = torch.stack([self.gradient_sum.norm(self._grads()), *losses, *extra_losses])
            norm, *values = on_device.tolist()  # the one wait for the device
            if math.isfinite(norm):
                if self.loss_scale:
                    self.loss_scale.worked(loss_scale)
                break
        return Gradient(norm / loss_scale, loss_scale, values[: len(losses)], values[len(losses) :])

    def _update(self, gradient: Gradient, rate_share: float) -> None:
        """Shorten a gradient that is longer than optim.clip, and move the weights."""
        shortening = self.clip / gradient.norm if 0 < self.clip < gradient.norm else 1.0
        if (factor := shortening / gradient.loss_scale) != 1:
            torch._foreach_mul_(self._grads(), factor)
        self.optimizers.step(rate_share)

    def _sum_over_ranks(self, gradient: Gradient, batch: Batch, flags: Mapping[str, bool]) -> tuple[Record, set[str]]:
        count = max(batch.targets, 1)
        overflowed = not all(abs(loss) / count < LARGEST_LOSS for loss in gradient.losses + gradient.extra_losses)

        def in_units(losses: list[float]) -> int:
            return 0 if overflowed else sum(round(loss / count * LOSS_UNIT) for loss in losses)

        own_hash = sum(micro_batch.hash for micro_batch in batch.micro_batches) % 2**HASH_BITS
        own = [in_units(gradient.losses), in_units(gradient.extra_losses), overflowed, own_hash, *flags.values()]
        loss, extra_loss, overflows, batch_hash, *votes = self.world.sum(own)

        totals: Record = {"loss": math.nan if overflows else loss / LOSS_UNIT}
        if extra_loss:
            totals["extra_loss"] = extra_loss / LOSS_UNIT
        totals["batch_hash"] = f"{batch_hash % 2**HASH_BITS:012x}"
        return totals, {name for name, vote in zip(flags, votes) if vote}

    def _seed(self, step: int, place: int) -> None:
        """Random state is never saved. It follows from where in the run, and where in the batch, this rank stands."""
        rows_before = sum(len(stage.among(range(step))) * stage.global_batch for stage in self.stages)
        seed = (self.seed * 0x9E3779B97F4A7C15 + self.stages[0].global_batch + rows_before + place) % 2**63
        torch.default_generator.manual_seed(seed)
        if self.mode.device.type != "cpu":
            torch.get_device_module(self.mode.device).manual_seed(seed)

    def _grads(self) -> list[Tensor]:
        return [local(parameter.grad) for parameter in self._parameters if parameter.grad is not None]

    def state_dict(self) -> dict[str, Any]:
        state: dict[str, Any] = {
            "tokens": self.tokens,
            "bad_in_a_row": self.bad_in_a_row,
            "spikes": asdict(self.spikes),
        }
        return state | {"loss_scale": self.loss_scale and asdict(self.loss_scale)}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self.tokens, self.bad_in_a_row = state["tokens"], state["bad_in_a_row"]
        self.spikes = SpikeFilter(**state["spikes"])
        if self.loss_scale and state["loss_scale"]:  # A branch may change the precision.
            self.loss_scale = LossScale(**state["loss_scale"])
