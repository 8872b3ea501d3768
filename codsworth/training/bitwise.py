"""Bitwise mode: each micro-batch's gradient becomes 64-bit integers, whose sum is the same in any order."""

import torch
import torch.distributed as dist
from torch import Tensor, nn

from codsworth.config.schema import TrainConfig
from codsworth.model.loss import Outputs
from codsworth.training.parallel import DataParallel
from codsworth.tuning.footprint import BITWISE_SLICE

UNIT = 2.0**44  # resolves 6e-14, and leaves room for sums up to 5e5
ALIGNMENT = 128  # elements. Kernels may round differently on a tensor that is not aligned as torch's own are.


class BitwiseParallel(DataParallel):
    """All gradients are views of one flat tensor, so converting them takes a few calls however many there are."""

    def wrap(self, train: TrainConfig) -> nn.Module:
        module = super().wrap(train)
        self.sum_scale = UNIT  # A power of two scales the backward pass exactly, and saves a pass over the gradients.
        parameters = [parameter for parameter in module.parameters() if parameter.requires_grad]
        sizes = [-(-parameter.numel() // ALIGNMENT) * ALIGNMENT for parameter in parameters]
        self._floats = parameters[0].new_zeros(sum(sizes))
        self._grads = [part[: p.numel()].view_as(p) for part, p in zip(self._floats.split(sizes), parameters)]
        self._total = self._floats.new_zeros(sum(sizes) + 1, dtype=torch.int64)  # with a count of overflows at its end
        self._integers, self._overflows = self._total.split([sum(sizes), 1])
        size = BITWISE_SLICE["cuda" if self.mode.gpu else "cpu"]
        self._slices = list(zip(self._floats.split(size), self._integers.split(size)))
        # A sum has at most a term for each sequence, whichever stage it is in.
        self._largest = 2.0**62 / max([train.global_batch, *(entry.get("global_batch", 0) for entry in train.stages)])
        return module

    def zero_grad(self) -> None:
        self._floats.zero_()
        for parameter, grad in zip(self.parameters, self._grads):
            parameter.grad = grad

    def backward(self, outputs: Outputs, targets: Tensor, scale: float) -> Tensor:
        losses = super().backward(outputs, targets, scale)
        extremes: list[Tensor] = []
        for floats, integers in self._slices:
            extremes += torch.aminmax(floats)
            integers.add_(floats.to(torch.int64))
            floats.zero_()
        self._overflows += ~(torch.stack(extremes).abs().max() < self._largest)  # also true for NaN
        return losses

    def finish_grad_sync(self) -> None:
        """After an overflow or a non-finite value on any rank, the gradient is NaN on all, and the step is skipped."""
        if self.world.world_size > 1:
            dist.all_reduce(self._total)
        self._floats.copy_(self._integers).mul_(torch.where(self._overflows == 0, 1 / UNIT, torch.nan))
        self._total.zero_()
