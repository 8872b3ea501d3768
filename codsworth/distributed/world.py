"""What connect() gives: the ranks of a job with their collectives, and tasks, roles and ports on top of those."""

import itertools
import socket
from collections.abc import Callable
from queue import Queue

import torch.distributed as dist

from codsworth.distributed import dispatch, roles
from codsworth.distributed.dispatch import Counter, Id, Item, Result, Tasks, Value
from codsworth.distributed.ranks import Ranks
from codsworth.distributed.roster import Member
from codsworth.distributed.watchdog import Watchdog


class World(Ranks):
    STOP = dispatch.STOP

    def __init__(
        self,
        rank: int,
        roster: list[Member],
        cores: int,
        watchdog: Watchdog,
        store: dist.Store | None = None,
        group: dist.ProcessGroup | None = None,
    ) -> None:
        super().__init__(rank, roster, cores, watchdog, group)
        self._store = dist.HashStore() if store is None else store
        self._task_numbers = itertools.count()
        self._reserved: list[socket.socket] = []

    def dispatch(
        self,
        work: Callable[[Id, Item], Value],
        tasks: Tasks[Id, Item] | None = None,
        results: Queue[Result[Id, Value]] | None = None,
        main_works: bool = True,
    ) -> list[Result[Id, Value]]:
        """Serve rank 0's tasks on all ranks, until they end or world.STOP comes. Every rank must call this.

        A task is a pair (id, items). Ranks take items as they become free, and call work(id, item). Rank 0 returns one
        result for each task, and puts it on `results` as soon as it is ready.
        """
        return dispatch.serve(self, self._new_counter, work, tasks, results, main_works)

    def split_roles(self) -> roles.Role:
        """Make rank 0 the scheduler and the others workers. Every rank must call this."""
        return roles.split(self)

    def reserve_ports(self, **counts: int) -> dict[str, list[roles.Endpoint]]:
        """Hold free ports under names, as in reserve_ports(data=2), and learn every rank's. All must call this."""
        endpoints = roles.reserve(self, counts)
        self._reserved += [endpoint.socket for named in endpoints.values() for endpoint in named if endpoint.socket]
        return endpoints

    def release_ports(self) -> None:
        while self._reserved:
            self._reserved.pop().close()

    def _new_counter(self) -> Counter:
        key = f"dispatch/{next(self._task_numbers)}"
        return lambda amount: self._store.add(key, amount) - amount
