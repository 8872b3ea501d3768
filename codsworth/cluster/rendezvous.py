"""How ranks find each other. Rank 0 listens; the others learn where, call, and get the roster.

The listener's address comes from the launcher, from torchrun's store, or from a file. Whatever was read is only a
hint: a caller must be answered by a live rank 0 of its own launch, and reads again until it is. That is why a file or
a store entry left by an earlier launch is harmless, and why no file locking is needed.
"""

import itertools
import json
import math
import selectors
import signal
import socket
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, closing, contextmanager, suppress
from datetime import timedelta
from pathlib import Path
from typing import Any

import psutil
import torch.distributed as dist

from codsworth.cluster import signals
from codsworth.cluster.launch import LOOPBACK, Launch
from codsworth.errors import CodsworthError, UserError
from codsworth.files import digest, write_json

Address = tuple[str, int]
ARRIVAL_GRACE_SECONDS = 20
_meetings = itertools.count()  # A sweep meets once for each run.


class Link:
    """JSON messages, one a line, over a socket."""

    def __init__(self, connection: socket.socket) -> None:
        self.socket, self._buffer = connection, b""
        connection.settimeout(10)
        connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)

    def send(self, message: Any) -> None:
        self.socket.sendall(json.dumps(message).encode() + b"\n")

    def receive(self) -> list[Any]:
        """The messages that the next bytes complete, which may be none."""
        if not (data := self.socket.recv(1 << 16)):
            raise ConnectionError("closed")
        *lines, self._buffer = (self._buffer + data).split(b"\n")
        return [json.loads(line) for line in lines]

    def next(self, timeout: float) -> Any:
        """Exactly one message, leaving any later ones in the socket."""
        self.socket.settimeout(max(timeout, 0.01))
        line = b""
        while not line.endswith(b"\n"):
            if not (ahead := self.socket.recv(1 << 16, socket.MSG_PEEK)):
                raise ConnectionError("closed")
            line += self.socket.recv(ahead.find(b"\n") + 1 or len(ahead))
        self.socket.settimeout(10)
        return json.loads(line)


def meet(launch: Launch, card: dict[str, Any], file: Path | None, timeout: float) -> tuple[list[Any], dict[int, Link]]:
    """Exchange every rank's card. Returns them in rank order, each with its address, and the open links by rank."""
    token = digest([launch.id, launch.world_size, next(_meetings)])[:16]
    if file:
        file = file.with_name(f"{file.name}.{token}")
    if launch.rank == 0:
        with _listen(launch, file, token) as listener:
            return _host(listener, launch.world_size, card, token, timeout)
    return _call(_hints(launch, file, token, timeout), launch.rank, card, token, timeout, file or launch.address)


def _ports(launch: Launch, token: str) -> list[int]:
    """The given port, or a few below the ephemeral range that every rank derives from the launch."""
    return [launch.port] if launch.port else [20000 + int(token[i : i + 4], 16) % 9000 for i in range(0, 16, 4)]


def _agent_store(launch: Launch, timeout: float) -> dist.Store:
    assert launch.address and launch.port
    return dist.TCPStore(launch.address, launch.port, timeout=timedelta(seconds=timeout))


@contextmanager
def _listen(launch: Launch, file: Path | None, token: str) -> Iterator[socket.socket]:
    ports = [0] if file or launch.agent_store else _ports(launch, token)
    for port in ports:
        with suppress(OSError):
            listener = socket.create_server(("", port), backlog=4096)
            break
    else:
        raise UserError(f"Port {ports[0]} is in use. Choose another MASTER_PORT, or set dist.rendezvous=file.")
    with closing(listener), ExitStack() as cleanup:
        port = listener.getsockname()[1]
        if file:
            file.parent.mkdir(parents=True, exist_ok=True)
            cleanup.callback(file.unlink, missing_ok=True)
            write_json(file, {"format": 1, "addresses": _own_addresses(), "port": port})
        elif launch.agent_store:
            _agent_store(launch, 60).set(
                f"codsworth/{token}", json.dumps({"addresses": _own_addresses(), "port": port})
            )
        yield listener


def _hints(launch: Launch, file: Path | None, token: str, timeout: float) -> Callable[[], list[Address]]:
    store = _agent_store(launch, timeout) if launch.agent_store and not file else None

    def read() -> list[Address]:
        if file:
            hint = json.loads(file.read_bytes())
        elif store is None:
            return [(str(launch.address), port) for port in _ports(launch, token)]
        elif store.check([f"codsworth/{token}"]):
            hint = json.loads(store.get(f"codsworth/{token}"))
        else:
            return []
        hosts = [LOOPBACK] if hint["addresses"] == _own_addresses() else []
        if store is not None:
            hosts.append(str(launch.address))  # nearly always rank 0's node, by the route that the user chose
        return [(host, hint["port"]) for host in (*hosts, *hint["addresses"])]

    return read


