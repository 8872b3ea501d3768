"""The memory and the traffic of a training step under any plan. Sizes are in bytes.

One sequence's forward pass tells all that is needed, and it never uses the memory that it measures.
"""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from typing import Any, NamedTuple

import torch
from loguru import logger
from torch import Tensor, nn

from codsworth.config.schema import Config
from codsworth.errors import first_line
from codsworth.model.checks import preserving_state
from codsworth.model.interface import hidden_size, probe_ids
from codsworth.model.loss import ModelWithLoss
from codsworth.tuning.hardware import ComputeMode
from codsworth.tuning.memory import LARGEST_ON_HEAP, MIB
from codsworth.tuning.plan import Plan

# Resident memory that parts of torch take when they are first used, after the budget was read.
COMPILER = 256 * MIB
LIBRARIES = 160 * MIB
NCCL_PER_PEER = 450 * MIB  # at the first all-to-all, for each other GPU of a node; as reported for eight H100s
IN_BACKWARD = 0.4  # of what an eager block keeps: the gradients in flight during its own backward pass
HEAP_HOLES = 0.6  # for each byte of activations that are small enough for the heap; `python -m bench.memory eager`
# Elements that bitwise mode converts at a time. A CPU's stay in its cache, and a GPU's make for few kernels.
BITWISE_SLICE = {"cpu": 120 << 10, "cuda": 1 << 26}


class OptimizerMemory(NamedTuple):
    own_state: int  # on the fullest rank
    whole_state: int
    scratch: int
    muon: int = 0  # of the weights that Muon updates
    muon_stack: int = 0  # of the most that it orthogonalises at once


