"""FSDP2: each rank of a shard group keeps some rows of every weight, and of its gradient and optimizer state.

A block's weights are gathered for its forward pass, dropped, and gathered again for its backward pass. Its gradient is
then summed straight into the ranks' rows. Several groups are replicas, which add up their gradients once a step.
"""

import warnings
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager, nullcontext
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard
from torch.nn.utils import get_total_norm

from codsworth.data.batches import MicroBatch
from codsworth.distributed.roles import FOREVER
from codsworth.distributed.world import World
from codsworth.errors import UserError
from codsworth.model.checks import rehearsing
from codsworth.model.loss import IGNORE, ModelWithLoss
from codsworth.model.mode import DTYPES, ComputeMode
from codsworth.model.shards import is_sharded, over_all_shards
from codsworth.model.wrapped import as_written


class ShardedSum:
    """Sums over the shard group after every micro-batch, because no rank has room for a whole gradient."""

    def __init__(
        self, objective: ModelWithLoss, mode: ComputeMode, ranks: int, reduce_dtype: str, world: World
    ) -> None:
        """`ranks` is the size of a shard group."""
        self.forward: Any = objective
        self.divisor, self._world = float(world.world_size), world  # FSDP takes the mean over ranks.
        world.note_collective()
        _shard(objective, _mesh(ranks, world), mode, DTYPES[reduce_dtype])
        self._fillers = 0  # passes still to come that are not part of the run
        self._parameters = [parameter for parameter in objective.parameters() if parameter.requires_grad]
        # FSDP takes the first module that runs for the root of all, and an evaluation would start inside it.
        ids = torch.zeros(1, 2, dtype=torch.long, device=mode.device)
        with torch.no_grad(), mode.eagerly(), mode.autocast(), rehearsing(objective):
            objective(ids, ids)
        objective.reshard()  # type: ignore[operator]

    def begin(self, micro_batches: list[MicroBatch]) -> list[MicroBatch]:
        """Every pass needs all ranks, so one whose share takes fewer makes up for that with passes over no targets."""
        for parameter in self._parameters:
            parameter.grad = None
        filler = micro_batches[0]._replace(targets=torch.full_like(micro_batches[0].targets, IGNORE))
        self._fillers = max(self._world.gather(len(micro_batches))) - len(micro_batches)
        return [filler] * self._fillers + micro_batches

    @contextmanager
    def micro_batch(self, last: bool) -> Iterator[None]:
        self.forward.set_requires_all_reduce(last)
        self._fillers -= 1
        with rehearsing(self.forward) if self._fillers >= 0 else nullcontext():
            yield

    def finish(self) -> None:
        _zero_missing_gradients(self._parameters)
        for buffer in self.forward.buffers():  # As under DDP, one that changes in training follows rank 0's.
            dist.broadcast(buffer, 0)

    def norm(self, grads: list[Tensor]) -> Tensor:
        return over_all_shards(get_total_norm(grads), like=self._parameters[0])


def _mesh(ranks: int, world: World) -> DeviceMesh:
    """Neighbours form a group, so that one no larger than a node stays inside it."""
    if ranks == world.world_size:
        return DeviceMesh.from_group(dist.group.WORLD, world.device.type)  # type: ignore[arg-type]
    grid = torch.arange(world.world_size).view(-1, ranks)
    # Made here and not by torch, whose groups would time out beside our watchdog.
    groups = [dist.new_subgroups_by_enumeration(lines.tolist(), timeout=FOREVER)[0] for lines in (grid.T, grid)]
    return DeviceMesh.from_group(groups, world.device.type, grid, mesh_dim_names=("replica", "shard"))


