"""For jobs that are more than data-parallel: a scheduler with workers, and ports for their servers."""

from dataclasses import dataclass, field, replace
from datetime import timedelta
from socket import socket as Socket
from typing import Literal

import torch.distributed as dist

from codsworth.distributed.ranks import Ranks

# The watchdog ends a stuck job and can name the cause, so torch's own timeouts must never fire first.
FOREVER = timedelta(days=20)


@dataclass(frozen=True)
class Role:
    name: Literal["scheduler", "worker"]
    index: int
    count: int
    group: dist.ProcessGroup | None  # of this role's ranks; None in a world of one

    def barrier(self) -> None:
        if self.count > 1:
            dist.barrier(self.group)


@dataclass(frozen=True)
class Endpoint:
    rank: int
    address: str
    port: int
    # On the rank that holds it: the bound socket. Call listen() on it, or close it just before a server binds the port.
    socket: Socket | None = field(default=None, compare=False)


def split(ranks: Ranks) -> Role:
    if ranks.world_size == 1:
        return Role("scheduler", 0, 1, None)
    ranks.barrier()
    scheduler = dist.new_group([0], FOREVER)
    workers = dist.new_group(list(range(1, ranks.world_size)), FOREVER)
    if ranks.is_main:
        return Role("scheduler", 0, 1, scheduler)
    return Role("worker", ranks.rank - 1, ranks.world_size - 1, workers)


def reserve(ranks: Ranks, counts: dict[str, int]) -> dict[str, list[Endpoint]]:
    own, sockets = [], {}
    for name, count in counts.items():
        for _ in range(count):
            held = Socket()
            held.bind(("", 0))
            endpoint = Endpoint(ranks.rank, ranks.roster[ranks.rank].address, held.getsockname()[1])
            own.append((name, endpoint))
            sockets[endpoint] = held
    endpoints: dict[str, list[Endpoint]] = {}
    for share in ranks.gather(own):
        for name, endpoint in share:
            endpoints.setdefault(name, []).append(replace(endpoint, socket=sockets.get(endpoint)))
    return endpoints
