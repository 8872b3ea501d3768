"""How ranks find each other. Rank 0 listens; the others learn where, call, and hear who else has arrived.

The listener's address comes from the launcher, from torchrun's store, or from a file. Whatever was read is only a
hint: a caller must be answered by a live rank 0 of its own launch, and reads again until it is. That is why a file or
a store entry left by an earlier launch is harmless, and why no file locking is needed.

torch's TCPStore takes over once rank 0 is found. It cannot try a hint: its client waits for ever on a port where
something listens and does not answer, and prints C++ stack traces for a port where nothing does.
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
from dataclasses import asdict, replace
from datetime import timedelta
from functools import cached_property
from pathlib import Path

import psutil
import torch.distributed as dist

from codsworth.distributed import signals
from codsworth.distributed.launch import LOOPBACK, Launch
from codsworth.distributed.link import Link
from codsworth.distributed.roster import Arrival, name_ranks
from codsworth.errors import CodsworthError, UserError
from codsworth.files import digest, write_json

Address = tuple[str, int]
ARRIVAL_GRACE_SECONDS = 20
_meetings = itertools.count()  # A sweep meets once for each run.


class Meeting:
    def __init__(self, launch: Launch, file: Path | None, timeout: float, on_beat: Callable[[], None] | None) -> None:
        """`on_beat` is called again and again while this rank waits for the others."""
        self._launch, self._timeout, self._on_beat = launch, timeout, on_beat
        self._token = digest([launch.id, launch.world_size, next(_meetings)])[:16]
        self._file = file.with_name(f"{file.name}.{self._token}") if file else None
        self._key = f"codsworth/{self._token}"  # in torchrun's store

    def attend(self, own: Arrival) -> tuple[list[Arrival], dict[int, Link]]:
        """Every rank's arrival in rank order, each with its address, and the open links by rank."""
        if self._launch.rank:
            return self._call(own)
        with self._listen() as listener:
            return self._host(listener, own)

    @contextmanager
    def _listen(self) -> Iterator[socket.socket]:
        ports = [0] if self._file or self._launch.agent_store else self._ports()
        for port in ports:
            with suppress(OSError):
                listener = socket.create_server(("", port), backlog=4096)
                break
        else:
            raise UserError(f"Port {ports[0]} is in use. Choose another MASTER_PORT, or set dist.rendezvous=file.")
        with closing(listener), ExitStack() as cleanup:
            hint = {"format": 1, "addresses": _own_addresses(), "port": listener.getsockname()[1]}
            if self._file:
                self._file.parent.mkdir(parents=True, exist_ok=True)
                cleanup.callback(self._file.unlink, missing_ok=True)
                write_json(self._file, hint)
            elif self._launch.agent_store:
                self._agent_store.set(self._key, json.dumps(hint))
            yield listener

    def _host(self, listener: socket.socket, own: Arrival) -> tuple[list[Arrival], dict[int, Link]]:
        world_size, deadline = self._launch.world_size, time.monotonic() + self._timeout
        arrived, links = {0: own}, dict[int, Link]()
        with selectors.DefaultSelector() as selector:
            selector.register(listener, selectors.EVENT_READ)
            while len(arrived) < world_size and time.monotonic() < deadline:
                self._while_waiting()
                if not selector.select(0.2):
                    continue
                link = Link(listener.accept()[0])
                with suppress(OSError, ValueError, KeyError, TypeError):  # Something else may have called.
                    hello = link.next(5, self._while_waiting)
                    if hello["token"] == self._token and hello["rank"] not in arrived:
                        arrival = replace(Arrival(**hello["arrival"]), address=link.socket.getpeername()[0])
                        link.send({"token": self._token})
                        arrived[hello["rank"]], links[hello["rank"]] = arrival, link
                        continue
                link.socket.close()
        if missing := sorted(set(range(world_size)) - arrived.keys()):
            problem = (
                f"Gave up after {self._timeout:g} s: {name_ranks(missing)} never arrived. "
                "Check that every rank started and can reach rank 0, or raise dist.timeout."
            )
            _tell_all(links, {"error": problem})
            raise CodsworthError(problem)
        # Ranks on this host called over loopback. The others know this host by the address that they called.
        called = [link.socket.getsockname()[0] for link in links.values()]
        outward = next((address for address in called if not _is_loopback(address)), LOOPBACK)
        arrivals = [arrived[rank] for rank in range(world_size)]
        arrivals = [replace(one, address=outward) if _is_loopback(one.address) else one for one in arrivals]
        _tell_all(links, {"arrivals": [asdict(arrival) for arrival in arrivals]})
        return arrivals, links

    def _call(self, own: Arrival) -> tuple[list[Arrival], dict[int, Link]]:
        deadline = time.monotonic() + self._timeout
        while not (link := self._try_hints(own)):
            if time.monotonic() > deadline:
                raise CodsworthError(
                    f"Gave up after {self._timeout:g} s: rank 0 never answered at "
                    f"{self._file or self._launch.address}. "
                    "Check that it started and that this node can reach it, or raise dist.timeout."
                )
            self._while_waiting()
            time.sleep(0.1)
        try:
            reply = link.next(self._timeout + 5, self._while_waiting)
        except OSError as error:
            raise CodsworthError("Lost rank 0 while waiting for the other ranks. See its log.") from error
        if "error" in reply:
            raise CodsworthError(reply["error"])
        return [Arrival(**fields) for fields in reply["arrivals"]], {0: link}

    def _try_hints(self, own: Arrival) -> Link | None:
        try:
            addresses = self._read_hints()
        except (OSError, ValueError, KeyError):
            return None
        for address in addresses:
            self._while_waiting()
            with suppress(OSError, ValueError), ExitStack() as failure:
                connection = failure.enter_context(socket.socket(socket.AF_INET))
                connection.settimeout(2)
                connection.connect(address)
                link = Link(connection)
                link.send({"token": self._token, "rank": self._launch.rank, "arrival": asdict(own)})
                if link.next(10, self._while_waiting) == {"token": self._token}:
                    failure.pop_all()
                    return link
        return None

    def _read_hints(self) -> list[Address]:
        if self._file:
            hint = json.loads(self._file.read_bytes())
        elif not self._launch.agent_store:
            return [(str(self._launch.address), port) for port in self._ports()]
        elif self._agent_store.check([self._key]):
            hint = json.loads(self._agent_store.get(self._key))
        else:
            return []
        hosts = [LOOPBACK] if hint["addresses"] == _own_addresses() else []
        if not self._file:
            hosts.append(str(self._launch.address))  # nearly always rank 0's node, by the route that the user chose
        return [(host, hint["port"]) for host in (*hosts, *hint["addresses"])]

    def _ports(self) -> list[int]:
        """The given port, or a few below the ephemeral range that every rank derives from the launch."""
        if self._launch.port:
            return [self._launch.port]
        return [20000 + int(self._token[start : start + 4], 16) % 9000 for start in range(0, 16, 4)]

    @cached_property
    def _agent_store(self) -> dist.Store:
        assert self._launch.address and self._launch.port
        return dist.TCPStore(self._launch.address, self._launch.port, timeout=timedelta(seconds=self._timeout))

    def _while_waiting(self) -> None:
        if self._on_beat:
            self._on_beat()
        # After a TERM the others get a moment to arrive, because only together can the ranks requeue their job.
        since_term = time.monotonic() - signals.received.get(signal.SIGTERM, math.inf)
        if signal.SIGINT in signals.received or since_term > ARRIVAL_GRACE_SECONDS:
            raise CodsworthError("Stopped on a signal, before all ranks had arrived.")


def interfaces() -> dict[str, str]:
    """This host's IPv4 addresses, each with the name of its interface."""
    found = psutil.net_if_addrs().items()
    return {entry.address: name for name, entries in found for entry in entries if entry.family == socket.AF_INET}


def _own_addresses() -> list[str]:
    return [address for address in interfaces() if not _is_loopback(address)]


def _is_loopback(address: str) -> bool:
    return address.startswith("127.")


def _tell_all(links: dict[int, Link], message: dict[str, object]) -> None:
    for link in links.values():
        with suppress(OSError):  # The watchdog names a rank that has died since.
            link.send(message)
