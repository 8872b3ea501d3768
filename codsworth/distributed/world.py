"""The ranks of one job: joining it, and passing Python objects among them. One process is a job of one rank."""

import itertools
import os
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from datetime import timedelta
from pathlib import Path
from typing import Any, ClassVar, TypeVar

import torch
import torch.distributed as dist

from codsworth.config.keys import checked
from codsworth.config.schema import DistConfig
from codsworth.distributed import devices, signals
from codsworth.distributed.dispatch import STOP, dispatch, reserve_ports, split_roles
from codsworth.distributed.heartbeat import Heartbeat, within
from codsworth.distributed.launch import LOOPBACK, Launch, detect, requested_threads
from codsworth.distributed.rendezvous import Rendezvous, interfaces
from codsworth.errors import CodsworthError, UserError, explaining_disk_errors

T = TypeVar("T")
TIMEOUT = 600.0
FILE_TIMEOUT = 3600.0  # Ranks that share only a filesystem may be started far apart.


class World:
    STOP = STOP
    dispatch = dispatch
    split_roles = split_roles
    reserve_ports = reserve_ports
    current: ClassVar["World | None"] = None

    def __init__(self, launch: Launch, infos: list[devices.RankInfo], store: dist.Store, heartbeat: Heartbeat) -> None:
        self.rank = launch.rank
        self.world_size = launch.world_size
        self.is_main = launch.rank == 0
        self.roster = devices.make_roster(infos)
        me = self.roster[self.rank]
        self.local_rank = me.local_rank
        self.node_rank = me.node_rank
        self.device = torch.device(me.device)
        self.ranks_on_host = sum(member.host == me.host for member in self.roster)
        self.cores = devices.cores_for(launch, infos)
        self.backend: str = dist.get_default_backend_for_device(self.device)
        # For every process group. The heartbeat acts sooner, unless a rank is busy and yet never reaches a collective.
        self.timeout = max(timedelta(seconds=heartbeat.timeout), dist.default_pg_timeout)
        self.store = store
        self.heartbeat = heartbeat
        self.on_exit = ExitStack()
        self.task_numbers = itertools.count()
        self._control: dist.ProcessGroup | None = None

    def init_process_groups(self) -> None:
        # Left alone, gloo binds to whatever the hostname resolves to, often 127.0.1.1, and NCCL to the first interface
        # that it finds, which may lead nowhere. Over InfiniBand, NCCL uses this one only to set up.
        if interface := interfaces().get(self.roster[self.rank].address):
            os.environ.setdefault("GLOO_SOCKET_IFNAME", interface)
            os.environ.setdefault("NCCL_SOCKET_IFNAME", f"={interface}")
        self.store.set_timeout(dist.default_pg_timeout)
        if not dist.is_initialized():
            dist.init_process_group(
                self.backend,
                store=dist.PrefixStore("torch", self.store),
                rank=self.rank,
                world_size=self.world_size,
                timeout=self.timeout,
                device_id=None if self.device.index is None else self.device,
            )
        # Python objects go over gloo, so that they never stall a GPU. on_main() waits here for as long as it takes.
        self._control = dist.new_group(backend="gloo", timeout=timedelta(days=20))
        self.heartbeat.groups = [dist.group.WORLD, self._control]

    def barrier(self) -> None:
        self.sum([0])

    def sum(self, numbers: Sequence[int]) -> list[int]:
        """Sum 64-bit integers over the ranks: exact, and so the same in any order."""
        if self.world_size == 1:
            return [int(number) for number in numbers]
        total = torch.tensor(numbers, dtype=torch.int64)
        dist.all_reduce(total, group=self._control)
        return total.tolist()

    def gather(self, value: T) -> list[T]:
        """Every rank's value, in rank order, on every rank."""
        values = [value] * self.world_size
        if self.world_size > 1:
            dist.all_gather_object(values, value, self._control)
        return values

    def broadcast(self, value: T | None = None) -> T:
        """Rank 0's value, on every rank."""
        box: list[Any] = [value]
        if self.world_size > 1:
            dist.broadcast_object_list(box, 0, self._control)
        return box[0]

    def on_main(self, work: Callable[..., T], *arguments: object) -> T:
        """Do something on rank 0 alone, however long it takes, and give every rank the result."""
        if not self.is_main:
            return self.broadcast()
        with self.idle():
            result = work(*arguments)
        return self.broadcast(result)

    @contextmanager
    def idle(self) -> Iterator[None]:
        """Mark work or a wait, with no collective in it, that may outlast the timeout.

        Inside our own commands it must still compute, write or poll, so that a hung filesystem is noticed.
        """
        before = self.heartbeat.idle
        self.heartbeat.idle = True
        try:
            yield
        finally:
            self.heartbeat.idle = before

    def progress(self) -> None:
        """Report progress from a loop that spends nearly all its time on one line."""
        self.heartbeat.ticks += 1


