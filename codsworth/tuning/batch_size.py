"""`codsworth.tune_batch_size`: the tuner's rule for any model and step, whose memory it learns by running them."""

import math
import weakref
from collections.abc import Callable
from contextlib import ExitStack, nullcontext
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from codsworth.config.checks import parse_size
from codsworth.distributed.launch import detect
from codsworth.distributed.world import World
from codsworth.errors import UserError
from codsworth.model.checks import preserving_state
from codsworth.model.interface import device_of
from codsworth.tuning import memory
from codsworth.tuning.plan import Estimate, Plan, choose

MARGIN = 1.1  # for what kernels allocate out of autograd's sight


class BatchSize(NamedTuple):
    micro_batch: int
    accumulation: int


def tune_batch_size(
    model: torch.nn.Module,
    step: Callable[[int], object],
    global_batch: int,
    *,
    optimizer: torch.optim.Optimizer | None = None,
    memory_limit: str | int | None = None,
) -> BatchSize:
    """The largest micro-batch that fits on every rank and divides the busiest rank's sequences exactly.

    Only small probes are run, so the limit is not crossed. Weights, buffers, gradients and random state are left as
    they were. Call it on every rank, before wrapping the model in DDP.

    Args:
        step: Given a batch size, runs the model on that many of the longest sequences. It returns the loss, or calls
            backward() itself. It must not step the optimizer.
        optimizer: Its state counts as it is, or as Adam's if there is none yet or no optimizer is given.
        memory_limit: A cap for each rank, in bytes or as in "3GiB".
    """
    device = device_of(model)
    world = World.current
    world_size = dist.get_world_size() if dist.is_initialized() else detect().world_size
    if global_batch < world_size:
        raise UserError(f"global_batch={global_batch} cannot be shared among {world_size} ranks. Raise it.")
    per_rank = math.ceil(global_batch / world_size)
    trained = sum(parameter.nbytes for parameter in model.parameters() if parameter.requires_grad)
    state = {
        "gradients": trained * (2 if world_size > 1 else 1),  # with DDP's copy of them
        "optimizer": trained * (1 if optimizer and optimizer.state else 3),  # scratch, and state that is yet to be made
    }
    memory.steady_allocator()
    _gather(None, device)  # Every rank on this node has now allocated what it is going to.
    cap = parse_size(memory_limit, "memory_limit") if isinstance(memory_limit, str) else memory_limit
    free = memory.device_budget(device, world.ranks_on_host if world else detect().cpu_sharers, cap)
    budget = memory.Budget(memory.rounded(free.room), free.limit)

    probed = 1
    used = 0
    slope = 0.0
    if (room := budget.room - sum(state.values())) > 0:
        with preserving_state(model), ExitStack() as restore:
            for parameter in model.parameters():
                restore.callback(setattr, parameter, "grad", parameter.grad)
                parameter.grad = torch.zeros_like(parameter) if parameter.requires_grad else None
            probed, used, slope = _probe(step, per_rank, room)
    needs = {
        Plan(size, per_rank // size): state | {"activations": used + math.ceil(max(size - probed, 0) * slope)}
        for size in range(per_rank, 0, -1)
        if per_rank % size == 0
    }
    plan, _ = choose(_gather(Estimate(needs, budget, "shorter sequences"), device))
    return BatchSize(plan.micro_batch, plan.accumulation)


def _gather(value: Any, device: torch.device) -> list[Any]:
    """A user's program may have set up torch.distributed without connect()."""
    if not dist.is_initialized():
        return [value]
    values = [value] * dist.get_world_size()
    with torch.cuda.device(device) if device.type == "cuda" else nullcontext():  # NCCL sends from the current GPU.
        dist.all_gather_object(values, value)
    return values


def _probe(step: Callable[[int], object], largest: int, room: int) -> tuple[int, int, float]:
    """Doubles the batch until memory grows linearly with it, or until the next probe might not fit.

    Returns the last batch size that fitted, its bytes, and those of each further sequence.
    """
    size = 1
    before = 0
    slope = 0.0
    while True:
        try:
            with _Allocations() as allocations, torch.enable_grad():
                loss = step(size)
                if isinstance(loss, torch.Tensor) and loss.requires_grad and not allocations.saw_backward:
                    loss.backward()
            used = int(allocations.peak * MARGIN)
            loss = None
        except Exception as error:
            if isinstance(error, ValueError) and size == 1 < largest:  # as from batch norm, which needs two samples
                size = 2
                continue
            if not memory.is_out_of_memory(error):
                raise
            used = room + 1
        if used > room:
            return size // 2, before, used  # Nothing beyond the last probe is known to fit.
        if size >= largest or 2 * used > room:
            return size, used, used / size
        # At small sizes the peak may be a weight's gradient, which hides what a sequence costs.
        earlier = slope
        slope = (used - before) / (size / 2) if before else 0.0
        if slope * size > used / 2 and slope <= 1.02 * earlier:
            return size, used, slope
        size *= 2
        before = used


class _Allocations(TorchDispatchMode):
    """Follows the bytes of every tensor that an operation creates, on any device."""

    live = 0
    peak = 0
    saw_backward = False

    def __torch_dispatch__(self, operation: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        def storages(tree: object) -> set[torch.UntypedStorage]:
            return {
                leaf.untyped_storage() for leaf in tree_leaves(tree) if getattr(leaf, "layout", None) == torch.strided
            }

        self.saw_backward |= torch._C._current_graph_task_id() != -1
        result = operation(*args, **(kwargs or {}))
        for storage in storages(result) - storages((args, kwargs)):
            self._add(storage.nbytes())
            weakref.finalize(storage, self._add, -storage.nbytes())
        return result

    def _add(self, size: int) -> None:
        self.live += size
        self.peak = max(self.peak, self.live)
