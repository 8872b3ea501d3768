"""For jobs that are more than data-parallel: a scheduler with workers, and ports for their servers."""

import socket
from dataclasses import dataclass, field, replace
from datetime import timedelta
from typing import TYPE_CHECKING, Any, Literal

import torch.distributed as dist

if TYPE_CHECKING:
    from codsworth.cluster.world import World

# The watchdog ends a stuck job and can name the cause, so torch's own timeouts must never fire first.
FOREVER = timedelta(days=20)


@dataclass(frozen=True)
class Role:
    name: Literal["scheduler", "worker"]
    index: int
    count: int
    group: Any  # the torch.distributed group of this role's ranks; None in a world of one

    def barrier(self) -> None:
        if self.count > 1:
            dist.barrier(self.group)


@dataclass(frozen=True)
class Endpoint:
    rank: int
    address: str
    port: int
    # On the rank that holds it: the bound socket. Call listen() on it, or close it just before a server binds the port.
    socket: Any = field(default=None, compare=False)


def split(world: "World") -> Role:
    if world.world_size == 1:
        return Role("scheduler", 0, 1, None)
    world.barrier()
    scheduler, workers = (dist.new_group(ranks, FOREVER) for ranks in ([0], list(range(1, world.world_size))))
    if world.is_main:
        return Role("scheduler", 0, 1, scheduler)
    return Role("worker", world.rank - 1, world.world_size - 1, workers)


def reserve(world: "World", counts: dict[str, int]) -> dict[str, list[Endpoint]]:
    own, sockets = [], {}
    for name, count in counts.items():
        for _ in range(count):
            held = socket.socket()
            held.bind(("", 0))
            world._held.append(held)
            endpoint = Endpoint(world.rank, world.roster[world.rank].address, held.getsockname()[1])
            own.append((name, endpoint))
            sockets[endpoint] = held
    endpoints: dict[str, list[Endpoint]] = {}
    for share in world.gather(own):
        for name, endpoint in share:
            endpoints.setdefault(name, []).append(replace(endpoint, socket=sockets.get(endpoint)))
    return endpoints