@contextmanager
def connect(
    *,
    rank: int | None = None,
    world_size: int | None = None,
    address: str | None = None,
    port: int | None = None,
    rendezvous: str = "auto",
    file: str | Path | None = None,
    timeout: float | None = None,
    device: str = "auto",
) -> Iterator[World]:
    """Join the job under any launcher, or as the given rank. An error on any rank ends all ranks.

    Args:
        rendezvous: "tcp", "file", or "auto", which is tcp where rank 0's address is known and no file is given.
        file: Where the rendezvous file goes, on a filesystem that all ranks share.
        timeout: Seconds that a rank may take to arrive, or that the job may go without progress.
        device: "auto" for CUDA where there is a GPU, "cpu", or "mps" for Apple's GPU.
    """
    if World.current:
        yield World.current
        return
    checked("dist.device", device)
    checked("dist.rendezvous", rendezvous)
    launch = detect() if rank is None and world_size is None else Launch("explicit", rank, world_size)  # type: ignore[arg-type]
    if launch.rank not in range(launch.world_size or 0):
        raise UserError(f"Rank {launch.rank} is outside a world of {launch.world_size}. Give both, and count from 0.")
    if port:
        launch = replace(launch, port=port, address=launch.address or LOOPBACK, agent_store=False)
    if address:
        launch = replace(launch, address=address, listens=None)
    path = None
    if rendezvous == "file" or (rendezvous == "auto" and (file or not launch.address)):
        path = Path(file or ".rendezvous")
        path = path / "rendezvous" if path.is_dir() else path
    elif not launch.address and launch.world_size > 1:
        raise UserError("A tcp rendezvous needs rank 0's address. Set MASTER_ADDR, or use dist.rendezvous=file.")

    infos = [devices.describe_rank(launch, device)]
    store: dist.Store = dist.HashStore()
    heartbeat_store = store
    if launch.world_size > 1:
        seconds = timeout or (FILE_TIMEOUT if path else TIMEOUT)
        try:
            store, infos = within(2 * seconds + 3, Rendezvous(launch, path, seconds).join, infos[0])
        except TimeoutError:
            raise CodsworthError("The rendezvous stalled past dist.timeout. Check the filesystem.") from None
        heartbeat_store = dist.TCPStore(store.host, store.port)  # A client serves one call at a time.
    heartbeat = Heartbeat(heartbeat_store, launch.rank, [info.host for info in infos], timeout or TIMEOUT)
    owns_group = launch.world_size > 1 and not dist.is_initialized()
    clean_exit = None
    try:
        World.current = world = World(launch, infos, store, heartbeat)
        torch.set_num_threads(requested_threads() or world.cores)
        devices.set_device(world.device)
        if launch.world_size > 1:
            world.init_process_groups()
        try:
            with world.on_exit:
                yield world
        except SystemExit as stop:
            if stop.code:
                raise
            clean_exit = stop
        world.barrier()
        heartbeat.groups = []
        if owns_group:
            dist.destroy_process_group()
    except BaseException as error:
        verdict = heartbeat.stop(error)
        if verdict and verdict.raised_on != launch.rank:
            raise SystemExit(verdict.exit_code) from None  # The cause is reported once, where it arose.
        raise
    finally:
        World.current = None
    heartbeat.stop()
    if clean_exit:
        raise clean_exit


@contextmanager
def init_distributed(settings: DistConfig, folder: Path, device: str | None = None) -> Iterator[World]:
    """connect() for our own commands: as the dist keys ask, with signals caught, and with a limit on every wait.

    Any rendezvous file goes in `folder`. Inside another command, or a user's connect(), this gives that world.
    """
    by_file = settings.rendezvous == "file" or not detect().address
    with (
        signals.caught(),
        connect(
            rendezvous=settings.rendezvous,
            file=settings.file or (folder / "rendezvous" if by_file else None),
            timeout=settings.timeout,
            device=device or settings.device,
        ) as world,
        explaining_disk_errors(),
    ):
        before = world.heartbeat.strict
        world.heartbeat.strict = True
        try:
            yield world
        finally:
            world.heartbeat.strict = before
