"""The plans that a training step may take, and what each needs. Pure functions, with no device in sight."""

import math
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import NamedTuple

from codsworth.config.schema import TrainConfig
from codsworth.tuning.memory import LARGEST_ON_HEAP, MIB
from codsworth.tuning.sharding import Groups


@dataclass(frozen=True)
class Plan:
    micro_batch: int
    accumulation: int  # micro-batches on the busiest rank
    activation_checkpointing: int = 0  # blocks that are recomputed
    loss_chunk: int = 0  # tokens whose logits exist at once
    shard: int = 1  # ranks that split one copy of the weights; 1 is DDP

    def __str__(self) -> str:
        sharded = f", sharded over {self.shard} ranks" * (self.shard > 1)
        return (
            f"micro-batch {self.micro_batch}, accumulation {self.accumulation}, "
            f"{self.activation_checkpointing} blocks recomputed, loss chunk {self.loss_chunk}{sharded}"
        )


class OptimizerMemory(NamedTuple):
    """In bytes."""

    own_state: int  # on the fullest rank
    whole_state: int
    scratch: int
    muon: int = 0  # of the weights that Muon updates
    muon_stack: int = 0  # of the most that it orthogonalises at once


@dataclass(frozen=True)
class Sizes:
    """In tokens."""

    enough: int  # A larger micro-batch is no faster.
    too_small: int  # A smaller micro-batch costs more than recomputing blocks does.
    chunks: tuple[int, ...]  # fastest first; the last is a last resort


# `python -m bench.memory plans` times the CPU choice against its neighbours. The CUDA figures are only reasoned.
SIZES = {"cpu": Sizes(1024, 1, (512, 256, 64)), "cuda": Sizes(65536, 4096, (8192, 2048, 512))}
BITWISE_TOKENS, BITWISE_CHUNK = 2048, 512
# Elements that bitwise mode converts at a time. A CPU's stay in its cache, and a GPU's make for few kernels.
BITWISE_SLICE = {"cpu": 120 << 10, "cuda": 1 << 26}
HEAP_HOLES = 0.6  # for each byte of activations that are small enough for the heap; `python -m bench.memory eager`


@dataclass(frozen=True)
class Sharded:
    """What takes the place of a footprint's `fixed` and `after_backward` under sharding. In bytes."""

    fixed: dict[str, int]
    gathered: int  # whole weights and gradients that are there throughout a micro-batch
    in_flight: int  # the buffers of collectives, during a block's backward pass
    after_backward: int
    between_steps: int  # the most that the optimizer or a save needs, when nothing is gathered


@dataclass(frozen=True)
class Footprint:
    """In bytes. A row is one sequence of the full context."""

    device: str
    layers: int
    fixed: dict[str, int]  # what is there throughout a step, by name
    whole_state: int  # weights and all ranks' optimizer state: a checkpoint
    block_row: int  # what one block keeps for the backward pass
    working_row: int  # what one block holds while its own gradients are made
    input_row: int  # what a recomputed block keeps
    outer_row: int  # what is kept outside the blocks
    logit_token: int
    head: int  # the loss's passing copies of the head and of its gradient
    after_backward: int  # the most that the embedding's gradient, DDP, the optimizer or a save needs for a moment
    chunked: bool = True
    groups: Groups = Groups()
    sharded: dict[int, Sharded] = field(default_factory=dict)  # by the size of the group

    def fixed_under(self, plan: Plan) -> dict[str, int]:
        return self.sharded[plan.shard].fixed if plan.shard > 1 else self.fixed


def memory_by_part(footprint: Footprint, plan: Plan, seq_len: int) -> dict[str, int]:
    rows, recomputed = plan.micro_batch, plan.activation_checkpointing
    kept = (
        (footprint.layers - recomputed) * footprint.block_row + recomputed * footprint.input_row + footprint.outer_row
    )
    logit_tokens = min(plan.loss_chunk, rows * seq_len) if footprint.chunked else rows * seq_len
    logits = logit_tokens * footprint.logit_token
    held = logits if footprint.device == "cpu" and footprint.chunked else 0  # A CPU keeps their buffer.
    # These come one after another, so only the largest counts.
    loss = logits - held + footprint.head + rows * footprint.input_row
    redone = footprint.block_row if recomputed == footprint.layers else 0  # Otherwise it takes a freed block's place.
    backward = rows * (footprint.working_row + redone)
    parts = footprint.fixed_under(plan) | {"activations": rows * kept}
    if plan.shard == 1:
        parts["logits and scratch"] = held + max(loss, backward, footprint.after_backward)
    else:
        sharded = footprint.sharded[plan.shard]
        # The gathered weights go after the backward pass. So do the activations, but a CPU's heap keeps its pages.
        freed = rows * kept if footprint.device == "cuda" else 0
        later = max(sharded.after_backward, sharded.between_steps - sharded.gathered) - freed
        parts["gathered weights"] = sharded.gathered
        parts["logits and scratch"] = held + max(loss, backward + sharded.in_flight, later)
    if footprint.device == "cpu" and rows * footprint.input_row < LARGEST_ON_HEAP:
        parts["holes in the heap"] = int(HEAP_HOLES * (rows * kept + backward * bool(recomputed)))
    return parts


