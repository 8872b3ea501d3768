"""FSDP2: each rank of a shard group keeps some rows of every weight, and of its gradient and optimizer state.

A block's weights are all-gathered for its forward pass, dropped, and gathered again for its backward pass. Its gradient
is then reduce-scattered to the ranks. Several groups are replicas, which all-reduce their gradients once a step.
"""

import warnings
from collections.abc import Sequence
from contextlib import ExitStack
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard

from codsworth.config.schema import TrainConfig
from codsworth.distributed.world import World
from codsworth.errors import UserError
from codsworth.model.checks import preserving_state
from codsworth.model.interface import probe_ids
from codsworth.model.loss import IGNORE_INDEX, ModelWithLoss, Outputs
from codsworth.model.shards import full_norm, is_sharded, local
from codsworth.training.parallel import DataParallel
from codsworth.tuning.hardware import DTYPES, ComputeMode


class FullySharded(DataParallel):
    """It reduce-scatters after every micro-batch, even under no_sync, because no rank has room for a whole gradient."""

    def wrap(self, train: TrainConfig) -> nn.Module:
        _shard(self.module, _mesh(self.plan.shard, self.world), self.mode, DTYPES[train.reduce_dtype])
        _make_callable(self.loaded.callable, self.module, self.mode)
        # FSDP takes the first module that runs for the root of all, and an evaluation would start inside it.
        ids = probe_ids(self.module)
        with torch.no_grad(), self.mode.force_eager(), self.mode.autocast(), preserving_state(self.module):
            self.module(ids, ids)
        self.module.reshard()  # type: ignore[operator]
        return self.module

    def zero_grad(self) -> None:
        self.module.zero_grad()
        self._passes_left = self.plan.accumulation

    def __call__(self, inputs: Tensor, targets: Tensor, *masking: Tensor) -> Outputs:
        self._passes_left -= 1
        self._last_arguments = inputs, targets, *masking
        self.module.set_requires_all_reduce(not self._passes_left)  # type: ignore[operator]
        return self.module(*self._last_arguments)

    def finish_grad_sync(self) -> None:
        inputs, targets, *masking = self._last_arguments
        while self._passes_left:  # Every pass needs all ranks, so one with fewer micro-batches makes up for them.
            nothing = torch.full_like(targets, IGNORE_INDEX)
            with preserving_state(self.module):
                with self.mode.autocast():
                    outputs = self(inputs, nothing, *masking)
                self.backward(outputs, nothing, 1.0)
        _zero_missing_gradients(self.parameters)
        for buffer in self.module.buffers():  # As under DDP, one that changes in training follows rank 0's.
            dist.broadcast(buffer, 0)
        super().finish_grad_sync()

    def grads(self) -> list[Any]:
        return list(map(local, super().grads()))

    def grad_norm(self) -> Tensor:
        return full_norm(super().grad_norm(), like=self.parameters[0])


def _mesh(ranks: int, world: World) -> DeviceMesh:
    """Neighbours form a group, so that one no larger than a node stays inside it."""
    if ranks == world.world_size:
        return DeviceMesh.from_group(dist.group.WORLD, world.device.type)  # type: ignore[arg-type]
    grid = torch.arange(world.world_size).view(-1, ranks)
    # init_device_mesh would give its groups torch's default timeout.
    groups = [dist.new_subgroups_by_enumeration(lines.tolist(), timeout=world.timeout)[0] for lines in (grid.T, grid)]
    return DeviceMesh.from_group(groups, world.device.type, grid, mesh_dim_names=("replica", "shard"))


def _shard(root: ModelWithLoss, mesh: DeviceMesh, mode: ComputeMode, reduce_dtype: torch.dtype) -> None:
    # Blocks travel in the precision of the matmuls. In fp32, autocast would keep a copy of each for the backward pass.
    for_blocks = MixedPrecisionPolicy(mode.dtype, reduce_dtype, cast_forward_inputs=False)
    blocks = root.model.get_blocks()
    for block in blocks:
        fully_shard(block, mesh=mesh, mp_policy=for_blocks)
        block.register_forward_pre_hook(_before_block)
    # The rest stays gathered, in fp32, from the forward pass on: the loss adds chunk after chunk to the head's .grad.
    for_the_rest = MixedPrecisionPolicy(reduce_dtype=reduce_dtype)
    fully_shard(root, mesh=mesh, mp_policy=for_the_rest, reshard_after_forward=False)
    warnings.filterwarnings("ignore", r"FSDP2-wrapped module \(FSDPModelWithLoss\) returned a view")  # It is only read.
    root.register_forward_hook(_after_forward)
    _hold_to_one_route(root, blocks)
    if dist.get_backend() == "gloo":
        for module in (*blocks, root):
            module.set_force_sum_reduction_for_comms(True)  # type: ignore[operator]


@torch.compiler.disable
def _before_block(block: nn.Module, args: tuple[Any, ...]) -> tuple[Any, ...]:
    weights = list(block.parameters())
    if not args or not isinstance(stream := args[0], Tensor) or not stream.is_floating_point():
        return args
    if stream.requires_grad:  # This hook runs when the block's gradients are done, just before FSDP sends them.
        stream.register_hook(lambda _: _zero_missing_gradients(weights))
    # On CPU, autocast leaves norms alone, and they refuse an input that is more precise than their weights.
    return (stream.to(weights[0].dtype) if stream.is_cpu else stream, *args[1:])


def _after_forward(root: nn.Module, _args: object, _outputs: object) -> None:
    if torch.is_grad_enabled():
        _zero_missing_gradients([weight for weight in root.parameters() if not is_sharded(weight)])


def _zero_missing_gradients(parameters: Sequence[Tensor]) -> None:
    """FSDP sends only those that exist, so an expert that one rank never used would put the ranks out of step."""
    for parameter in parameters:
        if parameter.requires_grad and parameter.grad is None:
            parameter.grad = torch.zeros_like(parameter)


def _hold_to_one_route(root: nn.Module, blocks: Sequence[nn.Module]) -> None:
    """A rank that skipped a block would gather the next one's rows with its peers' rows of this one, and not notice."""
    first: list[nn.Module] = []
    route: list[nn.Module] | None = None  # of the root's forward pass, while there is one

    def start(*_: object) -> None:
        nonlocal route
        route = []

    @torch.compiler.disable
    def reach(module: nn.Module, *_: object) -> None:
        nonlocal route
        if route is not None:
            route.append(module)
            if first and first[: len(route)] != route:
                raise UserError("A sharded model must call the same blocks in every pass. Set train.shard=false.")
            if module is root:
                first[:] = route
                route = None

    root.register_forward_pre_hook(start)
    root.register_forward_hook(reach)
    for block in blocks:
        block.register_forward_pre_hook(reach, prepend=True)


def _make_callable(model: nn.Module, root: Any, mode: ComputeMode) -> None:
    """A callback may call `run.model`, which lies inside the module that gathers the embedding and the head."""
    during_call = ExitStack()
    outer_weight = next(name for name, _ in model.named_parameters())

    def enter(*_: object) -> None:
        if is_sharded(model.get_parameter(outer_weight)):
            root.unshard()
            during_call.callback(root.reshard)
            during_call.enter_context(mode.autocast())

    model.register_forward_pre_hook(enter)
    model.register_forward_hook(lambda *_: during_call.close(), always_call=True)
