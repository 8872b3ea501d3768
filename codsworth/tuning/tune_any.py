"""The batch-size tuner, for a user's own model and step function."""

import math
import random
import weakref
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

import numpy as np
import torch
import torch.distributed as dist
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from codsworth.cluster import memory, session
from codsworth.cluster.launch import detect
from codsworth.config.validation import format_size, parse_size
from codsworth.errors import UserError
from codsworth.tuning.plan import even_sizes

MARGIN = 1.1  # for what kernels allocate out of autograd's sight


class BatchSize(NamedTuple):
    micro_batch: int
    accumulation: int


def tune_batch_size(
    model: torch.nn.Module,
    step: Callable[[int], Any],
    global_batch: int,
    *,
    optimizer: torch.optim.Optimizer | None = None,
    memory_limit: str | int | None = None,
) -> BatchSize:
    """The largest micro-batch that fits on every rank and divides the busiest rank's share exactly.

    Only small probes are run, so the limit is not crossed. Weights, buffers, gradients and random state are left as
    they were. Call it on every rank, before wrapping the model in DDP.

    Args:
        step: Given a batch size, runs the model on that many of the longest rows. It returns the loss, or calls
            backward() itself. It must not step the optimizer.
        optimizer: Its state counts as it is, or as Adam's if there is none yet or no optimizer is given.
        memory_limit: A cap for each rank, in bytes or as in "3GiB".
    """
    world_size = dist.get_world_size() if dist.is_initialized() else detect().world_size
    if global_batch < world_size:
        raise UserError(f"global_batch={global_batch} cannot be shared among {world_size} ranks. Raise it.")
    rows, parameters = math.ceil(global_batch / world_size), list(model.parameters())
    device, trained = parameters[0].device, sum(p.nbytes for p in parameters if p.requires_grad)
    cap = parse_size(memory_limit, "memory_limit") if isinstance(memory_limit, str) else memory_limit
    sharers = session.current.ranks_on_host if session.current else detect().cpu_sharers
    memory.steady_allocator()
    # Gradients and DDP's copy of them, then optimizer state and a step's scratch.
    fixed = trained * (1 + (world_size > 1)) + trained * (1 if optimizer and optimizer.state else 3)
    budget = memory.device_budget(device, sharers, cap)
    room, needed, largest = memory.rounded(budget.room) - fixed, 0, 0
    if room > 0:
        with _leaving_no_trace(model, device):
            needed, largest = _extrapolate(step, rows, room, parameters)
    if dist.is_initialized():
        agreed = torch.tensor(largest, device=device)
        dist.all_reduce(agreed, dist.ReduceOp.MIN)
        largest = int(agreed)
    if not largest:
        raise UserError(
            f"Not even one row fits on every rank. Here a step needs at least {format_size(fixed + needed)}, and "
            f"{budget.limit} leaves {format_size(max(budget.room, 0))}. Use shorter rows, a smaller model "
            "or more memory."
        )
    micro_batch = next(size for size in even_sizes(rows, largest) if rows % size == 0)
    return BatchSize(micro_batch, rows // micro_batch)


def _extrapolate(step: Callable[[int], Any], rows: int, room: int, parameters: list[Any]) -> tuple[int, int]:
    """The last probe's bytes, and the most rows that fit. Doubles until memory grows in line with the rows."""
    for parameter in parameters:
        parameter.grad = torch.zeros_like(parameter) if parameter.requires_grad else None
    size, before, slope = 1, 0, 0.0
    while True:
        try:
            used = int(_peak_bytes(step, size) * MARGIN)
        except Exception as error:
            if isinstance(error, ValueError) and size == 1 and rows > 1:  # as from batch norm, which needs two rows
                size = 2
                continue
            if not memory.is_out_of_memory(error):
                raise
            used = room + 1
        if used > room:
            return used, size // 2
        if size >= rows:
            return used, rows
        if 2 * used > room:  # The next probe might cross the limit.
            return used, size * room // used
        # At small sizes the peak may be a weight's gradient, which hides what a row costs.
        earlier, slope = slope, (used - before) / (size / 2) if before else 0.0
        if slope * size > used / 2 and slope <= 1.02 * earlier:
            return used, size + int((room - used) / slope)
        size, before = size * 2, used


def _peak_bytes(step: Callable[[int], Any], size: int) -> int:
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
        def storages(tree: Any) -> dict[int, Any]:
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


@contextmanager
def _leaving_no_trace(model: torch.nn.Module, device: torch.device) -> Iterator[None]:
    grads = {parameter: parameter.grad for parameter in model.parameters()}
    buffers = {buffer: buffer.clone() for buffer in model.buffers()}
    python_state, numpy_state = random.getstate(), np.random.get_state()
    try:
        with torch.random.fork_rng(devices=[device] if device.type == "cuda" else []):
            yield
    finally:
        random.setstate(python_state)
        np.random.set_state(numpy_state)
        for parameter, grad in grads.items():
            parameter.grad = grad
        for buffer, value in buffers.items():
            buffer.data.copy_(value)
