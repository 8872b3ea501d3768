"""Joining a job and leaving it: connect()."""

import os
import socket
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist

from codsworth.cluster import hardware, signals
from codsworth.cluster.launch import LOOPBACK, Launch, detect, requested_threads
from codsworth.cluster.rendezvous import Link, interfaces, meet
from codsworth.cluster.roles import FOREVER
from codsworth.cluster.watchdog import Watchdog
from codsworth.cluster.world import Member, World
from codsworth.config.schema import DistConfig
from codsworth.errors import UserError, explaining_disk_errors, first_line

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
    rendezvous: str = "auto",
    file: str | Path | None = None,
    timeout: float | None = None,
    device: str = "auto",
) -> Iterator[World]:
    """Join the job under any launcher, or as the given rank. An error on any rank ends all ranks.

    Args:
        rendezvous: "tcp", "file", or "auto", which is tcp where rank 0's address is known and no file is given.
        file: Where the rendezvous file goes, on a filesystem that all ranks share.
        timeout: Seconds that a rank may take to arrive, or go without progress.
        device: "auto" for a GPU where there is one, or "cpu".
    """
    global current
    if current:
        yield current
        return
    launch = _override(detect(), rank, world_size, address, port)
    meeting_file = _meeting_file(launch, rendezvous, file)
    gpus = hardware.usable_gpus(launch) if device == "auto" else []
    store: Any = dist.HashStore()
    card: dict[str, Any] = {
        "node": launch.node,
        "local_rank": launch.local_rank,
        "host": socket.gethostname(),
        "gpus": gpus,
        "cpus": hardware.allowed_cpus(),
    }
    if launch.world_size == 1:
        cards, links = [card | {"address": LOOPBACK}], dict[int, Link]()
    else:
        if launch.rank == 0:
            store = dist.TCPStore(LOOPBACK, 0, is_master=True, timeout=FOREVER, wait_for_workers=False)
            card["store"] = store.port
        cards, links = meet(launch, card, meeting_file, timeout or (FILE_TIMEOUT if meeting_file else TIMEOUT))
    watchdog = Watchdog(launch.rank, [card["host"] for card in cards], links, timeout or TIMEOUT)
    owns_group = launch.world_size > 1 and not dist.is_initialized()
    try:
        if launch.rank:
            store = dist.TCPStore(cards[0]["address"], int(cards[0]["store"]), timeout=FOREVER)
        cores = hardware.core_share(launch, cards)
        current = world = World(launch.rank, make_roster(cards), cores, watchdog, store)
        _set_up(world, owns_group)
        try:
            yield world
        except SystemExit as stop:
            if stop.code:
                raise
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
        for held in [*(current._held if current else ()), *(link.socket for link in links.values())]:
            held.close()
        current = None


@contextmanager
def join(settings: DistConfig, folder: Path, device: str | None = None) -> Iterator[World]:
    """connect() as the dist keys ask, with any rendezvous file in `folder`."""
    by_file = settings.rendezvous == "file" or settings.file or not detect().address
    file = (settings.file or folder / "rendezvous") if by_file else None
    joining = connect(
        rendezvous=settings.rendezvous, file=file, timeout=settings.timeout, device=device or settings.device
    )
    with signals.caught(), joining as world, explaining_disk_errors():
        yield world


def make_roster(cards: list[dict[str, Any]]) -> list[Member]:
    roster: list[Member] = []
    nodes: dict[object, int] = {}
    seen: Counter[object] = Counter()

    def earlier(*key: object) -> int:
        seen[key] += 1
        return seen[key] - 1

    for rank, card in enumerate(cards):
        local_rank = earlier("ranks", card["node"]) if card["local_rank"] is None else card["local_rank"]
        # A local rank that comes again belongs to another node of the same name, as containers may have.
        node_rank = nodes.setdefault((card["node"], earlier("slot", card["node"], local_rank)), len(nodes))
        device = "cpu"
        if gpus := card["gpus"]:
            # Slurm may show each task only its own GPUs, so count among the ranks that see the same ones.
            index = earlier("gpus", *gpus)
            if index >= len(gpus):
                raise UserError(f"{card['host']} has more ranks than its {len(gpus)} GPUs. Start one rank per GPU.")
            device = f"cuda:{index}"
        roster.append(Member(rank, node_rank, local_rank, card["host"], card["address"], device))
    if len({member.device == "cpu" for member in roster}) > 1:
        without = next(member for member in roster if member.device == "cpu")
        raise UserError(f"rank {without.rank} on {without.host} sees no GPU, and others do. Check that node's driver.")
    return roster


def _override(
    launch: Launch, rank: int | None, world_size: int | None, address: str | None, port: int | None
) -> Launch:
    if (rank is None) != (world_size is None):
        raise UserError("connect() needs both rank and world_size, or neither.")
    if rank is not None and world_size is not None:
        launch = Launch("explicit", rank, world_size, gpus_granted=launch.gpus_granted)
    if not 0 <= launch.rank < launch.world_size:
        raise UserError(f"Rank {launch.rank} is outside a world of {launch.world_size}. Ranks count from 0.")
    if port:
        launch = replace(launch, port=port, address=launch.address or LOOPBACK, agent_store=False)
    return replace(launch, address=address or launch.address)


def _meeting_file(launch: Launch, rendezvous: str, file: str | Path | None) -> Path | None:
    if rendezvous not in ("auto", "tcp", "file"):
        raise UserError(f"rendezvous={rendezvous!r} must be auto, tcp or file.")
    if rendezvous == "tcp" and not launch.address and launch.world_size > 1:
        raise UserError("A tcp rendezvous needs rank 0's address. Set MASTER_ADDR, or use dist.rendezvous=file.")
    if rendezvous == "tcp" or (rendezvous == "auto" and launch.address and not file):
        return None
    path = Path(file or ".rendezvous")
    return path / "rendezvous" if path.is_dir() else path


def _set_up(world: World, owns_group: bool) -> None:
    torch.set_num_threads(requested_threads() or world.cores)
    cuda = world.device.type == "cuda"
    if cuda:
        torch.cuda.set_device(world.device)
    if world.world_size == 1:
        return
    # Left alone, gloo binds to whatever the hostname resolves to, often 127.0.1.1.
    if interface := interfaces().get(world.roster[world.rank].address):
        os.environ.setdefault("GLOO_SOCKET_IFNAME", interface)
    world.note_collective()
    if owns_group:
        dist.init_process_group(
            world.backend,
            store=dist.PrefixStore("torch", world._store),
            rank=world.rank,
            world_size=world.world_size,
            timeout=FOREVER,
            device_id=world.device if cuda else None,
        )
    world._group = dist.new_group(backend="gloo", timeout=FOREVER)


def _leave(world: World, owns_group: bool) -> None:
    world.barrier()
    world._watchdog.leave()
    if owns_group:
        dist.destroy_process_group()
