"""The ways in which a rank may work through its part of a batch, fastest first, and the rule that picks one.

These are pure functions, with no device in sight. The command `codsworth plan` is tools/estimate.py.
"""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from codsworth.config.checks import format_size
from codsworth.config.schema import TrainConfig
from codsworth.errors import UserError
from codsworth.tuning.memory import Budget


@dataclass(frozen=True)
class Plan:
    micro_batch: int
    accumulation: int  # micro-batches on the busiest rank
    activation_checkpointing: int = 0  # blocks that run again in the backward pass
    loss_chunk: int = 0  # tokens whose logits exist at once
    shard: int = 1  # ranks that split one copy of the weights; 1 is DDP

    def __str__(self) -> str:
        sharded = f", sharded over {self.shard} ranks" if self.shard > 1 else ""
        return (
            f"micro-batch {self.micro_batch}, accumulation {self.accumulation}, "
            f"{self.activation_checkpointing} blocks checkpointed, loss chunk {self.loss_chunk}{sharded}"
        )


class Sizes(NamedTuple):
    """In tokens."""

    enough: int  # A larger micro-batch is no faster.
    too_small: int  # A smaller micro-batch costs more than activation checkpointing does.
    loss_chunks: tuple[int, ...]  # fastest first; the last is a last resort


# `python -m bench.memory plans` times the CPU's choice against its neighbours. The GPU's figures are only reasoned.
CPU_SIZES = Sizes(1024, 1, (512, 256, 64))
GPU_SIZES = Sizes(65536, 4096, (8192, 2048, 512))
BITWISE_TOKENS = 2048
BITWISE_LOSS_CHUNK = 512


class ShardSizes(NamedTuple):
    """The sizes of shard group that a run may have. 1 is DDP."""

    sizes: tuple[int, ...] = (1,)  # in order of preference
    in_node: int = 1  # the largest that stays inside a node
    last_resort: bool = True  # Shard only where DDP does not fit at all.


def shard_sizes(train: TrainConfig, world_size: int, node_size: int, last_resort: bool = True) -> ShardSizes:
    """A smaller group than a whole node's would send about as much and hold more, so `auto` offers none."""
    if train.shard != "auto":
        size = world_size if train.shard is True else max(1, train.shard)
        if world_size % size:
            raise UserError(
                f"train.shard={size} does not divide the number of ranks, {world_size}. "
                "Use a size that does, or train.shard=true for all ranks."
            )
        return ShardSizes((size,), size)
    if train.bitwise:
        return ShardSizes()
    divisors = [size for size in range(1, world_size + 1) if world_size % size == 0]
    in_node = max(size for size in divisors if node_size % size == 0)
    return ShardSizes((1, *(size for size in divisors[1:] if size % in_node == 0)), in_node, last_resort)


def candidates(train: TrainConfig, layers: int, gpu: bool, shards: ShardSizes, world_size: int) -> Iterator[Plan]:
    """Every plan that the config leaves open, fastest first."""
    sizes = GPU_SIZES if gpu else CPU_SIZES
    per_rank = math.ceil(train.global_batch / world_size)
    chunks = sizes.loss_chunks
    if train.bitwise:  # Both round, so they must not depend on the machine. Eight micro-batches keep eight ranks busy.
        constant = max(1, min(BITWISE_TOKENS // train.seq_len, train.global_batch // 8))
        micro_batches = [constant if train.micro_batch == "auto" else train.micro_batch]
        chunks = (BITWISE_LOSS_CHUNK,)
    elif train.micro_batch == "auto":  # those that split the rank's sequences about evenly
        tried = range(1, min(max(1, sizes.enough // train.seq_len), per_rank) + 1)
        micro_batches = sorted({math.ceil(per_rank / math.ceil(per_rank / size)) for size in tried}, reverse=True)
    else:
        micro_batches = [min(train.micro_batch, per_rank)]
    if train.loss_chunk != "auto":
        chunks = (train.loss_chunk,)
    asked = train.activation_checkpointing
    checkpointed = list(range(layers + 1))
    if asked != "auto":
        checkpointed = [layers if asked is True else min(asked, layers)]
    efficient = [size for size in micro_batches if size * train.seq_len >= sizes.too_small] or micro_batches[:1]

    tiers = [
        [(size, checkpointed[0], chunk) for size in efficient for chunk in chunks[:2]],
        [(efficient[-1], blocks, chunks[:2][-1]) for blocks in checkpointed],
        [(size, blocks, chunks[-1]) for size in micro_batches[len(efficient) - 1 :] for blocks in checkpointed],
    ]

    def cost(pair: tuple[int, int]) -> tuple[bool, bool, int, int]:
        """Inside a node, a GPU's all-gathers hide behind its work, and beat recomputing. Across nodes they may not."""
        tier, shard = pair
        # Once it must recompute, a sharded run has fewer blocks to redo than DDP.
        return tier == 2, shard > shards.in_node, tier, -shard if tier and shard <= shards.in_node else shard

    order = [(tier, shard) for shard in shards.sizes for tier in range(len(tiers))]
    if not shards.last_resort:
        order.sort(key=cost)
    for size, blocks, chunk, shard in dict.fromkeys((*one, shard) for tier, shard in order for one in tiers[tier]):
        yield Plan(size, math.ceil(per_rank / size), blocks, chunk, shard)


@dataclass
class Estimate:
    """One rank's view of the candidates."""

    needs: dict[Plan, dict[str, int]]  # fastest first, each with its bytes by part
    budget: Budget
    remedies: str  # what to try if nothing fits
    saved: Plan | None = None  # an earlier launch's plan that still fits, which keeps a resume exact

    def total(self, plan: Plan) -> int:
        return sum(self.needs[plan].values())

    def fits(self, plan: Plan) -> bool:
        return plan == self.saved or (plan in self.needs and self.total(plan) <= self.budget.room)


def choose(estimates: Sequence[Estimate]) -> tuple[Plan, Estimate]:
    """The first plan that fits on every rank, and the estimate of the rank with the least room."""
    tightest = min(estimates, key=lambda estimate: estimate.budget.room - min(map(estimate.total, estimate.needs)))
    for plan in filter(None, [tightest.saved, *tightest.needs]):
        if all(estimate.fits(plan) for estimate in estimates):
            return plan, tightest
    smallest = min(tightest.needs, key=tightest.total)
    parts = ", ".join(f"{name} {format_size(size)}" for name, size in tightest.needs[smallest].items())
    raise UserError(
        f"Nothing fits. The smallest plan needs {format_size(tightest.total(smallest))} on each rank ({parts}), and "
        f"{tightest.budget.limit} leaves {format_size(max(tightest.budget.room, 0))}. "
        f"Try {tightest.remedies}, a smaller model or more memory."
    )
