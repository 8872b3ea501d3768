"""Probing a step that is only a function of the batch size, by following every tensor that it makes."""

import math
import weakref
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from codsworth.errors import UserError
from codsworth.tuning import memory
from codsworth.tuning.estimate import Estimate
from codsworth.tuning.plan import Plan
from codsworth.tuning.probe import leaving_no_trace

MARGIN = 1.1  # for what kernels allocate out of autograd's sight


@dataclass(frozen=True)
class _Line:
    """A step on `size` rows took `used` bytes, and each further row takes `slope` more."""

    size: int
    used: int
    slope: float

    def at(self, rows: int) -> int:
        return self.used + math.ceil(max(rows - self.size, 0) * self.slope)


@dataclass(frozen=True)
class AnyStep:
    model: torch.nn.Module
    step: Callable[[int], object]
    global_batch: int
    optimizer: torch.optim.Optimizer | None

    def estimates(self, world_size: int, read_budget: Callable[[], memory.Budget]) -> Iterator[Estimate]:
        if self.global_batch < world_size:
            raise UserError(f"global_batch={self.global_batch} cannot be shared among {world_size} ranks. Raise it.")
        rows = math.ceil(self.global_batch / world_size)
        trained = sum(parameter.nbytes for parameter in self.model.parameters() if parameter.requires_grad)
        has_state = bool(self.optimizer and self.optimizer.state)
        fixed = {
            "gradients": trained * (2 if world_size > 1 else 1),  # with DDP's copy of them
            "optimizer": trained * (1 if has_state else 3),  # a step's scratch, and the state that is yet to be made
        }
        found = read_budget()
        budget = memory.Budget(memory.rounded(found.room), found.limit)
        line = _Line(1, 0, 0)
        if (room := budget.room - sum(fixed.values())) > 0:
            with leaving_no_trace(self.model):
                line = self._extrapolate(rows, room)
        sizes = [size for size in range(rows, 0, -1) if rows % size == 0]
        needs = {Plan(size, rows // size): fixed | {"activations": line.at(size)} for size in sizes}
        yield Estimate(needs, budget, "shorter rows")

    def _extrapolate(self, rows: int, room: int) -> _Line:
        """Doubles the batch until memory grows in line with the rows, or until the next probe might not fit."""
        for parameter in self.model.parameters():
            parameter.grad = torch.zeros_like(parameter) if parameter.requires_grad else None
        size, before, slope = 1, 0, 0.0
        while True:
            try:
                used = int(_peak_bytes(self.step, size) * MARGIN)
            except Exception as error:
                if isinstance(error, ValueError) and size == 1 and rows > 1:  # as from batch norm, which needs two rows
                    size = 2
                    continue
                if not memory.is_out_of_memory(error):
                    raise
                used = room + 1
            if used > room:
                return _Line(size // 2, before, used)  # Nothing beyond the last probe is known to fit.
            if size >= rows or 2 * used > room:
                return _Line(size, used, used / size)
            # At small sizes the peak may be a weight's gradient, which hides what a row costs.
            earlier, slope = slope, (used - before) / (size / 2) if before else 0.0
            if slope * size > used / 2 and slope <= 1.02 * earlier:
                return _Line(size, used, slope)
            size, before = size * 2, used


def _peak_bytes(step: Callable[[int], object], size: int) -> int:
    with _Allocations() as allocations, torch.enable_grad():
        loss = step(size)
        if isinstance(loss, torch.Tensor) and loss.requires_grad and not allocations.saw_backward:
            loss.backward()
    return allocations.peak


class _Allocations(TorchDispatchMode):
    """Follows the bytes of every tensor that an operation creates, on any device."""

    def __init__(self) -> None:
        super().__init__()
        self.live, self.peak, self.saw_backward = 0, 0, False

    def __torch_dispatch__(self, operation: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        def storages(tree: object) -> dict[int, torch.UntypedStorage]:
            tensors = (
                leaf for leaf in tree_leaves(tree) if isinstance(leaf, torch.Tensor) and leaf.layout == torch.strided
            )
            return {tensor.untyped_storage()._cdata: tensor.untyped_storage() for tensor in tensors}

        self.saw_backward |= torch._C._current_graph_task_id() != -1
        result = operation(*args, **(kwargs or {}))
        given = storages((args, kwargs))
        for key, storage in storages(result).items():
            if key not in given:
                self._add(storage.nbytes())
                weakref.finalize(storage, self._add, -storage.nbytes())
        return result

    def _add(self, size: int) -> None:
        self.live += size
        self.peak = max(self.peak, self.live)
