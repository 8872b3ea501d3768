"""Measuring what a model keeps for its backward pass, without ever using the memory that is being measured."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any, NamedTuple

import torch
from loguru import logger
from torch import Tensor, nn

from codsworth.errors import first_line
from codsworth.model.checks import preserving_state
from codsworth.model.loss import ModelWithLoss
from codsworth.tuning.mode import ComputeMode


class Activations(NamedTuple):
    """Bytes for one sequence. They include autocast's copies of the weights."""

    blocks: int  # all blocks together, as they will run
    eager_blocks: int
    outside: int


def count_activations(module: ModelWithLoss, mode: ComputeMode, length: int, masked: bool) -> Activations:
    """Run one sequence of `length` tokens through the real model."""
    inputs = torch.zeros(1, length, dtype=torch.long, device=mode.device)
    positions = torch.arange(length, device=mode.device)[None]
    arguments = mode.to_device(inputs, inputs, positions if masked else None, inputs.new_tensor([0, length]))
    blocks, kept, outside = module.model.get_blocks(), list[int](), list[int]()
    first_call: list[tuple[tuple[Any, ...], dict[str, Any]]] = []

    def before(_block: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        outside.append(collect())
        if not first_call:
            first_call.append((args, kwargs))

    with dry_run(module), _counting(module) as collect:
        with ExitStack() as hooks, mode.autocast():
            for block in blocks:
                hooks.enter_context(block.register_forward_pre_hook(before, with_kwargs=True))
                hooks.enter_context(block.register_forward_hook(lambda *_: kept.append(collect())))
            module.train()(*arguments)
        outside.append(collect())
        fraction = 1.0
        if mode.compiled and kept and kept[0]:
            fraction = min(1.0, _kept_when_compiled(blocks[0], *first_call[0], mode, collect) / kept[0])
    return Activations(int(sum(kept) * fraction), sum(kept), sum(outside))


def _kept_when_compiled(
    block: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any], mode: ComputeMode, collect: Callable[[], int]
) -> float:
    """The compiler keeps less, since it redoes cheap operations in the backward pass.

    This backend decides that as the real one does, and then generates no code, so it takes seconds and not minutes.
    """
    try:
        with mode.autocast():
            torch.compile(block, backend="aot_eager_decomp_partition", dynamic=False)(*args, **kwargs)
        return collect()
    except Exception as error:
        logger.debug(f"Planning for eager blocks, because one cannot be traced: {first_line(error)}")
        return float("inf")
    finally:
        torch.compiler.reset()


@contextmanager
def _counting(model: nn.Module) -> Iterator[Callable[[], int]]:
    """Count what autograd would keep, and keep nothing. The function given says how much since it was last called."""
    permanent = {tensor.untyped_storage()._cdata for tensor in (*model.parameters(), *model.buffers())}
    held: dict[int, torch.UntypedStorage] = {}  # alive until counted, so that no address is used twice

    def pack(tensor: Tensor) -> None:
        if (storage := tensor.untyped_storage())._cdata not in permanent:
            held[storage._cdata] = storage

    def collect() -> int:
        size = sum(storage.nbytes() for storage in held.values())
        held.clear()
        return size

    with torch.enable_grad(), torch.autograd.graph.saved_tensors_hooks(pack, lambda nothing: nothing):
        yield collect


@contextmanager
def dry_run(model: nn.Module) -> Iterator[None]:
    """Gradients, buffers and random state are afterwards as they were."""
    grads = {parameter: parameter.grad for parameter in model.parameters()}
    try:
        with preserving_state(model):
            yield
    finally:
        for parameter, grad in grads.items():
            parameter.grad = grad
