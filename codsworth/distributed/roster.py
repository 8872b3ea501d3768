"""Who is in the job: what each rank says of itself on arrival, and the node and device that follow from it."""

import itertools
import math
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass

from codsworth.distributed.launch import LOOPBACK
from codsworth.errors import UserError


@dataclass(frozen=True)
class Arrival:
    node: str  # equal for the ranks of one node
    host: str
    local_rank: int | None = None  # None where the launcher doesn't say
    cpus: Sequence[int] = ()
    device_type: str = "cpu"
    gpus: Sequence[str] = ()  # the ids of the CUDA devices that it sees
    problem: str | None = None  # why it cannot use the device that it should
    store_port: int = 0  # of torch's store, on rank 0
    address: str = LOOPBACK  # as rank 0 sees it


@dataclass(frozen=True)
class Member:
    rank: int
    node_rank: int
    local_rank: int
    host: str
    address: str
    device: str


def make_roster(arrivals: Sequence[Arrival]) -> list[Member]:
    if problems := [arrival.problem for arrival in arrivals if arrival.problem]:
        raise UserError(problems[0])
    roster: list[Member] = []
    nodes: dict[tuple[str, int], int] = {}
    seen: Counter[tuple[object, ...]] = Counter()

    def earlier(*key: object) -> int:
        """How many ranks before this one had the same key."""
        seen[key] += 1
        return seen[key] - 1

    for rank, arrival in enumerate(arrivals):
        local_rank = earlier("ranks", arrival.node) if arrival.local_rank is None else arrival.local_rank
        # A local rank that comes again belongs to another node of the same name, as containers may have.
        node_rank = nodes.setdefault((arrival.node, earlier("slot", arrival.node, local_rank)), len(nodes))
        device = arrival.device_type
        if gpus := arrival.gpus:
            # Slurm may show each task only its own GPUs, so count among the ranks that see the same ones.
            index = earlier("gpus", *gpus)
            if index >= len(gpus):
                raise UserError(f"{arrival.host} has more ranks than its {len(gpus)} GPUs. Start one rank per GPU.")
            device = f"cuda:{index}"
        roster.append(Member(rank, node_rank, local_rank, arrival.host, arrival.address, device))
    if len({member.device == "cpu" for member in roster}) > 1:
        without = next(member for member in roster if member.device == "cpu")
        raise UserError(f"rank {without.rank} on {without.host} sees no GPU, and others do. Check that node's driver.")
    return roster


def neighbours_on_a_node(roster: Sequence[Member]) -> int:
    """The largest n such that each n ranks in a row, counted from rank 0, share a node."""
    return math.gcd(*(len(list(run)) for _, run in itertools.groupby(member.node_rank for member in roster)))


def name_ranks(ranks: Sequence[int]) -> str:
    return ", ".join(f"rank {rank}" for rank in ranks[:8]) + (f" and {len(ranks) - 8} more" if len(ranks) > 8 else "")
