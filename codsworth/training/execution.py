"""What `auto` means for precision, threads and compilation, and how blocks are compiled and recomputed.

Each choice is a function of the config and the hardware, never of a stopwatch.
"""

import os
from collections.abc import Callable
from contextlib import AbstractContextManager
from dataclasses import dataclass
from typing import Any

import torch
from loguru import logger
from torch import Tensor
from torch.utils.checkpoint import checkpoint

from codsworth.cluster import chips
from codsworth.cluster.world import World
from codsworth.config.schema import Config, TrainConfig
from codsworth.errors import first_line
from codsworth.model.kernels import document_mask
from codsworth.model.loss import Objective, fusable_logit_gradient

CPU_COMPILE_FLOPS = 3e14  # about an hour on two cores; a shorter run doesn't win back its compilation


@dataclass(frozen=True)
class Execution:
    device: torch.device
    dtype: torch.dtype
    compiled: bool = False
    dropout: bool = False

    def autocast(self) -> AbstractContextManager[Any]:
        return torch.autocast(self.device.type, torch.bfloat16, enabled=self.dtype == torch.bfloat16)

    def arguments(self, tensors: list[Tensor]) -> list[Tensor]:
        """A micro-batch as the objective takes it, with any document mask in this device's fastest form."""
        if len(tensors) == 2:
            return tensors
        inputs, targets, positions, starts = tensors
        if self.device.type != "cuda" or self.dtype != torch.bfloat16 or self.dropout:
            return [inputs, targets, positions, document_mask(positions)]
        starts = starts.int()
        if self.compiled:
            torch._dynamo.maybe_mark_dynamic(starts, 0)  # Every batch has another number of documents.
        return [inputs, targets, positions, starts]


def choose_dtype(precision: str, world: World) -> torch.dtype:
    if precision == "auto":
        precision = "bf16" if all(world.gather(chips.has_bf16(world.device))) else "fp32"
    return torch.bfloat16 if precision == "bf16" else torch.float32


def configure_torch(train: TrainConfig, device: torch.device) -> None:
    if train.threads != "auto" or train.bitwise:  # CPU results change with the thread count.
        torch.set_num_threads(1 if train.threads == "auto" else train.threads)
    if train.bitwise and device.type == "cuda":
        os.environ.setdefault("CUBLAS_WORKSPACE_CONFIG", ":4096:8")
        torch.use_deterministic_algorithms(True)


def choose_execution(config: Config, flops_per_token: int, world: World) -> Execution:
    train = config.train
    wanted = train.compile is True
    if train.compile == "auto" and not train.bitwise:
        flops = flops_per_token * train.steps * train.global_batch * train.seq_len
        wanted = world.device.type == "cuda" or flops > CPU_COMPILE_FLOPS
    with world.idle():
        problems = [problem for problem in world.gather(_compiler_problem(world.device)) if problem] if wanted else []
    if problems:
        logger.warning(f"Running in eager mode, because torch.compile does not work here: {problems[0][:200]}.")
    return Execution(
        world.device, choose_dtype(train.precision, world), wanted and not problems, config.model.dropout > 0
    )


def _compiler_problem(device: torch.device) -> str | None:
    try:
        torch.compile(lambda x: x.sin() + 1, fullgraph=True)(torch.zeros(64, device=device))
    except Exception as error:
        return first_line(error)
    return None


def accelerate(objective: Objective, execution: Execution, recomputed: int) -> None:
    """Compile block by block, and recompute the first few in the backward pass.

    All blocks share one graph, so compiling takes as long at any depth, and DDP still gets each block's gradients as
    soon as they exist. The first blocks are recomputed last, when the others' activations have been freed.
    """
    if execution.compiled:
        torch.compiler.reset()  # A sweep's earlier runs would use up the few graphs that a function may have.
    for index, block in enumerate(objective.model.blocks):
        fast = torch.compile(block.forward, dynamic=False) if execution.compiled else block.forward
        if execution.compiled or index < recomputed:
            block.forward = _for_training(block, fast, index < recomputed)
    if execution.compiled and execution.device.type == "cuda":
        objective.logit_gradient = torch.compile(fusable_logit_gradient, dynamic=False)


def _for_training(block: Any, fast: Callable[..., Any], recompute: bool) -> Callable[..., Any]:
    eager = block.forward

    def forward(*args: Any, **kwargs: Any) -> Any:
        if not block.training:  # Evaluation and sampling come in many shapes, and each would compile anew.
            return eager(*args, **kwargs)
        return checkpoint(fast, *args, use_reentrant=False, **kwargs) if recompute else fast(*args, **kwargs)

    return forward
