"""Summing gradients over micro-batches and ranks: in floating point with DDP, or exactly in fixed point."""

from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from codsworth.cluster.world import World
from codsworth.model.loss import Objective


class FloatSum:
    """DDP: one reduction a step, overlapped with the last backward pass."""

    def __init__(self, objective: Objective, world: World, reduce_dtype: str) -> None:
        self.module: Any = objective
        # DDP averages over ranks, and the loss is already divided by the global count.
        self.scale = float(world.world_size)
        if world.world_size == 1:
            return
        world.note_collective()
        self.module = torch.nn.parallel.DistributedDataParallel(objective, gradient_as_bucket_view=True)
        if reduce_dtype == "bf16":
            self.module.register_comm_hook(None, _reduce_in_bf16)
        # DDP reorders its buckets after its first backward pass, and with them the order of summation. Spend that
        # pass here, or the first step after a resume would round differently from the same step in an unbroken run.
        ids = torch.zeros(1, 2, dtype=torch.long, device=world.device)
        self.module(ids, ids).backward()

    def micro_batch(self, last: bool) -> AbstractContextManager[Any]:
        return nullcontext() if last or self.scale == 1 else self.module.no_sync()

    def add(self) -> None:
        """Autograd has already added this micro-batch's gradients to the others'."""

    def finish(self) -> None:
        """DDP has already reduced them."""


def _reduce_in_bf16(_state: Any, bucket: dist.GradBucket) -> torch.futures.Future[Tensor]:
    """torch's own hook for this refuses to run without NCCL."""
    buffer = bucket.buffer()
    reducing = dist.all_reduce((buffer / dist.get_world_size()).bfloat16(), async_op=True).get_future()
    return reducing.then(lambda done: buffer.copy_(done.value()[0]))


class ExactSum:
    """Each micro-batch's gradient becomes 64-bit integers, whose sum is the same in any order and on any rank."""

    UNIT = 2.0**44  # resolves 6e-14, and leaves room for sums up to 5e5
    SLICE = 1 << 18  # Converted a slice at a time, the integers never leave the CPU's cache.
    scale = UNIT  # A power of two scales the whole backward pass exactly, and saves a pass over the gradients.

    def __init__(self, objective: Objective, world: World, micro_batches: int) -> None:
        self.module, self._world = objective, world
        self._parameters: list[Any] = [p for p in objective.parameters() if p.requires_grad]
        sizes = [parameter.numel() for parameter in self._parameters]
        self._total = torch.zeros(sum(sizes) + 1, dtype=torch.int64, device=world.device)
        *self._sums, self._overflows = self._total.split([*sizes, 1])
        self._largest = 2.0**62 / micro_batches
        self._slice = self.SLICE if world.device.type == "cpu" else 1 << 24

    def micro_batch(self, last: bool) -> AbstractContextManager[Any]:
        return nullcontext()

    def add(self) -> None:
        extremes: list[Tensor] = []
        for parameter, total in zip(self._parameters, self._sums):
            for grad, part in zip(parameter.grad.view(-1).split(self._slice), total.split(self._slice)):
                extremes += torch.aminmax(grad)
                part.add_(grad.to(torch.int64))
                grad.zero_()
        self._overflows += ~(torch.stack(extremes).abs().max() < self._largest)  # also true for NaN

    def finish(self) -> None:
        """After an overflow or a non-finite value on any rank, the gradient is NaN on all, and the step is skipped."""
        if self._world.world_size > 1:
            dist.all_reduce(self._total)
        factor = torch.where(self._overflows == 0, 1 / self.UNIT, torch.nan)
        for parameter, total in zip(self._parameters, self._sums):
            parameter.grad.view(-1).copy_(total).mul_(factor)
        self._total.zero_()