def _host(
    listener: socket.socket, world_size: int, card: dict[str, Any], token: str, timeout: float
) -> tuple[list[Any], dict[int, Link]]:
    cards, links = {0: card | {"address": LOOPBACK}}, dict[int, Link]()
    deadline = time.monotonic() + timeout
    with selectors.DefaultSelector() as selector:
        selector.register(listener, selectors.EVENT_READ)
        while len(cards) < world_size and time.monotonic() < deadline:
            _stop_if_asked()
            if not selector.select(0.2):
                continue
            link = Link(listener.accept()[0])
            with suppress(OSError, ValueError, KeyError, TypeError):  # Something else may have called.
                hello = link.next(5)
                if hello["token"] == token and hello["rank"] not in cards:
                    link.send(token)
                    links[hello["rank"]] = link
                    cards[hello["rank"]] = hello["card"] | {"address": link.socket.getpeername()[0]}
                    continue
            link.socket.close()
    if missing := sorted(set(range(world_size)) - cards.keys()):
        problem = (
            f"Gave up after {timeout:g} s: {name_ranks(missing)} never arrived. "
            "Check that every rank started and can reach rank 0, or raise dist.timeout."
        )
        for link in links.values():
            with suppress(OSError):
                link.send({"error": problem})
        raise CodsworthError(problem)
    # Ranks on this host called over loopback. The others know this host by the address that they called.
    outward = [ip for link in links.values() if not (ip := link.socket.getsockname()[0]).startswith("127.")]
    roster = [cards[rank] for rank in range(world_size)]
    for entry in roster:
        if entry["address"].startswith("127."):
            entry["address"] = outward[0] if outward else LOOPBACK
    for link in links.values():
        with suppress(OSError):  # The watchdog names a rank that has died since.
            link.send({"roster": roster})
    return roster, links


def _call(
    hints: Callable[[], list[Address]], rank: int, card: dict[str, Any], token: str, timeout: float, where: object
) -> tuple[list[Any], dict[int, Link]]:
    deadline = time.monotonic() + timeout
    while not (link := _answered(hints, {"token": token, "rank": rank, "card": card})):
        if time.monotonic() > deadline:
            raise CodsworthError(
                f"Gave up after {timeout:g} s: rank 0 never answered at {where}. "
                "Check that it started and that this node can reach it, or raise dist.timeout."
            )
        _stop_if_asked()
        time.sleep(0.1)
    try:
        reply = link.next(timeout + 5)
    except OSError as error:
        raise CodsworthError("Lost rank 0 while waiting for the other ranks. See its log.") from error
    if "error" in reply:
        raise CodsworthError(reply["error"])
    return reply["roster"], {0: link}


def _stop_if_asked() -> None:
    """After a TERM the others get a moment to arrive, because only together can the ranks requeue their job."""
    since_term = time.monotonic() - signals.received.get(signal.SIGTERM, math.inf)
    if signal.SIGINT in signals.received or since_term > ARRIVAL_GRACE_SECONDS:
        raise CodsworthError("Stopped on a signal, before all ranks had arrived.")


def _answered(hints: Callable[[], list[Address]], hello: dict[str, Any]) -> Link | None:
    try:
        addresses = hints()
    except (OSError, ValueError, KeyError):
        return None
    for address in addresses:
        with suppress(OSError, ValueError), ExitStack() as failure:
            connection = failure.enter_context(socket.socket(socket.AF_INET))
            connection.settimeout(2)
            connection.connect(address)
            link = Link(connection)
            link.send(hello)
            if link.next(10) == hello["token"]:
                failure.pop_all()
                return link
    return None


def interfaces() -> dict[str, str]:
    """This host's IPv4 addresses, each with the name of its interface."""
    found = psutil.net_if_addrs().items()
    return {entry.address: name for name, entries in found for entry in entries if entry.family == socket.AF_INET}


def _own_addresses() -> list[str]:
    return [address for address in interfaces() if not address.startswith("127.")]


def name_ranks(ranks: list[int]) -> str:
    return ", ".join(f"rank {rank}" for rank in ranks[:8]) + (f" and {len(ranks) - 8} more" if len(ranks) > 8 else "")
