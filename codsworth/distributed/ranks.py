"""The ranks of one job, and how they exchange Python objects. One process is a job of one rank."""

import pickle
import warnings
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from datetime import timedelta
from typing import TypeVar, cast

import torch
import torch.distributed as dist

from codsworth.distributed.roster import Member
from codsworth.distributed.watchdog import Watchdog

T = TypeVar("T")
CHUNK_BYTES = 1 << 28


class Ranks:
    """The part of `World` that tasks and roles are built on."""

    def __init__(
        self, rank: int, roster: list[Member], cores: int, watchdog: Watchdog, group: dist.ProcessGroup | None = None
    ) -> None:
        me = roster[rank]
        self.rank: int = rank
        self.roster: list[Member] = roster
        self.cores: int = cores  # this rank's share of its host
        self.world_size: int = len(roster)
        self.is_main: bool = rank == 0
        self.local_rank: int = me.local_rank
        self.node_rank: int = me.node_rank
        self.ranks_on_host: int = sum(member.host == me.host for member in roster)
        self.device: torch.device = torch.device(me.device)
        self.backend: str = dist.get_default_backend_for_device(self.device)
        self.watchdog = watchdog
        self.hang_seconds = watchdog.timeout
        self.timeout = max(timedelta(seconds=watchdog.timeout), dist.default_pg_timeout)  # for process groups
        self._group = group  # always gloo, so that control traffic never stalls a GPU

    def barrier(self) -> None:
        self.sum([0])

    def broadcast(self, value: T | None = None) -> T:
        """Rank 0's value, on every rank. Any picklable object of any size will do, None too."""
        if self.world_size == 1:
            return cast(T, value)
        self.note_collective()
        payload = pickle.dumps(value, protocol=5) if self.is_main else b""
        length = torch.tensor(len(payload), dtype=torch.int64)
        dist.broadcast(length, 0, self._group)
        if self.is_main:
            with warnings.catch_warnings():
                warnings.simplefilter("ignore")  # The buffer is read-only, and only read.
                buffer = torch.frombuffer(payload, dtype=torch.uint8)
        else:
            buffer = torch.empty(int(length), dtype=torch.uint8)
        for chunk in buffer.split(CHUNK_BYTES):
            dist.broadcast(chunk, 0, self._group)
            self.progress()
        return cast(T, value if self.is_main else pickle.loads(buffer.numpy().data))

    def gather(self, value: T) -> list[T]:
        """Every rank's value, in rank order, on every rank."""
        if self.world_size == 1:
            return [value]
        self.note_collective()
        values = [value] * self.world_size
        dist.all_gather_object(values, value, self._group)
        return values

    def sum(self, numbers: Sequence[int]) -> list[int]:
        """Sum 64-bit integers over the ranks: exact, and so the same in any order."""
        if self.world_size == 1:
            return [int(number) for number in numbers]
        self.note_collective()
        total = torch.tensor(numbers, dtype=torch.int64)
        dist.all_reduce(total, group=self._group)
        return total.tolist()

    def on_main(self, work: Callable[[], T]) -> T:
        """Do something on rank 0 alone, however long it takes, and share the result."""
        if not self.is_main:
            return self.broadcast()
        with self.idle():
            result = work()
        return self.broadcast(result)

    def idle(self) -> AbstractContextManager[None]:
        """Mark a wait that may honestly outlast the timeout. In Codsworth's own commands it must show signs of life."""
        return self.watchdog.working_alone()

    def progress(self) -> None:
        """Report progress from a loop that spends nearly all its time on one line."""
        self.watchdog.ticks += 1

    def note_collective(self) -> None:
        """Note that this rank is about to wait for the others."""
        self.watchdog.syncs += 1
