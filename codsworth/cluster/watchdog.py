"""No silent hangs: a thread on each rank that ends the whole job, and says why, when one rank fails, dies or stalls.

Every rank sends rank 0 a heartbeat over the link from the rendezvous, and rank 0 passes the one verdict. The thread
uses no collective, so it works while the main thread is stuck in one.
"""

import os
import selectors
import sys
import threading
import time
import traceback
from collections.abc import Callable
from contextlib import suppress
from dataclasses import asdict, dataclass
from typing import Any

from loguru import logger

from codsworth.cluster.rendezvous import Link, name_ranks


@dataclass(frozen=True)
class Verdict:
    message: str
    exit_code: int = 1
    raised_on: int | None = None  # the rank that reports the error itself, if there was one


@dataclass
class _Peer:
    heard: float = 0.0
    moved: float = 0.0
    syncs: int = 0


class Watchdog:
    def __init__(self, rank: int, hosts: list[str], links: dict[int, Link], timeout: float) -> None:
        self.syncs = 0  # collectives entered; in a stall, the rank with the fewest is the one being waited for
        self.ticks = 0
        self.idling = 0
        self.cleanups: list[Callable[[], Any]] = []
        self._rank, self._hosts, self._links, self._timeout = rank, hosts, links, timeout
        self._interval = min(1.0, timeout / 20)
        self._limit = timeout - 4 * self._interval  # leaves time to notice, tell the others and exit
        self._peers = {peer: _Peer() for peer in {rank, *links}}
        self._watched = threading.get_ident()
        self._clock = 0.0
        self._own_failure: Verdict | None = None
        self._failures: list[tuple[float, Verdict]] = []
        self._verdict: Verdict | None = None
        self._judged, self._failing, self._leaving = threading.Event(), threading.Event(), threading.Event()
        self._thread = threading.Thread(target=self._watch, name="watchdog", daemon=True)
        if links:
            self._thread.start()

    def fail(self, summary: str, exit_code: int) -> Verdict:
        """Report this rank's error and wait for the verdict, which may name an earlier cause."""
        own = Verdict(f"{self._name(self._rank)} failed: {summary}", exit_code, self._rank)
        self._own_failure = own
        self._failing.set()
        if self._thread.is_alive():
            self._judged.wait(self._timeout)
        return self._verdict or own

    def leave(self) -> None:
        self._leaving.set()
        if self._thread.is_alive():
            self._thread.join()

    def _watch(self) -> None:
        with selectors.DefaultSelector() as selector:
            for rank, link in self._links.items():
                selector.register(link.socket, selectors.EVENT_READ, rank)
            verdict, position, beat, before = None, object(), -self._interval, time.monotonic()
            while not verdict and not self._leaving.is_set():
                events = selector.select(min(self._interval, 0.1))
                now = time.monotonic()
                # Time during which this process was itself suspended counts against nobody.
                self._clock, before = self._clock + min(now - before, 2 * self._interval), now
                for key, _ in events:
                    verdict = verdict or self._listen(key.data, selector)
                if self._clock - beat >= self._interval:
                    beat, previous, position = self._clock, position, self._position()
                    self._tell(self._rank, {"moved": bool(self.idling) or position != previous, "syncs": self.syncs})
                if self._own_failure:
                    self._tell(self._rank, {"failed": asdict(self._own_failure)})
                    self._own_failure = None
                verdict = verdict or self._judge()
        self._send({"verdict": asdict(verdict)} if verdict else {"bye": True})
        if verdict:
            self._end(verdict)

    def _position(self) -> object:
        """Changes whenever the watched thread gets anywhere, so that honest work needs no reporting."""
        frame = sys._current_frames().get(self._watched)
        return self.ticks, self.syncs, [(f.f_code, f.f_lasti) for f, _ in traceback.walk_stack(frame)] if frame else []

    def _tell(self, rank: int, message: dict[str, Any]) -> None:
        self._note(rank, message)
        if self._rank or "moved" in message:
            self._send(message)

    def _send(self, message: dict[str, Any]) -> None:
        for link in self._links.values():
            with suppress(OSError):  # Reading from that link reports the loss.
                link.send(message)

    def _note(self, rank: int, message: dict[str, Any]) -> None:
        peer = self._peers[rank]
        peer.heard, peer.syncs = self._clock, message.get("syncs", peer.syncs)
        if message.get("moved"):
            peer.moved = self._clock
        if "failed" in message:
            self._failures.append((self._clock, Verdict(**message["failed"])))

    def _listen(self, rank: int, selector: selectors.BaseSelector) -> Verdict | None:
        try:
            messages = self._links[rank].receive()
        except OSError:
            return Verdict(f"{self._name(rank)} died. If its log gives no cause, it was killed, perhaps for memory.")
        for message in messages:
            if "verdict" in message:
                return Verdict(**message["verdict"])
            self._note(rank, message)
            if "bye" in message:
                selector.unregister(self._links[rank].socket)
                del self._peers[rank]
        return None

    def _judge(self) -> Verdict | None:
        if silent := [rank for rank, peer in self._peers.items() if self._clock - peer.heard > self._limit]:
            return Verdict(
                f"No heartbeat from {self._name(silent[0])} within dist.timeout ({self._timeout:g} s). "
                "Its process is frozen, or its node or the network is down."
            )
        if self._rank:
            return None
        # A death makes its peers' collectives raise. Waiting a moment lets the death take the blame.
        if self._failures and self._clock - self._failures[0][0] > 0.25:
            return self._failures[0][1]
        if all(self._clock - peer.moved > self._limit + self._interval for peer in self._peers.values()):
            fewest = min(peer.syncs for peer in self._peers.values())
            stalled = sorted(rank for rank, peer in self._peers.items() if peer.syncs == fewest)
            return Verdict(
                f"{name_ranks(stalled)} stalled, with no progress within dist.timeout ({self._timeout:g} s). "
                "Each rank's stack is in its log."
            )
        return None

    def _end(self, verdict: Verdict) -> None:
        self._verdict = verdict
        if verdict.raised_on is None:
            logger.error(verdict.message)
            if frame := sys._current_frames().get(self._watched):
                logger.debug("Stack of rank {}:\n{}", self._rank, "".join(traceback.format_stack(frame)))
        elif verdict.raised_on != self._rank:
            logger.debug(verdict.message)
        self._judged.set()
        # The main thread may be blocked for good. It unwinds by itself only if it has already raised.
        if not self._failing.wait(0 if verdict.raised_on is None else 0.5):
            for cleanup in self.cleanups:
                with suppress(OSError):
                    cleanup()
            sys.stdout.flush()
            os._exit(verdict.exit_code)

    def _name(self, rank: int) -> str:
        return f"rank {rank} (on {self._hosts[rank]})"