class Footprint:
    def __init__(
        self,
        module: ModelWithLoss,
        vocab_size: int,
        optimizer: OptimizerMemory,
        mode: ComputeMode,
        cfg: Config,
        world_size: int,
        probe_len: int,
    ) -> None:
        """Probes a sequence of `probe_len` tokens, and scales that to train.seq_len."""
        self.train = cfg.train
        self.mode = mode
        self.optimizer = optimizer
        self.world_size = world_size
        self.chunked = module.chunked
        half = mode.precision != "fp32"
        width = hidden_size(module.model)
        blocks = [sum(weight.nbytes for weight in block.parameters()) for block in module.model.get_blocks()]
        self.layers = len(blocks)
        self.largest_block = max(blocks, default=0)
        self.weights = sum(weight.nbytes for weight in module.parameters())
        self.outer_weights = self.weights - sum(blocks)  # the embedding and the head
        self.weight_copies = 1 + cfg.log.layer_norms + bool(cfg.train.average)
        self.checkpoint = self.weights * (1 + bool(cfg.train.average)) + optimizer.whole_state

        # An estimate for a GPU, made on CPU tensors, takes no mask to exist.
        masked = cfg.data.mask_documents and mode.gpu == (mode.device.type != "cpu")
        kept = count_activations(module, mode, probe_len, masked)
        casts = Activations(0, 0, 0)
        if half and probe_len > 1:  # Autocast's copies of the weights, which a single token shows, and none adds to.
            casts = count_activations(module, replace(mode, compiled=False), 1, masked=False)
        self.casts = casts.blocks + casts.outside
        # Compiled, an fp8 layer keeps an 8-bit copy of its whole weight for the backward pass, even when sharded.
        in_fp8 = (one.weight for one in module.modules() if hasattr(one, "is_fp8"))
        self.fp8_copies = sum(map(torch.numel, in_fp8)) if mode.compiled else 0  # type: ignore[arg-type]

        def per_sequence(size: int, constant: int) -> int:
            return max(size - constant, 0) * cfg.train.seq_len // (probe_len - bool(constant))

        # What each sequence of a micro-batch adds:
        self.residual = cfg.train.seq_len * width * 4  # all that a checkpointed block keeps
        self.block = per_sequence(kept.blocks, casts.blocks + self.fp8_copies) // max(self.layers, 1)
        self.block_backward = int(IN_BACKWARD * per_sequence(kept.eager_blocks, casts.blocks)) // max(self.layers, 1)
        self.outside_blocks = per_sequence(kept.outside, casts.outside) + 2 * self.residual

        by_autograd = not module.chunked or module.has_auxiliary_loss
        self.logits_per_token = vocab_size * (16 if by_autograd else 8 if half and mode.gpu else 4)
        self.head = vocab_size * width * 4
        # These travel at this fraction of their size in fp32: a block's weights, gradients, and Muon's updates.
        self.gather_ratio = mode.dtype.itemsize / 4
        self.reduce_ratio = 2 if cfg.train.bitwise else 0.5 if cfg.train.reduce_dtype == "bf16" else 1
        self.update_ratio = 0.5 if mode.dtype == torch.bfloat16 else 1

    def state(self, shard: int) -> dict[str, int]:
        """What is there throughout a step."""
        parts = {
            "weights": self.weights * self.weight_copies // shard + self.fp8_copies,
            "gradients": self.weights // shard,
            "optimizer state": self.optimizer.whole_state // shard if shard > 1 else self.optimizer.own_state,
        }
        if shard == 1:
            parts["weights"] += self.casts
            if self.reduce_ratio != 1:  # a copy in the type that is reduced
                parts["gradients"] += int(self.weights * self.reduce_ratio)
        elif self.mode.gpu and self.optimizer.muon:
            parts["NCCL's buffers"] = NCCL_PER_PEER * min(self.world_size - 1, 7)
        if not self.mode.gpu and (self.mode.compiled or self.mode.precision != "fp32" or self.world_size > 1):
            parts["libraries"] = COMPILER if self.mode.compiled else LIBRARIES
        return parts

    def by_part(self, plan: Plan) -> dict[str, int]:
        size = plan.micro_batch
        checkpointed = plan.activation_checkpointing
        on_cpu = not self.mode.gpu
        kept = size * ((self.layers - checkpointed) * self.block + checkpointed * self.residual + self.outside_blocks)
        tokens = size * self.train.seq_len
        logits = (min(plan.loss_chunk, tokens) if self.chunked else tokens) * self.logits_per_token
        held = logits if on_cpu and self.chunked else 0  # A CPU keeps their buffer.
        head_copies = 2 if self.mode.precision != "fp32" else int(not self.chunked)
        # The loss, the blocks' backward pass and what follows come one after another, so only the largest counts.
        loss = logits - held + head_copies * self.head + size * self.residual
        redone = self.block if checkpointed == self.layers else 0  # Otherwise it takes a freed block's place.
        backward = size * (self.block_backward + redone)

        parts = self.state(plan.shard) | {"activations": kept}
        if plan.shard == 1:
            passing = max(backward, self._after_backward())
        else:
            parts["gathered weights"], in_flight, later = self._fsdp_buffers(plan.shard)
            # The activations are gone by then, but a CPU's heap keeps their pages.
            passing = max(backward + in_flight, later if on_cpu else later - kept)
        parts["logits and scratch"] = held + max(loss, passing)
        if on_cpu and size * self.residual < LARGEST_ON_HEAP:
            parts["holes in the heap"] = int(HEAP_HOLES * (kept + backward if checkpointed else kept))
        return parts

    def _after_backward(self) -> int:
        """The most that is needed for a moment, without sharding."""
        on_cpu = not self.mode.gpu
        needs = [self.optimizer.scratch]
        if not (on_cpu and self.chunked and (self.train.bitwise or self.world_size == 1)):
            needs.append(2 * self.head)  # the embedding's gradient, where that is not sparse
        if self.world_size > 1:
            needs.append(self.weights)  # DDP rebuilds its buckets in the first step, and a save gathers Muon's state.
        if self.train.bitwise:
            needs.append(min(2 * self.weights, 8 * BITWISE_SLICE["cpu" if on_cpu else "cuda"]))
        return max(needs)

    def _fsdp_buffers(self, shard: int) -> tuple[int, int, int]:
        """What is gathered during a micro-batch, what a block's backward pass adds, and the most added later."""
        over_gloo = not self.mode.gpu  # It copies what it gathers and what it scatters once more.
        block = self.largest_block * self.gather_ratio
        sent = self.largest_block * self.reduce_ratio
        gathered = 2 * self.outer_weights + 2 * block  # with their gradients; the block at work, and the next
        # Two of Muon's rounds are under way, each with a stack going to every replica and as much coming back.
        muon = self.optimizer.muon_stack * (8 + 4 * (self.world_size // shard) * self.update_ratio)
        saving = 3 * max(self.largest_block, self.outer_weights) if over_gloo else self.outer_weights
        between_steps = max(muon or self.optimizer.scratch / shard, saving)
        later = max(self.outer_weights * self.reduce_ratio + sent, between_steps - gathered)
        return int(gathered), int(block + sent * (2 + over_gloo)), int(later)

    def traffic(self, plan: Plan) -> int:
        """What a rank sends in a step. An all-gather or reduce-scatter among n ranks sends (n - 1) / n of it all."""
        shard = plan.shard
        ranks = self.world_size
        muon = self.optimizer.muon * self.update_ratio
        replicas = ranks // shard
        gradients = self.weights * self.reduce_ratio
        gathers = 2 * (self.weights - self.outer_weights) * self.gather_ratio + self.outer_weights
        each_micro_batch = (shard - 1) / shard * (gathers + gradients)
        between_replicas = 2 * (replicas - 1) / replicas * gradients / shard
        to_and_from_owners = muon / ranks * (shard - 1) / shard + muon / shard * (ranks - 1) / ranks
        return int(plan.accumulation * each_micro_batch + between_replicas + to_and_from_owners)


class Activations(NamedTuple):
    """Bytes for one sequence. They include autocast's copies of the weights."""

    blocks: int  # all blocks together, as they will run
    eager_blocks: int
    outside: int


def count_activations(module: ModelWithLoss, mode: ComputeMode, length: int, masked: bool) -> Activations:
    """Run one sequence of `length` tokens through the real model."""
    positions = probe_ids(module, length)
    inputs = positions * 0
    arguments = mode.to_device(inputs, inputs, positions if masked else None, inputs.new_tensor([0, length]))
    blocks = module.model.get_blocks()
    kept = list[int]()
    outside = list[int]()
    first_call: list[tuple[tuple[Any, ...], dict[str, Any]]] = []

    def before(_block: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        outside.append(collect())
        if not first_call:
            first_call.append((args, kwargs))

    with preserving_state(module), _counting(module) as collect:
        with ExitStack() as hooks, mode.autocast():
            for block in blocks:
                hooks.enter_context(block.register_forward_pre_hook(before, with_kwargs=True))
                hooks.enter_context(block.register_forward_hook(lambda *_: kept.append(collect())))
            module.train()(*arguments)
        outside.append(collect())
        fraction = 1.0
        if mode.compiled and kept and kept[0]:
            fraction = _kept_when_compiled(blocks[0], *first_call[0], mode, collect) / kept[0] or 1.0
    return Activations(int(sum(kept) * fraction), sum(kept), sum(outside))


def _kept_when_compiled(
    block: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any], mode: ComputeMode, collect: Callable[[], int]
) -> int:
    """The compiler keeps less, since it redoes cheap operations in the backward pass.

    This backend decides that as the real one does, and then generates no code, so it takes seconds and not minutes.
    """
    try:
        with mode.autocast():
            torch.compile(block, backend="aot_eager_decomp_partition", dynamic=False)(*args, **kwargs)
        return collect()
    except Exception as error:
        logger.debug(f"Planning for eager blocks, because one cannot be traced: {first_line(error)}")
        return 0
    finally:
        torch.compiler.reset()


@contextmanager
def _counting(model: nn.Module) -> Iterator[Callable[[], int]]:
    """Count what autograd would keep, and keep nothing. The function given says how much since it was last called."""
    permanent = {tensor.untyped_storage() for tensor in (*model.parameters(), *model.buffers())}
    held: set[torch.UntypedStorage] = set()

    def collect() -> int:
        size = sum(storage.nbytes() for storage in held - permanent)
        held.clear()
        return size

    with torch.enable_grad(), torch.autograd.graph.saved_tensors_hooks(lambda x: held.add(x.untyped_storage()), Tensor):
        yield collect
