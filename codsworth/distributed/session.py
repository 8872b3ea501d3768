"""Joining a job and leaving it: connect() for anyone's program, and init_distributed() for Codsworth's own commands."""

import os
import socket
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, closing, contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Literal, get_args

import torch
import torch.distributed as dist

from codsworth.config.schema import DistConfig
from codsworth.distributed import devices as hardware
from codsworth.distributed import signals
from codsworth.distributed.backstop import Backstop
from codsworth.distributed.launch import LOOPBACK, Launch, detect, requested_threads
from codsworth.distributed.link import Link
from codsworth.distributed.rendezvous import Meeting, interfaces
from codsworth.distributed.roles import FOREVER
from codsworth.distributed.roster import Arrival, Member, make_roster
from codsworth.distributed.watchdog import Watchdog
from codsworth.distributed.world import World
from codsworth.errors import UserError, explaining_disk_errors, first_line

Rendezvous = Literal["auto", "tcp", "file"]
Device = Literal["auto", "cpu", "mps"]

TIMEOUT = 600.0
FILE_TIMEOUT = 3600.0  # Ranks that share only a filesystem may be started far apart.
current: World | None = None


@contextmanager
def connect(
    *,
    rank: int | None = None,
    world_size: int | None = None,
    address: str | None = None,
    port: int | None = None,
    rendezvous: Rendezvous = "auto",
    file: str | Path | None = None,
    timeout: float | None = None,
    device: Device = "auto",
) -> Iterator[World]:
    """Join the job under any launcher, or as the given rank. An error on any rank ends all ranks.

    Args:
        rendezvous: "tcp", "file", or "auto", which is tcp where rank 0's address is known and no file is given.
        file: Where the rendezvous file goes, on a filesystem that all ranks share.
        timeout: Seconds that a rank may take to arrive, or go without progress.
        device: "auto" for CUDA where there is a GPU, "cpu", or "mps" for Apple's GPU.
    """
    if current:
        yield current
        return
    if device not in get_args(Device):
        raise UserError(f"device={device!r} must be auto, cpu or mps. auto is CUDA where there is a GPU.")
    launch = _override(detect(), rank, world_size, address, port)
    with _new_world(launch, _meeting_file(launch, rendezvous, file), timeout, device) as world:
        yield world


@contextmanager
def init_distributed(settings: DistConfig, folder: Path, device: Device | None = None) -> Iterator[World]:
    """connect() as the dist keys ask, with any rendezvous file in `folder`. In here, no wait is unlimited."""
    if current and current.watchdog.is_strict:  # One command runs another, and watches over both.
        yield current
        return
    launch = _override(detect())
    with ExitStack() as stack:
        stack.enter_context(signals.caught())
        backstop = stack.enter_context(_backstop(launch, settings.timeout or TIMEOUT))
        if world := current:  # The user's program has connected already, and goes on after this command.
            world.watchdog.be_strict(backstop.beat)
            stack.callback(world.watchdog.relax)
        else:
            by_file = settings.rendezvous == "file" or settings.file or not launch.address
            wanted_file = (settings.file or folder / "rendezvous") if by_file else None
            file = _meeting_file(launch, settings.rendezvous, wanted_file)
            world = stack.enter_context(
                _new_world(launch, file, settings.timeout, device or settings.device, backstop.beat)
            )
        with explaining_disk_errors():
            yield world


def _backstop(launch: Launch, timeout: float) -> AbstractContextManager[Backstop]:
    message = (
        f"error: rank {launch.rank} (on {socket.gethostname()}) stalled in one call, with no progress within "
        f"dist.timeout ({timeout:g} s), and is killed. Check the filesystem, or raise dist.timeout."
    )
    with signals.shielding_children():
        return closing(Backstop(timeout, message))


