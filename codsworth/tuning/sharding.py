"""What the tuner must know of sharding: which groups are possible, what a rank then holds, and what it sends."""

from dataclasses import dataclass

from codsworth.config.schema import TrainConfig
from codsworth.errors import UserError


@dataclass(frozen=True)
class Groups:
    """The sizes of shard group that a run may have. 1 is DDP."""

    sizes: tuple[int, ...] = (1,)  # in order of preference
    in_node: int = 1  # the largest that stays inside a node
    last_resort: bool = True  # Shard only where DDP does not fit at all.


def possible_groups(train: TrainConfig, world_size: int, node_size: int, last_resort: bool = True) -> Groups:
    """A smaller group than a whole node's would send about as much and hold more, so `auto` offers none."""
    if train.shard != "auto":
        size = world_size if train.shard is True else max(1, train.shard)
        if world_size % size:
            raise UserError(
                f"train.shard={size} does not divide the number of ranks, {world_size}. "
                "Use a size that does, or train.shard=true for all ranks."
            )
        return Groups((size,), size)
    if train.bitwise:
        return Groups()
    divisors = [size for size in range(1, world_size + 1) if world_size % size == 0]
    in_node = max(size for size in divisors if node_size % size == 0)
    return Groups((1, *(size for size in divisors[1:] if size % in_node == 0)), in_node, last_resort)


@dataclass(frozen=True)
class Weights:
    """In bytes of fp32."""

    whole: int
    block: int  # the largest
    outer: int  # outside the blocks: the embedding and the head
    muon: int  # those that Muon updates
    muon_stack: int  # the most that it orthogonalises at once
    gathered: float  # A block's weights travel at this share of their size,
    reduced: float  # gradients at this,
    updates: float  # and Muon's updates at this.


def traffic(weights: Weights, shard: int, accumulation: int, world_size: int) -> int:
    """Bytes that a rank sends in a step. Gathering or scattering among n ranks sends (n - 1) / n of the whole."""
    replicas, muon = world_size // shard, weights.muon * weights.updates
    between_replicas = 2 * (replicas - 1) / replicas * weights.whole / shard * weights.reduced
    from_owners = muon / shard * (world_size - 1) / world_size
    to_owners = muon / world_size * (shard - 1) / shard
    gathers = 2 * (weights.whole - weights.outer) * weights.gathered + weights.outer
    each_micro_batch = (shard - 1) / shard * (gathers + weights.whole * weights.reduced)
    return int(accumulation * each_micro_batch + between_replicas + from_owners + to_owners)
