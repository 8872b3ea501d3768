"""How several ranks find rank 0's TCPStore, on which torch's own rendezvous then runs.

Rank 0 serves that store on a free port, so nobody has to choose one, and announces where: in torchrun's store, in a
short-lived store on MASTER_PORT, or in a file. An announcement may be left over from an earlier launch. So a rank
accepts a store only if it holds this launch's token, and otherwise reads the announcement again.

torch's FileStore would not do: it needs flock, and fails on a leftover file.
"""

import itertools
import json
import math
import signal
import socket
import time
from collections.abc import Iterator
from contextlib import ExitStack, suppress
from dataclasses import asdict, replace
from pathlib import Path

import psutil
import torch.distributed as dist

from codsworth.distributed import signals
from codsworth.distributed.devices import RankInfo
from codsworth.distributed.heartbeat import name_ranks, within
from codsworth.distributed.launch import LOOPBACK, Launch
from codsworth.errors import CodsworthError, UserError
from codsworth.files import digest, revalidate, write_json

TERM_GRACE_SECONDS = 20  # After a TERM the others may still arrive: only together can the ranks requeue their job.
_count = itertools.count()  # A sweep has a rendezvous for each run.


class Rendezvous:
    board: dist.TCPStore | None = None  # the short-lived store

    def __init__(self, launch: Launch, file: Path | None, timeout: float) -> None:
        self.launch = launch
        self.timeout = timeout
        self.began = time.monotonic()
        self.token = digest([launch.id, launch.world_size, next(_count)])[:16]
        self.file = file and file.with_name(f"{file.name}.{self.token}")
        self.master = LOOPBACK if launch.is_local and not launch.agent_store else str(launch.address)
        # With no MASTER_PORT, every rank derives the same few, below the range that the system hands out.
        self.ports = [launch.port] if launch.port else [20000 + byte * 35 for byte in bytes.fromhex(self.token)[:4]]

    def join(self, own: RankInfo) -> tuple[dist.TCPStore, list[RankInfo]]:
        """The store, and every rank's info in rank order."""
        ranks = range(self.launch.world_size)
        listens = self.launch.rank == 0 if self.launch.listens is None else self.launch.listens
        with ExitStack() as announcement:
            if listens and not (self.file or self.launch.agent_store):
                self.board = self._listen(self.ports)
                self.board.set(self.token, "")
            store = self._find_store(own) if self.launch.rank else self._serve_store(own, announcement)
            store.set(f"info/{self.launch.rank}", json.dumps(asdict(own)))
            store.append("arrived", f" {self.launch.rank}")  # type: ignore[attr-defined]
            missing = set(ranks)
            with suppress(dist.DistError):  # Rank 0 has given up.
                for _ in self._attempts():
                    missing -= set(map(int, store.get("arrived").split()))
                    if not missing:
                        break
        if missing:
            raise CodsworthError(
                f"Gave up waiting: {name_ranks(missing)} never arrived. "
                f"Check that every rank started and can reach rank 0, or raise dist.timeout ({self.timeout:g} s)."
            )
        infos = [RankInfo(**json.loads(info)) for info in store.multi_get([f"info/{rank}" for rank in ranks])]
        # The ranks on rank 0's host came over loopback. Other hosts know them by the address that they called.
        called = [info.master_address for info in infos if not info.master_address.startswith("127.")]
        for info in infos:
            if info.address.startswith("127."):
                info.address = called[0] if called else LOOPBACK
        return (store if self.launch.is_local else self._move(store, infos[0].address)), infos

    def _move(self, first: dist.TCPStore, address: str) -> dist.TCPStore:
        """The first store listened everywhere, to learn where the ranks talk. The next listens only there."""
        if self.launch.rank:
            port = int(first.get("moved"))
            store = dist.TCPStore(address, port)
            store.set(f"moved/{self.launch.rank}", "")
        else:
            store = self._listen([0], address) if address in interfaces() else first  # It may be behind NAT.
            first.set("moved", str(store.port))
            store.wait([f"moved/{rank}" for rank in range(1, self.launch.world_size)])
        return store

    def _serve_store(self, own: RankInfo, announcement: ExitStack) -> dist.TCPStore:
        store = self._listen([0])
        store.set(self.token, "")
        where = {"hosts": list(interfaces()), "port": store.port}
        if self.file:
            announcement.callback(self.file.unlink, missing_ok=True)
            write_json(self.file, where)
        elif self.launch.agent_store:
            dist.TCPStore(self.master, self.ports[0]).set(self.token, json.dumps(where))
        else:
            for _ in self._attempts():
                with suppress(ConnectionError):
                    board = self.board or self._connect([self.master], self.ports, replace(own))
                    board.set(self.token, json.dumps(where))
                    break
        return store

    def _listen(self, ports: list[int], address: str = "") -> dist.TCPStore:
        """Left to itself, a TCPStore listens on every interface, whatever host it is given."""
        for port in ports:
            with suppress(OSError):
                listener = socket.create_server((LOOPBACK if self.launch.is_local else address, port))
                bound = listener.getsockname()[1]
                return dist.TCPStore(address or LOOPBACK, bound, is_master=True, master_listen_fd=listener.detach())
        raise UserError(f"Port {ports[0]} is in use. Choose another MASTER_PORT, or set dist.rendezvous=file.")

    def _find_store(self, own: RankInfo) -> dist.TCPStore:
        for _ in self._attempts():
            with suppress(OSError, ValueError, KeyError, dist.DistError):
                if self.file:
                    revalidate(self.file.parent)
                    where = json.loads(self.file.read_bytes())
                else:
                    where = json.loads(self._connect([self.master], self.ports, own).get(self.token))
                hosts = [host for host in where["hosts"] if host != LOOPBACK]
                if self.launch.is_local or where["hosts"] == list(interfaces()):
                    hosts.insert(0, LOOPBACK)
                elif not self.file:
                    hosts.insert(0, self.master)  # the route that the user chose
                return self._connect(hosts, [where["port"]], own)
        raise CodsworthError(
            f"Gave up waiting: rank 0 never answered at {self.file or self.master}. "
            f"Check that it started and that this node can reach it, or raise dist.timeout ({self.timeout:g} s)."
        )

    def _connect(self, hosts: list[str], ports: list[int], own: RankInfo) -> dist.TCPStore:
        """The first store there that has the token. Notes the route to it in `own`."""
        for address in itertools.product(hosts, ports):
            # TCPStore prints C++ stack traces for a closed port, and waits for ever on one that does not answer.
            with suppress(OSError, dist.DistError), socket.socket() as probe:
                probe.settimeout(2)
                probe.connect(address)
                own.address = probe.getsockname()[0]
                own.master_address = probe.getpeername()[0]
                store = within(2 + time.monotonic() - self.began, dist.TCPStore, own.master_address, address[1])
                if store.check([self.token]):
                    return store
        raise ConnectionError

    def _attempts(self) -> Iterator[None]:
        while (now := time.monotonic()) < self.began + self.timeout:
            since_term = now - signals.received.get(signal.SIGTERM, math.inf)
            if signal.SIGINT in signals.received or since_term > TERM_GRACE_SECONDS:
                raise CodsworthError("Stopped on a signal, before all ranks had arrived.")
            yield
            time.sleep(0.05)


def interfaces() -> dict[str, str]:
    """This host's IPv4 addresses, each with the name of its interface."""
    found = psutil.net_if_addrs().items()
    return {entry.address: name for name, entries in found for entry in entries if entry.family == socket.AF_INET}
