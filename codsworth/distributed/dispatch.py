"""Beyond data parallelism: a scheduler that dispatches tasks to workers, and ports for their servers."""

import traceback
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from itertools import takewhile
from queue import Queue
from socket import socket as Socket
from typing import TYPE_CHECKING, Any, Generic, Literal, TypeVar

import torch.distributed as dist

from codsworth.distributed.rendezvous import interfaces

if TYPE_CHECKING:
    from codsworth.distributed.world import World


STOP = ...  # ends a stream of tasks. Unlike a new object, it is still itself after pickling.
T = TypeVar("T")


@dataclass(frozen=True)
class Result(Generic[T]):
    id: Any
    status: Literal["done", "failed"]
    value: list[T] | None = None  # what work returned for each item, in the items' order
    error: str | None = None  # the failing rank and its traceback


def dispatch(
    world: "World",
    work: Callable[[Any, Any], T],
    tasks: Any = None,
    results: Queue[Result[T]] | None = None,
    main_works: bool = True,
) -> list[Result[T]]:
    """Serve rank 0's tasks on all ranks, until they end or world.STOP comes. Every rank must call this.

    `tasks` is an iterable or a queue of (id, items). Ranks take items as they become free, and call work(id, item).
    Rank 0 returns one result for each task, and puts it on `results` as soon as it is ready.
    """
    given = iter(tasks.get, STOP) if hasattr(tasks, "put") else takewhile(lambda task: task is not STOP, tasks or ())
    feed = ((task_id, list(items)) for task_id, items in given)
    finished: list[Result[T]] = []
    works = main_works or not world.is_main or world.world_size == 1
    while task := world.on_main(next, feed, None):
        task_id, items = task
        taken, values, error = f"taken/{next(world.task_numbers)}", {}, None  # `taken` names a counter in the store.
        try:
            while works and (index := world.store.add(taken, 1) - 1) < len(items):
                values[index] = work(task_id, items[index])
                world.progress()
        except Exception:
            error = f"rank {world.rank}: {traceback.format_exc()}"
            world.store.add(taken, len(items))  # Leaves the others nothing to take.
        all_values, errors = zip(*world.gather((values, error)))
        if not world.is_main:
            continue
        if any(errors):
            finished.append(Result(task_id, "failed", error=next(filter(None, errors))))
        else:
            merged = {index: value for values in all_values for index, value in values.items()}
            finished.append(Result(task_id, "done", [merged[index] for index in range(len(items))]))
        if results is not None:
            results.put(finished[-1])
    return finished


@dataclass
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


def split_roles(world: "World") -> Role:
    """Make rank 0 the scheduler and the others workers. Every rank must call this."""
    if world.world_size == 1:
        return Role("scheduler", 0, 1, None)
    world.barrier()
    scheduler = dist.new_group([0], world.timeout)
    workers = dist.new_group(list(range(1, world.world_size)), world.timeout)
    if world.is_main:
        return Role("scheduler", 0, 1, scheduler)
    return Role("worker", world.rank - 1, world.world_size - 1, workers)


def reserve_ports(world: "World", **counts: int) -> dict[str, list[Endpoint]]:
    """Hold free ports under names, as in reserve_ports(data=2), and learn every rank's. All must call this."""
    sockets = {}
    address = world.roster[world.rank].address
    for name, count in counts.items():
        for _ in range(count):
            held = world.on_exit.enter_context(Socket())
            held.bind((address if address in interfaces() else "", 0))
            sockets[name, Endpoint(world.rank, address, held.getsockname()[1])] = held
    endpoints: dict[str, list[Endpoint]] = {}
    for of_one_rank in world.gather(list(sockets)):
        for name, endpoint in of_one_rank:
            endpoints.setdefault(name, []).append(replace(endpoint, socket=sockets.get((name, endpoint))))
    return endpoints
