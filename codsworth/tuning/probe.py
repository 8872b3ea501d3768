"""Measuring a model's footprint, without ever using the memory that is being measured."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor

from codsworth.cluster.memory import MIB
from codsworth.config.schema import Config
from codsworth.model.flops import hidden_matrices
from codsworth.model.loss import Objective
from codsworth.training.execution import Execution
from codsworth.training.optimizers import optimizer_memory
from codsworth.tuning.plan import Footprint

# Resident memory that parts of torch take when they are first used, after the budget was read.
COMPILER, LIBRARIES = 256 * MIB, 160 * MIB


@contextmanager
def counting_activations(model: torch.nn.Module, device: torch.device) -> Iterator[Callable[[], int]]:
    """Count what autograd would keep, and keep nothing. The function given says how much since it was last called."""
    permanent = {tensor.untyped_storage()._cdata for tensor in (*model.parameters(), *model.buffers())}
    held: dict[int, Any] = {}  # alive until counted, so that no address is used twice

    def pack(tensor: Tensor) -> None:
        if (storage := tensor.untyped_storage())._cdata not in permanent:
            held[storage._cdata] = storage

    def collect() -> int:
        size = sum(storage.nbytes() for storage in held.values())
        held.clear()
        return size

    random_state = torch.random.fork_rng(devices=[device] if device.type == "cuda" else [])
    with random_state, torch.enable_grad(), torch.autograd.graph.saved_tensors_hooks(pack, lambda nothing: nothing):
        yield collect


def measure(
    objective: Objective,
    optimizers: list[Any],
    execution: Execution,
    config: Config,
    world_size: int,
    length: int,
    kind: str,
) -> Footprint:
    """Run one row of `length` tokens through the real model, and scale to the context. `kind` is cpu or cuda."""
    model, train = objective.model, config.train
    inputs = torch.zeros(1, length, dtype=torch.long, device=execution.device)
    layout = []
    if config.data.mask_documents and kind == execution.device.type:  # An estimate for CUDA takes no mask to exist.
        positions = torch.arange(length, device=execution.device)[None]
        layout = execution.arguments([inputs, inputs, positions, inputs.new_tensor([0, length])])[2:]
    blocks: list[int] = []
    with counting_activations(model, execution.device) as collect, execution.autocast():
        hooks = [block.register_forward_hook(lambda *_: blocks.append(collect())) for block in model.blocks]
        try:
            model.train().hidden(inputs, *layout)
        finally:
            for hook in hooks:
                hook.remove()
        outer = collect()

    head, bf16 = model.lm_head.weight, execution.dtype == torch.bfloat16
    weights = sum(parameter.nbytes for parameter in model.parameters())
    own_state, all_state, scratch = map(sum, zip(*map(optimizer_memory, optimizers)))
    casts = sum(matrix.nbytes for matrix in hidden_matrices(model)) // 2 if bf16 else 0
    on_cpu = kind == "cpu"
    fixed = {
        "weights": weights + casts,
        "gradients": weights * (3 if train.bitwise else 1) + (weights // 2 if train.reduce_dtype == "bf16" else 0),
        "optimizer state": own_state,
    }
    if on_cpu and (execution.compiled or world_size > 1):
        fixed["libraries"] = COMPILER if execution.compiled else LIBRARIES
    passing = [
        0 if on_cpu and objective.chunked else 2 * head.nbytes,  # On CPU the embedding's gradient is sparse.
        weights * (world_size > 1),  # DDP makes its buckets anew in the first step.
        scratch + weights * config.log.layer_norms,
        (all_state - own_state) * on_cpu,
    ]
    input_row = train.seq_len * head.shape[1] * 4
    return Footprint(
        device=kind,
        layers=len(blocks),
        fixed=fixed,
        whole_state=weights + all_state,
        block_row=(sum(blocks) - casts) // max(len(blocks), 1) * train.seq_len // length,
        input_row=input_row,
        outer_row=outer * train.seq_len // length + 2 * input_row,
        logit_token=len(head) * (16 if not objective.chunked else 8 if bf16 else 4),
        head=head.nbytes * (2 if bf16 else not objective.chunked),
        after_backward=max(passing),
        chunked=objective.chunked,
        recompute_cost=LIBRARIES if on_cpu and "libraries" not in fixed else 0,
    )
