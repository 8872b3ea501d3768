"""For jobs that are more than data-parallel: a scheduler with workers, and ports for their servers."""

from dataclasses import dataclass, field, replace
from socket import socket as Socket
from typing import TYPE_CHECKING, Literal

import torch.distributed as dist

if TYPE_CHECKING:
    from codsworth.distributed.world import World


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


def split(world: "World") -> Role:
    if world.world_size == 1:
        return Role("scheduler", 0, 1, None)
    world.barrier()
    scheduler = dist.new_group([0], world.timeout)
    workers = dist.new_group(list(range(1, world.world_size)), world.timeout)
    if world.is_main:
        return Role("scheduler", 0, 1, scheduler)
    return Role("worker", world.rank - 1, world.world_size - 1, workers)


def reserve_ports(world: "World", counts: dict[str, int]) -> dict[str, list[Endpoint]]:
    sockets = {}
    for name, count in counts.items():
        for _ in range(count):
            held = world.on_exit.enter_context(Socket())
            held.bind(("", 0))
            sockets[name, Endpoint(world.rank, world.roster[world.rank].address, held.getsockname()[1])] = held
    endpoints: dict[str, list[Endpoint]] = {}
    for of_one_rank in world.gather(list(sockets)):
        for name, endpoint in of_one_rank:
            endpoints.setdefault(name, []).append(replace(endpoint, socket=sockets.get((name, endpoint))))
    return endpoints
