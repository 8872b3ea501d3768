"""The one batch-size tuner, for the training loop and for any model and step of the user's."""

from collections.abc import Callable
from contextlib import nullcontext
from typing import NamedTuple, TypeVar

import torch
import torch.distributed as dist

from codsworth.config.validation import parse_size
from codsworth.distributed import session
from codsworth.distributed.launch import detect
from codsworth.model.interface import device_of
from codsworth.tuning import memory
from codsworth.tuning.any_step import AnyStep
from codsworth.tuning.estimate import Choice, Workload, choose

T = TypeVar("T")


class _Pair(NamedTuple):
    micro_batch: int
    accumulation: int


class BatchSize(_Pair):
    """Unpacks as (micro_batch, accumulation)."""

    choice: Choice  # the whole plan, and why it won


def tune_batch_size(
    model: torch.nn.Module,
    step: Callable[[int], object] | Workload,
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
            backward() itself. It must not step the optimizer. The training loop passes a Workload instead, which
            also offers plans that recompute blocks or split the share unevenly.
        optimizer: Its state counts as it is, or as Adam's if there is none yet or no optimizer is given.
        memory_limit: A cap for each rank, in bytes or as in "3GiB".
    """
    device = device_of(model)
    world_size = dist.get_world_size() if dist.is_initialized() else detect().world_size
    sharers = session.current.ranks_on_host if session.current else detect().cpu_sharers
    cap = parse_size(memory_limit, "memory_limit") if isinstance(memory_limit, str) else memory_limit
    memory.steady_allocator()

    def read_budget() -> memory.Budget:
        _gather(None, device)  # Every rank on this node has now allocated what it is going to.
        return memory.device_budget(device, sharers, cap)

    workload = step if isinstance(step, Workload) else AnyStep(model, step, global_batch, optimizer)
    for estimate in workload.estimates(world_size, read_budget):
        choice = choose(_gather(estimate, device))
    size = BatchSize(choice.plan.micro_batch, choice.plan.accumulation)
    size.choice = choice
    return size


def _gather(value: T, device: torch.device) -> list[T]:
    """A user's program may have set up torch.distributed without connect()."""
    if not dist.is_initialized():
        return [value]
    if session.current and session.current.world_size > 1:
        return session.current.gather(value)
    values = [value] * dist.get_world_size()
    with torch.cuda.device(device) if device.type == "cuda" else nullcontext():  # NCCL sends from the current card.
        dist.all_gather_object(values, value)
    return values