def peak(footprint: Footprint, plan: Plan, seq_len: int) -> int:
    return sum(memory_by_part(footprint, plan, seq_len).values())


def candidates(footprint: Footprint, train: TrainConfig, world_size: int) -> Iterator[Plan]:
    """Every plan that the config leaves open, fastest first."""
    sizes, rows = SIZES[footprint.device], math.ceil(train.global_batch / world_size)
    if train.bitwise:  # Both round, so they must not depend on the machine. Eight micro-batches keep eight ranks busy.
        constant = max(1, min(BITWISE_TOKENS // train.seq_len, train.global_batch // 8))
        micro_batches, chunks = [constant if train.micro_batch == "auto" else train.micro_batch], [BITWISE_CHUNK]
    elif train.micro_batch == "auto":
        micro_batches, chunks = even_sizes(rows, max(1, sizes.enough // train.seq_len)), list(sizes.chunks)
    else:
        micro_batches, chunks = [min(train.micro_batch, rows)], list(sizes.chunks)
    if train.loss_chunk != "auto":
        chunks = [train.loss_chunk]
    asked, recomputed = train.activation_checkpointing, list(range(footprint.layers + 1))
    if asked != "auto":
        recomputed = [footprint.layers if asked is True else min(asked, footprint.layers)]
    efficient = [size for size in micro_batches if size * train.seq_len >= sizes.too_small] or micro_batches[:1]

    plain = [(size, recomputed[0], chunk) for size in efficient for chunk in chunks[:2]]
    recomputing = [(efficient[-1], blocks, chunks[:2][-1]) for blocks in recomputed]
    slow = [(size, blocks, chunks[-1]) for size in micro_batches[len(efficient) - 1 :] for blocks in recomputed]
    tiers = [plain, recomputing, slow]
    choices = [(*choice, shard) for tier, shard in _by_speed(footprint.groups) for choice in tiers[tier]]
    for size, blocks, chunk, shard in dict.fromkeys(choices):
        count = (
            math.ceil(math.ceil(train.global_batch / size) / world_size) if train.bitwise else math.ceil(rows / size)
        )
        yield Plan(size, count, blocks, chunk, shard)


def _by_speed(groups: Groups) -> list[tuple[int, int]]:
    """Each tier of plans (plain, recomputing, slow) with each size of shard group, fastest first.

    Inside a node, a GPU's gathers hide behind its work, which beats recomputing. Across nodes they may not.
    """
    pairs = [(tier, shard) for shard in groups.sizes for tier in range(3)]
    if groups.last_resort:
        return pairs

    def cost(pair: tuple[int, int]) -> tuple[bool, bool, int, int]:
        tier, shard = pair
        # Once it must recompute, a sharded run has fewer blocks to redo than DDP.
        return tier == 2, shard > groups.in_node, tier, -shard if tier and shard <= groups.in_node else shard

    return sorted(pairs, key=cost)


def even_sizes(rows: int, largest: int) -> list[int]:
    """Micro-batch sizes that split `rows` about evenly, largest first."""
    return sorted({math.ceil(rows / math.ceil(rows / size)) for size in range(1, min(largest, rows) + 1)}, reverse=True)


def smaller(footprint: Footprint, train: TrainConfig, world_size: int, failed: Plan) -> Plan | None:
    """After memory ran out: a plan that needs half as much beyond the fixed parts, or else the smallest."""
    fixed, was = sum(footprint.fixed_under(failed).values()), peak(footprint, failed, train.seq_len)
    peaks = {plan: peak(footprint, plan, train.seq_len) for plan in candidates(footprint, train, world_size)}
    halved = (plan for plan, needed in peaks.items() if needed <= (fixed + was) // 2)
    plan = next(halved, None) or min(peaks, key=peaks.__getitem__)
    return plan if peaks[plan] < was - MIB else None
