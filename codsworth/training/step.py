"""One optimizer step."""

import math
import time
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.nn.utils import get_total_norm

from codsworth.cluster.world import World
from codsworth.config.schema import Config
from codsworth.data.batches import HASH_BITS, Batch, share
from codsworth.model.loss import Objective
from codsworth.training.execution import Execution, accelerate
from codsworth.training.gradients import ExactSum, FloatSum
from codsworth.tuning.plan import Plan

LOSS_UNIT = 2**40  # Losses are summed as integers, so that the logged value doesn't depend on the ranks either.


@dataclass
class History:
    """All that a step needs to know about earlier ones, apart from the weights and the optimizer."""

    tokens: int = 0
    bad_in_a_row: int = 0
    usual_norm: float = 0.0
    norms_seen: int = 0

    def is_spike(self, norm: float, factor: float | None) -> bool:
        spike = factor is not None and self.norms_seen >= 10 and norm > factor * self.usual_norm
        # A spike counts only up to the threshold, so a lasting rise is soon accepted and a single one is forgotten.
        counted = factor * self.usual_norm if spike and factor else norm
        self.norms_seen += 1
        self.usual_norm += (counted - self.usual_norm) * max(0.1, 1 / self.norms_seen)
        return spike


class Trainer:
    def __init__(
        self,
        objective: Objective,
        optimizers: list[Any],
        execution: Execution,
        plan: Plan,
        config: Config,
        world: World,
    ) -> None:
        self.objective, self.optimizers, self.execution = objective, optimizers, execution
        self.config, self.world, self.history = config, world, History()
        train = config.train
        self.places = share(train.global_batch, plan.micro_batch, world.rank, world.world_size, train.bitwise)
        self.parameters = [parameter for parameter in objective.parameters() if parameter.requires_grad]
        self.peaks = [(group, group["lr"]) for optimizer in optimizers for group in optimizer.param_groups]
        objective.train().chunk = plan.loss_chunk
        self.gradients: FloatSum | ExactSum
        if train.bitwise:
            self.gradients = ExactSum(objective, world, math.ceil(train.global_batch / plan.micro_batch))
        else:
            self.gradients = FloatSum(objective, world, train.reduce_dtype)
        for parameter in self.parameters:
            if parameter.grad is None:
                parameter.grad = torch.zeros_like(parameter)
        if world.device.type == "cpu":
            # An embedding then adds only the rows that it used to its dense .grad. DDP must not see this switch.
            for module in objective.modules():
                if isinstance(module, torch.nn.Embedding):
                    module.sparse = True
        accelerate(objective, execution, plan.activation_checkpointing)

    def step(self, step: int, batches: Iterator[Batch], rate_share: float) -> dict[str, Any]:
        began = time.perf_counter()
        batch = next(batches)
        loaded = time.perf_counter()
        losses = self.backward(step, batch)
        # With our own model, the one point at which the host waits for the device.
        norm, *own_losses = torch.stack([get_total_norm(self._grads()), *losses]).tolist()
        loss, batch_hash = self._agree(own_losses, batch)
        computed = time.perf_counter()

        record = {"step": step, "loss": loss, "lr": self.peaks[0][1] * rate_share, "grad_norm": norm}
        finite = math.isfinite(loss) and math.isfinite(norm)
        self.history.bad_in_a_row = 0 if finite else self.history.bad_in_a_row + 1
        if not finite or self.history.is_spike(norm, self.config.train.skip_spikes):
            record["skipped"] = "spike" if finite else "non-finite"
        else:
            record |= self._update(norm, rate_share)
        if self.world.device.type == "cuda":
            torch.cuda.synchronize()  # for the logged times; the next step could not start before this anyway
        done = time.perf_counter()

        self.history.tokens += batch.targets
        record |= {
            "tokens": self.history.tokens,
            "tokens_per_s": batch.targets / (done - began),
            "batch_hash": batch_hash,
        }
        return record | {"data_s": loaded - began, "compute_s": computed - loaded, "optimizer_s": done - computed}

    def backward(self, step: int, batch: Batch) -> list[Tensor]:
        """Leave the global batch's mean gradient in every parameter. Returns each own micro-batch's summed loss."""
        torch._foreach_zero_(self._grads())
        losses, scale = [], self.gradients.scale / max(batch.targets, 1)
        for places, tensors in zip(self.places, batch.micro_batches(self.world.device)):
            self._seed(step, places.start)
            last = places is self.places[-1]
            with self.gradients.micro_batch(last):
                with self.execution.autocast():
                    loss = self.gradients.module(*self.execution.arguments(tensors), scale=scale)
                if last:
                    self.world.note_collective()
                (loss * scale).backward()
            self.gradients.add()
            losses.append(loss.detach())
            self.world.progress()
        if not self.places:
            self.world.note_collective()
        self.gradients.finish()
        return losses

    def _seed(self, step: int, place: int) -> None:
        """Random state is never saved. It follows from where in the run, and where in the batch, this rank stands."""
        seed = (self.config.seed * 0x9E3779B97F4A7C15 + step * self.config.train.global_batch + place) % 2**63
        torch.default_generator.manual_seed(seed)
        if self.world.device.type == "cuda":
            torch.cuda.manual_seed(seed)

    def _agree(self, own_losses: list[float], batch: Batch) -> tuple[float, str]:
        finite = all(abs(loss) < 1e4 * batch.targets + 1 for loss in own_losses)
        own = sum(round(loss / max(batch.targets, 1) * LOSS_UNIT) for loss in own_losses) if finite else 0
        total, bad, batch_hash = self.world.sum([own, not finite, batch.hash])
        return math.nan if bad else total / LOSS_UNIT, f"{batch_hash % 2**HASH_BITS:012x}"

    def _update(self, norm: float, rate_share: float) -> dict[str, float]:
        layers = (
            [list(block.parameters()) for block in self.objective.model.blocks] if self.config.log.layer_norms else []
        )
        norms = {
            f"grad_norm/layer_{i}": get_total_norm([p.grad for p in layer if p.requires_grad])
            for i, layer in enumerate(layers)
        }
        before = [[p.detach().clone() for p in layer] for layer in layers]
        if 0 < self.config.optim.clip < norm:
            torch._foreach_mul_(self._grads(), self.config.optim.clip / norm)
        for group, peak in self.peaks:
            group["lr"] = peak * rate_share
        for optimizer in self.optimizers:
            optimizer.step()
        for index, (layer, old) in enumerate(zip(layers, before)):
            norms[f"update_norm/layer_{index}"] = get_total_norm([was.sub_(p.detach()) for was, p in zip(old, layer)])
        return {name: value.item() for name, value in norms.items()}

    def _grads(self) -> list[Any]:
        return [parameter.grad for parameter in self.parameters]
