"""What changes how a model runs and not what it computes: activation checkpointing, compilation and DDP.

Each is applied to whole modules, from the inside out. Parameters keep their names, and no `forward` is replaced.
"""

from collections.abc import Sequence
from contextlib import AbstractContextManager, nullcontext
from functools import cache
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributed.algorithms.ddp_comm_hooks.default_hooks import bf16_compress_hook
from torch.nn.parallel import DistributedDataParallel
from torch.nn.utils import get_total_norm
from torch.utils.checkpoint import checkpoint

from codsworth.config.schema import TrainConfig
from codsworth.distributed.world import World
from codsworth.model.checks import preserving_state
from codsworth.model.creation import LoadedModel, materialize
from codsworth.model.interface import probe_ids
from codsworth.model.loss import ModelWithLoss, Outputs, fusable_cross_entropy, fusable_cross_entropy_grad
from codsworth.tuning.hardware import ComputeMode
from codsworth.tuning.plan import Plan


class DataParallel:
    """The model as the trainer sees it, on one rank or under DDP. fsdp.py and bitwise.py have the other two kinds."""

    def __init__(self, loaded: LoadedModel, mode: ComputeMode, plan: Plan, train: TrainConfig, world: World) -> None:
        self.loaded = loaded
        self.mode = mode
        self.world = world
        self.module = ModelWithLoss(loaded.model, mode.dtype, config=loaded.config).train()
        self.loss_scale = 1.0  # fp16's
        self.sum_scale = float(world.world_size)  # DDP and FSDP take the mean over ranks, and we want the sum.
        self.apply_plan(plan)
        if mode.compiled:
            compile_blocks(self.module, mode)
        self.wrapped = self.wrap(train)
        self.parameters = [parameter for parameter in self.module.parameters() if parameter.requires_grad]

    def apply_plan(self, plan: Plan) -> None:
        """Those parts of it that may change from one stage to the next."""
        self.plan = plan
        self.module.chunk = plan.loss_chunk
        checkpoint_activations(self.loaded.model.get_blocks(), plan.activation_checkpointing)

    def wrap(self, train: TrainConfig) -> nn.Module:
        materialize(self.loaded)
        if self.world.world_size == 1 or train.bitwise:
            if not self.mode.gpu:
                use_sparse_embeddings(self.module)
            return self.module
        ddp = DistributedDataParallel(self.module, gradient_as_bucket_view=True)
        if train.reduce_dtype == "bf16":
            # Under its own name, DDP allows this hook only with NCCL.
            ddp.register_comm_hook(None, lambda state, bucket: bf16_compress_hook(state, bucket))
        # DDP reorders its buckets after its first backward pass, and with them the order of summation. Spend that
        # pass here, or the first step after a resume would round differently from the same step in an unbroken run.
        ids = probe_ids(self.module)
        with self.mode.force_eager(), preserving_state(self.module):
            with self.mode.autocast():
                outputs = ddp(ids, ids)
            self.module.backward(outputs, ids, 1.0)
        return ddp

    def zero_grad(self) -> None:
        """Zeroed and never freed, because under DDP they are views of its buckets."""
        for parameter in self.parameters:
            if parameter.grad is None:
                parameter.grad = torch.empty_like(parameter)
        torch._foreach_zero_(self.grads())

    def no_sync(self) -> AbstractContextManager[None]:
        return self.wrapped.no_sync() if isinstance(self.wrapped, DistributedDataParallel) else nullcontext()

    def __call__(self, inputs: Tensor, targets: Tensor, *masking: Tensor) -> Outputs:
        return self.wrapped(inputs, targets, *masking)

    def backward(self, outputs: Outputs, targets: Tensor, scale: float) -> Tensor:
        return self.module.backward(outputs, targets, scale * self.sum_scale * self.loss_scale)

    def finish_grad_sync(self) -> None:
        """Afterwards .grad is the global batch's. DDP has done its part already; subclasses do theirs here."""
        if self.loss_scale != 1:
            torch._foreach_div_(self.grads(), self.loss_scale)

    def grads(self) -> list[Any]:
        return [parameter.grad for parameter in self.parameters]

    def grad_norm(self) -> Tensor:
        return get_total_norm(self.grads())


def checkpoint_activations(blocks: Sequence[nn.Module], count: int) -> None:
    """The first `count` blocks keep only their input, and run again in the backward pass.

    The first ones, because the backward pass comes to them last, when the others' activations have been freed.
    """
    for index, block in enumerate(blocks):
        if count and not hasattr(block, "is_checkpointed"):
            # Every block gets the subclass, since the compiler makes one graph for each class.
            block.__class__ = _checkpointable(type(block))  # type: ignore[arg-type]
        if count or hasattr(block, "is_checkpointed"):
            block.is_checkpointed = index < count  # type: ignore[assignment]


@cache
def _checkpointable(kind: type[nn.Module]) -> type[nn.Module]:
    """A subclass, as FSDP2 makes them. torch's checkpoint_wrapper would rename the parameters."""

    def call(block: nn.Module, *args: Any, **kwargs: Any) -> Any:
        if block.is_checkpointed and torch.is_grad_enabled():
            return checkpoint(kind.__call__, block, *args, use_reentrant=False, **kwargs)
        return kind.__call__(block, *args, **kwargs)

    return type(kind.__name__, (kind,), {"__call__": call})


def compile_blocks(module: ModelWithLoss, mode: ComputeMode) -> None:
    """All blocks share one graph, so compiling takes as long at any depth.

    DDP still gets each block's gradients as soon as they exist, and reduces them during the next block's.
    """
    torch.compiler.reset()  # A sweep's earlier runs would use up the few graphs that a function may have.
    torch._dynamo.config.optimize_ddp = False  # It would cut each block at DDP's buckets, and bypass the cache.
    for block in module.model.get_blocks():
        block.compile(dynamic=False)
    if mode.gpu:
        module.cross_entropy_grad = torch.compile(fusable_cross_entropy_grad, dynamic=False)
        module.cross_entropy = torch.compile(fusable_cross_entropy, dynamic=False)


def use_sparse_embeddings(module: ModelWithLoss) -> None:
    """A CPU then zeroes no table for each micro-batch. The .grad stays dense, which DDP would not believe."""
    in_blocks = {layer for block in module.model.get_blocks() for layer in block.modules()}
    for layer in module.modules():
        if isinstance(layer, nn.Embedding) and layer not in in_blocks and not layer.scale_grad_by_freq:
            layer.sparse = True
