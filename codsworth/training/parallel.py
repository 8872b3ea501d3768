"""Everything that changes how a model runs and not what it computes: recomputation, compilation, data parallelism.

Each is applied to whole modules, from the inside out. Parameters keep their names, and no `forward` is replaced.
"""

from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from functools import cache
from typing import Any, Protocol

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel
from torch.nn.utils import get_total_norm
from torch.utils.checkpoint import checkpoint

from codsworth.config.schema import TrainConfig
from codsworth.data.batches import MicroBatch
from codsworth.distributed.world import World
from codsworth.model.checks import rehearsing
from codsworth.model.logits import fusable_logit_gradient, fusable_target_losses
from codsworth.model.loss import ModelWithLoss
from codsworth.model.mode import ComputeMode
from codsworth.training.bitwise import ExactSum
from codsworth.tuning.plan import Plan


class GradientSum(Protocol):
    """Sums gradients over a step's micro-batches and ranks, into each parameter's .grad."""

    forward: nn.Module  # the objective, wrapped as this sum needs it
    divisor: float  # The sum comes out divided by this, so each loss is multiplied by it first.

    def begin(self, micro_batches: list[MicroBatch]) -> list[MicroBatch]:
        """Clear the gradients. Returns the micro-batches to run."""

    def micro_batch(self, last: bool) -> AbstractContextManager[None]:
        """Around a forward and a backward pass."""

    def finish(self) -> None: ...

    def norm(self, grads: list[Tensor]) -> Tensor:
        """Of the whole gradient, given what this rank holds of it."""


def parallelize(
    objective: ModelWithLoss, mode: ComputeMode, plan: Plan, train: TrainConfig, world: World
) -> GradientSum:
    follow_plan(objective.train(), plan)
    if mode.compiled:
        compile_blocks(objective, mode)
    if plan.shard > 1:
        from codsworth.training.fsdp import ShardedSum  # FSDP takes a while to import.

        return ShardedSum(objective, mode, plan.shard, train.reduce_dtype, world)
    if not mode.gpu and (train.bitwise or world.world_size == 1):  # DDP would take such gradients to be sparse too.
        add_only_used_rows(objective, objective.model.get_blocks())
    if train.bitwise:
        return ExactSum(objective, _most_micro_batches(train, plan), mode.gpu, world)
    return FloatSum(objective, mode, train.reduce_dtype, world)


def follow_plan(objective: ModelWithLoss, plan: Plan) -> None:
    """Those parts of it that may change from one stage to the next."""
    objective.chunk = plan.loss_chunk
    recompute(objective.model.get_blocks(), plan.activation_checkpointing)


def _most_micro_batches(train: TrainConfig, plan: Plan) -> int:
    """In any step. For a run in stages it is a bound, which is the same whichever stage a launch begins in."""
    if not train.stages:
        return -(-train.global_batch // plan.micro_batch)
    return max(train.global_batch, *(entry.get("global_batch", 0) for entry in train.stages))


def recompute(blocks: Sequence[nn.Module], count: int) -> None:
    """The first `count` blocks keep only their input, and run again in the backward pass.

    The first ones, because the backward pass comes to them last, when the others' activations have been freed.
    """
    for index, block in enumerate(blocks):
        if count and not hasattr(block, "is_recomputed"):
            # Every block gets the subclass, since the compiler makes one graph for each class.
            block.__class__ = _recomputable(type(block))  # type: ignore[arg-type]
        if count or hasattr(block, "is_recomputed"):
            block.is_recomputed = index < count  # type: ignore[assignment]


@cache
def _recomputable(kind: type[nn.Module]) -> type[nn.Module]:
    """A subclass, as FSDP2 makes them. A wrapper would rename the parameters."""

    def call(block: nn.Module, *args: Any, **kwargs: Any) -> Any:
        if block.is_recomputed and torch.is_grad_enabled():
            return checkpoint(kind.__call__, block, *args, use_reentrant=False, **kwargs)
        return kind.__call__(block, *args, **kwargs)

    return type(kind.__name__, (kind,), {"__call__": call})


def compile_blocks(objective: ModelWithLoss, mode: ComputeMode) -> None:
    """All blocks share one graph, so compiling takes as long at any depth.

    DDP still gets each block's gradients as soon as they exist, and reduces them during the next block's.
    """
    torch.compiler.reset()  # A sweep's earlier runs would use up the few graphs that a function may have.
    torch._dynamo.config.optimize_ddp = False  # It would cut each block at DDP's buckets, and bypass the cache.
    for block in objective.model.get_blocks():
        block.compile(dynamic=False)
    if mode.gpu:
        objective.logit_gradient = torch.compile(fusable_logit_gradient, dynamic=False)
        objective.target_losses = torch.compile(fusable_target_losses, dynamic=False)


def add_only_used_rows(objective: ModelWithLoss, blocks: Sequence[nn.Module]) -> None:
    """An embedding's gradient then costs a CPU no zeroed table for each micro-batch. Its .grad stays dense."""
    in_blocks = {module for block in blocks for module in block.modules()}
    for module in objective.modules():
        if isinstance(module, nn.Embedding) and module not in in_blocks and not module.scale_grad_by_freq:
            module.sparse = True


class FloatSum:
    """Autograd sums over the micro-batches. DDP sums over the ranks, once a step, during the last backward pass."""

    def __init__(self, objective: ModelWithLoss, mode: ComputeMode, reduce_dtype: str, world: World) -> None:
        self.forward: nn.Module = objective
        self.divisor = float(world.world_size)  # DDP takes the mean over ranks, and we want the sum.
        self._parameters = [parameter for parameter in objective.parameters() if parameter.requires_grad]
        if world.world_size == 1:
            return
        world.note_collective()
        self.forward = DistributedDataParallel(objective, gradient_as_bucket_view=True)
        if reduce_dtype == "bf16":
            self.forward.register_comm_hook(None, _reduce_in_bf16)
        # DDP reorders its buckets after its first backward pass, and with them the order of summation. Spend that
        # pass here, or the first step after a resume would round differently from the same step in an unbroken run.
        ids = torch.zeros(1, 2, dtype=torch.long, device=mode.device)
        with mode.eagerly(), rehearsing(objective):
            with mode.autocast():
                outputs = self.forward(ids, ids)
            objective.backward(outputs, ids, 1.0)

    def begin(self, micro_batches: list[MicroBatch]) -> list[MicroBatch]:
        """Zeroed and never freed, because under DDP they are views of its buckets."""
        for parameter in self._parameters:
            if parameter.grad is None:
                parameter.grad = torch.empty_like(parameter)
        torch._foreach_zero_([parameter.grad for parameter in self._parameters])  # type: ignore[misc]
        return micro_batches

    @contextmanager
    def micro_batch(self, last: bool) -> Iterator[None]:
        holds_back = isinstance(self.forward, DistributedDataParallel) and not last
        with self.forward.no_sync() if holds_back else nullcontext():  # type: ignore[operator]
            yield

    def finish(self) -> None:
        """DDP has already reduced them."""

    def norm(self, grads: list[Tensor]) -> Tensor:
        return get_total_norm(grads)


def _reduce_in_bf16(_state: object, bucket: dist.GradBucket) -> torch.futures.Future[Tensor]:
    """torch's own hook for this refuses to run without NCCL."""
    buffer = bucket.buffer()
    reducing = dist.all_reduce((buffer / dist.get_world_size()).bfloat16(), async_op=True).get_future()
    return reducing.then(lambda done: buffer.copy_(done.value()[0]))
