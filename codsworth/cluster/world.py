"""The ranks of one job, and how they exchange Python objects. One process is a world of size one."""

import pickle
import queue
import socket
import warnings
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any, TypeVar

import torch
import torch.distributed as dist

from codsworth.cluster import dispatch, roles
from codsworth.cluster.watchdog import Watchdog

T = TypeVar("T")
CHUNK_BYTES = 1 << 28


@dataclass(frozen=True)
class Member:
    rank: int
    node_rank: int
    local_rank: int
    host: str
    address: str
    device: str


@dataclass
class World:
    """What connect() gives. Names with an underscore are for this package alone, and the others are public."""

    rank: int
    roster: list[Member]
    cores: int  # this rank's share of its host
    _watchdog: Watchdog
    _store: Any = None
    _group: Any = None  # always gloo, so that control traffic never stalls a GPU
    _held: list[socket.socket] = field(default_factory=list)
    _rounds: int = 0

    STOP = dispatch.STOP

    def __post_init__(self) -> None:
        me = self.roster[self.rank]
        self.world_size, self.is_main = len(self.roster), self.rank == 0
        self.local_rank, self.node_rank, self.device = me.local_rank, me.node_rank, torch.device(me.device)
        self.ranks_on_host = sum(member.host == me.host for member in self.roster)
        self.backend = "nccl" if self.device.type == "cuda" else "gloo"

    def barrier(self) -> None:
        self.sum([0])

    def broadcast(self, value: Any = None) -> Any:
        """Rank 0's value, on every rank. Any picklable object of any size will do, None too."""
        if self.world_size == 1:
            return value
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
        return value if self.is_main else pickle.loads(buffer.numpy().data)

    def gather(self, value: T) -> list[T]:
        """Every rank's value, in rank order, on every rank."""
        if self.world_size == 1:
            return [value]
        self.note_collective()
        values: list[Any] = [None] * self.world_size
        dist.all_gather_object(values, value, self._group)
        return values

    def dispatch(
        self,
        work: Callable[[Any, Any], Any],
        tasks: "Iterable[Any] | queue.Queue | None" = None,
        results: "queue.Queue | None" = None,
        main_works: bool = True,
    ) -> list[dispatch.Result]:
        """Serve rank 0's tasks on all ranks, until they end or world.STOP comes. Every rank must call this.

        A task is a pair (id, items). Ranks take items as they become free, and call work(id, item). Rank 0 returns one
        result for each task, and puts it on `results` as soon as it is ready.
        """
        return dispatch.serve(self, work, tasks, results, main_works)

    def split_roles(self) -> roles.Role:
        """Make rank 0 the scheduler and the others workers. Every rank must call this."""
        return roles.split(self)

    def reserve_ports(self, **counts: int) -> dict[str, list[roles.Endpoint]]:
        """Hold free ports under names, as in reserve_ports(data=2), and learn every rank's. All must call this."""
        return roles.reserve(self, counts)

    def progress(self) -> None:
        """Report progress from a loop that spends nearly all its time on one line."""
        self._watchdog.ticks += 1

    @contextmanager
    def idle(self) -> Iterator[None]:
        """Mark a wait that may honestly outlast the timeout."""
        self._watchdog.idling += 1
        try:
            yield
        finally:
            self._watchdog.idling -= 1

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

    def note_collective(self) -> None:
        """Note that this rank is about to wait for the others."""
        self._watchdog.syncs += 1