def _shard(objective: ModelWithLoss, mesh: DeviceMesh, mode: ComputeMode, reduce_dtype: torch.dtype) -> None:
    # Blocks travel in the precision of the products. In fp32, autocast would keep a copy of each for the backward pass.
    for_blocks = MixedPrecisionPolicy(mode.dtype, reduce_dtype, cast_forward_inputs=False)
    blocks = objective.model.get_blocks()
    for block in blocks:
        fully_shard(block, mesh=mesh, mp_policy=for_blocks)
        block.register_forward_pre_hook(_before_block)
    # The rest stays gathered, in fp32, from the forward pass on: the loss adds chunk after chunk to the head's .grad.
    for_the_rest = MixedPrecisionPolicy(reduce_dtype=reduce_dtype)
    fully_shard(objective, mesh=mesh, mp_policy=for_the_rest, reshard_after_forward=False)
    warnings.filterwarnings("ignore", r"FSDP2-wrapped module \(FSDPModelWithLoss\) returned a view")  # It is only read.
    objective.register_forward_hook(_after_objective)
    _hold_to_one_route(objective, blocks)
    _make_callable(as_written(objective.model), objective, mode)
    if dist.get_backend() == "gloo":
        for module in (*blocks, objective):
            module.set_force_sum_reduction_for_comms(True)  # type: ignore[operator]
            module.set_custom_reduce_scatter(_ReduceScatterOverGloo())  # type: ignore[operator]


@torch.compiler.disable
def _before_block(block: nn.Module, args: tuple[Any, ...]) -> tuple[Any, ...]:
    weights = list(block.parameters())
    if not args or not isinstance(stream := args[0], Tensor) or not stream.is_floating_point():
        return args
    if stream.requires_grad:  # This hook runs when the block's gradients are done, just before FSDP sends them.
        stream.register_hook(lambda _: _zero_missing_gradients(weights))
    # On CPU, autocast leaves norms alone, and they refuse an input that is more precise than their weights.
    return (stream.to(weights[0].dtype) if stream.is_cpu else stream, *args[1:])


def _after_objective(objective: nn.Module, _args: object, _outputs: object) -> None:
    if torch.is_grad_enabled():
        _zero_missing_gradients([weight for weight in objective.parameters() if not is_sharded(weight)])


def _zero_missing_gradients(parameters: Sequence[Tensor]) -> None:
    """FSDP sends only those that exist, so an expert that one rank never used would put the ranks out of step."""
    for parameter in parameters:
        if parameter.requires_grad and parameter.grad is None:
            parameter.grad = torch.zeros_like(parameter)


def _hold_to_one_route(objective: nn.Module, blocks: Sequence[nn.Module]) -> None:
    """A rank that skipped a block would gather the next one's rows with its peers' rows of this one, and not notice."""
    first: list[nn.Module] = []
    route: list[nn.Module] | None = None  # of the objective's forward pass, while there is one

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
            if module is objective:
                first[:], route = route, None

    objective.register_forward_pre_hook(start)
    objective.register_forward_hook(reach)
    for block in blocks:
        block.register_forward_pre_hook(reach, prepend=True)


def _make_callable(model: nn.Module, objective: Any, mode: ComputeMode) -> None:
    """A callback may call `run.model`, which lies inside the module that gathers the embedding and the head."""
    during_call = ExitStack()
    outer_weight = next(name for name, _ in model.named_parameters())

    def enter(*_: object) -> None:
        if is_sharded(model.get_parameter(outer_weight)):
            objective.unshard()
            during_call.callback(objective.reshard)
            during_call.enter_context(mode.autocast())

    model.register_forward_pre_hook(enter)
    model.register_forward_hook(lambda *_: during_call.close(), always_call=True)


class _ReduceScatterOverGloo:
    """gloo's own is an all-reduce of a copy, which sends twice the bytes."""

    def allocate(self, size: Sequence[int], *, dtype: torch.dtype, device: torch.device) -> Tensor:
        return torch.empty(*size, dtype=dtype, device=device)

    def __call__(self, output_tensor: Tensor, input_tensor: Tensor, group: dist.ProcessGroup, **_: object) -> None:
        arrived = torch.empty_like(input_tensor)
        dist.all_to_all_single(arrived, input_tensor, group=group)
        torch.sum(arrived.view(group.size(), -1), 0, out=output_tensor)
