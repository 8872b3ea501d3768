"""Bitwise mode: each micro-batch's gradient becomes 64-bit integers, whose sum is the same in any order."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.nn.utils import get_total_norm

from codsworth.data.batches import MicroBatch
from codsworth.distributed.world import World
from codsworth.tuning.plan import BITWISE_SLICE

UNIT = 2.0**44  # resolves 6e-14, and leaves room for sums up to 5e5
ALIGNMENT = 128  # elements. Kernels may round differently on a tensor that is not aligned as torch's own are.


class ExactSum:
    """All gradients are views of one flat tensor, so converting them takes a few calls however many there are."""

    divisor = UNIT  # A power of two scales the whole backward pass exactly, and saves a pass over the gradients.

    def __init__(self, module: nn.Module, micro_batches: int, gpu: bool, world: World) -> None:
        """`micro_batches` is their number in a step, over all ranks."""
        self.forward, self._world = module, world
        self._parameters = [parameter for parameter in module.parameters() if parameter.requires_grad]
        sizes = [-(-parameter.numel() // ALIGNMENT) * ALIGNMENT for parameter in self._parameters]
        self._floats = self._parameters[0].new_zeros(sum(sizes))
        self._grads = [part[: p.numel()].view_as(p) for part, p in zip(self._floats.split(sizes), self._parameters)]
        self._total = self._floats.new_zeros(sum(sizes) + 1, dtype=torch.int64)  # with a count of overflows at its end
        self._integers, self._overflows = self._total.split([sum(sizes), 1])
        self._largest = 2.0**62 / micro_batches
        size = BITWISE_SLICE["cuda" if gpu else "cpu"]
        self._slices = list(zip(self._floats.split(size), self._integers.split(size)))

    def begin(self, micro_batches: list[MicroBatch]) -> list[MicroBatch]:
        self._floats.zero_()
        for parameter, grad in zip(self._parameters, self._grads):
            parameter.grad = grad
        return micro_batches

    @contextmanager
    def micro_batch(self, last: bool) -> Iterator[None]:
        yield
        extremes: list[Tensor] = []
        for floats, integers in self._slices:
            extremes += torch.aminmax(floats)
            integers.add_(floats.to(torch.int64))
            floats.zero_()
        self._overflows += ~(torch.stack(extremes).abs().max() < self._largest)  # also true for NaN

    def finish(self) -> None:
        """After an overflow or a non-finite value on any rank, the gradient is NaN on all, and the step is skipped."""
        if self._world.world_size > 1:
            self._world.note_collective()
            dist.all_reduce(self._total)
        self._floats.copy_(self._integers).mul_(torch.where(self._overflows == 0, 1 / UNIT, torch.nan))
        self._total.zero_()

    def norm(self, grads: list[Tensor]) -> Tensor:
        return get_total_norm(grads)