@contextmanager
def _new_world(
    launch: Launch, file: Path | None, timeout: float | None, device: Device, on_beat: Callable[[], None] | None = None
) -> Iterator[World]:
    """With `on_beat`, which it calls for as long as this rank is not frozen, the watchdog is strict."""
    global current
    arrivals, links, store = [hardware.describe_rank(launch, device)], dict[int, Link](), None
    if launch.world_size > 1:
        if launch.rank == 0:
            store = dist.TCPStore(LOOPBACK, 0, is_master=True, timeout=FOREVER, wait_for_workers=False)
            arrivals = [replace(arrivals[0], store_port=store.port)]
        meeting = Meeting(launch, file, timeout or (FILE_TIMEOUT if file else TIMEOUT), on_beat)
        arrivals, links = meeting.attend(arrivals[0])
    watchdog = Watchdog(launch.rank, [arrival.host for arrival in arrivals], links, timeout or TIMEOUT)
    if on_beat:
        watchdog.be_strict(on_beat)
    owns_group = launch.world_size > 1 and not dist.is_initialized()
    try:
        if launch.rank:
            store = dist.TCPStore(arrivals[0].address, arrivals[0].store_port, timeout=FOREVER)
        current = world = _set_up(launch, arrivals, watchdog, store, owns_group)
        try:
            yield world
        except SystemExit as stop:
            if not stop.code:
                _leave(world, owns_group)
            raise
        _leave(world, owns_group)
    except BaseException as error:
        if isinstance(error, SystemExit) and not error.code:
            raise
        verdict = watchdog.fail(first_line(error), getattr(error, "exit_code", 1))
        if verdict.raised_on != launch.rank:
            raise SystemExit(verdict.exit_code) from None  # The cause is reported once, where it arose.
        raise
    finally:
        if current:
            current.release_ports()
        for link in links.values():
            link.socket.close()
        current = None


def _override(
    launch: Launch,
    rank: int | None = None,
    world_size: int | None = None,
    address: str | None = None,
    port: int | None = None,
) -> Launch:
    if (rank is None) != (world_size is None):
        raise UserError("connect() needs both rank and world_size, or neither.")
    if rank is not None and world_size is not None:
        launch = Launch("explicit", rank, world_size, gpus=launch.gpus)
    if not 0 <= launch.rank < launch.world_size:
        raise UserError(f"Rank {launch.rank} is outside a world of {launch.world_size}. Ranks count from 0.")
    if port:
        launch = replace(launch, port=port, address=launch.address or LOOPBACK, agent_store=False)
    return replace(launch, address=address or launch.address)


def _meeting_file(launch: Launch, rendezvous: Rendezvous, file: str | Path | None) -> Path | None:
    if rendezvous not in get_args(Rendezvous):
        raise UserError(f"rendezvous={rendezvous!r} must be auto, tcp or file.")
    if rendezvous == "tcp" and not launch.address and launch.world_size > 1:
        raise UserError("A tcp rendezvous needs rank 0's address. Set MASTER_ADDR, or use dist.rendezvous=file.")
    if rendezvous == "tcp" or (rendezvous == "auto" and launch.address and not file):
        return None
    path = Path(file or ".rendezvous")
    return path / "rendezvous" if path.is_dir() else path


def _set_up(
    launch: Launch, arrivals: list[Arrival], watchdog: Watchdog, store: dist.Store | None, owns_group: bool
) -> World:
    roster, cores = make_roster(arrivals), hardware.core_share(launch, arrivals)
    me = roster[launch.rank]
    torch.set_num_threads(requested_threads() or cores)
    hardware.select(torch.device(me.device))
    group = None
    if store is not None:
        watchdog.syncs += 1
        group = _start_process_groups(me, launch.world_size, store, owns_group)
    return World(launch.rank, roster, cores, watchdog, store, group)


def _start_process_groups(me: Member, world_size: int, store: dist.Store, owns_group: bool) -> dist.ProcessGroup:
    """torch's default group, unless the program has one already. Returns a second one, for Python objects."""
    # Left alone, gloo binds to whatever the hostname resolves to, often 127.0.1.1.
    if interface := interfaces().get(me.address):
        os.environ.setdefault("GLOO_SOCKET_IFNAME", interface)
    if owns_group:
        device = torch.device(me.device)
        dist.init_process_group(
            dist.get_default_backend_for_device(device),
            store=dist.PrefixStore("torch", store),
            rank=me.rank,
            world_size=world_size,
            timeout=FOREVER,
            device_id=None if device.index is None else device,
        )
    return dist.new_group(backend="gloo", timeout=FOREVER)


def _leave(world: World, owns_group: bool) -> None:
    world.barrier()
    if owns_group:
        dist.destroy_process_group()  # still watched, because NCCL can hang here too
    world.watchdog.leave()
