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
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import asdict, dataclass

from loguru import logger

from codsworth.distributed.activity import Activity, own_line, reading_frames
from codsworth.distributed.link import Link, Message
from codsworth.distributed.roster import name_ranks

FAREWELL_SECONDS = 2.0  # for each last act, since the log and the lock may lie on the filesystem that hangs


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
    """Watches the thread that makes it."""

    def __init__(self, rank: int, hosts: list[str], links: dict[int, Link], timeout: float) -> None:
        self.syncs = 0  # collectives entered; in a stall, the rank with the fewest is the one being waited for
        self.ticks = 0
        self.timeout = timeout
        self.interval = min(1.0, timeout / 20)
        self.limit = timeout - 4 * self.interval  # leaves time to notice, tell the others and exit
        self.cleanups: list[Callable[[], None]] = []  # to run before it ends the process
        self._rank, self._hosts, self._links = rank, hosts, links
        self._peers = {peer: _Peer() for peer in {rank, *links}}
        self._activity, self._counts = Activity(timeout), (0, 0)
        self._alone_since: int | None = None  # the value of `syncs` when this rank began to work alone
        self._strict = False
        self._on_beat: Callable[[], None] = lambda: None
        self._clock = 0.0
        self._own_failure: Verdict | None = None
        self._failures: list[tuple[float, Verdict]] = []
        self._verdict: Verdict | None = None
        self._judged, self._failing, self._leaving = threading.Event(), threading.Event(), threading.Event()
        self._thread = threading.Thread(target=self._watch, name="watchdog", daemon=True)
        if links:
            self._thread.start()

    @property
    def is_strict(self) -> bool:
        return self._strict

    def be_strict(self, on_beat: Callable[[], None]) -> None:
        """For Codsworth's own commands: a single rank is watched too, and so is work done alone."""
        self._strict, self._on_beat = True, on_beat
        if not self._thread.ident:
            self._thread.start()

    def relax(self) -> None:
        self._strict, self._on_beat = False, lambda: None

    @contextmanager
    def working_alone(self) -> Iterator[None]:
        before, self._alone_since = self._alone_since, self.syncs
        try:
            yield
        finally:
            self._alone_since = before

    def fail(self, summary: str, exit_code: int) -> Verdict:
        """Report this rank's error and wait for the verdict, which may name an earlier cause."""
        own = Verdict(f"{self._name(self._rank)} failed: {summary}", exit_code, self._rank)
        if not self._links:
            self.leave()
            return own
        self._own_failure = own
        self._failing.set()
        if self._thread.is_alive():
            self._judged.wait(self.timeout)
        return self._verdict or own

    def give_up(self, message: str) -> None:
        """End the job soon, without unwinding: after a stall, cleaning up would hang as well."""
        self._own_failure = Verdict(f"{self._name(self._rank)}: {message}")

    def leave(self) -> None:
        self._leaving.set()
        if self._thread.is_alive():
            self._thread.join()

    def _watch(self) -> None:
        with selectors.DefaultSelector() as selector:
            for rank, link in self._links.items():
                selector.register(link.socket, selectors.EVENT_READ, rank)
            verdict, last_beat, before = None, -self.interval, time.monotonic()
            while not verdict and not self._leaving.is_set():
                events = selector.select(min(self.interval, 0.1))
                now = time.monotonic()
                # Time during which this process was itself suspended counts against nobody.
                self._clock, before = self._clock + min(now - before, 2 * self.interval), now
                for key, _ in events:
                    verdict = verdict or self._listen(key.data, selector)
                if self._clock - last_beat >= self.interval:
                    last_beat = self._clock
                    self._beat()
                if self._own_failure:
                    self._tell({"failed": asdict(self._own_failure)})
                    self._own_failure = None
                verdict = verdict or self._judge()
        self._send({"verdict": asdict(verdict)} if verdict else {"bye": True})
        if verdict:
            self._end(verdict)

    def _beat(self) -> None:
        self._on_beat()
        self._tell({"moved": self._moved(), "syncs": self.syncs})
        # Training would go on beside a hung checkpoint writer until the next save, with nothing being saved.
        if self._strict and (frame := self._activity.blocked_worker(self._clock, self.limit)):
            self.give_up(
                f"a background thread stalled in {own_line(frame)}, with no progress within "
                f"dist.timeout ({self.timeout:g} s). Check the filesystem that it uses."
            )

    def _moved(self) -> bool:
        if not self._strict and (self._alone_since is not None or not self._links):
            return True  # A user's program may wait in idle() for as long as it likes, or anywhere if it is alone.
        before, self._counts = self._counts, (self.ticks, self.syncs)
        # Once a rank has entered a collective, it is no longer alone, and its spinning proves nothing.
        return self._activity.moved(alone=self._alone_since == self.syncs) or self._counts != before

    def _tell(self, message: Message) -> None:
        self._note(self._rank, message)
        if self._rank or "moved" in message:
            self._send(message)

    def _send(self, message: Message) -> None:
        for link in self._links.values():
            with suppress(OSError):  # Reading from that link reports the loss.
                link.send(message)

    def _note(self, rank: int, message: Message) -> None:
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
                # This rank may have waited long for that one, and only now begins to be judged by itself.
                self._peers[self._rank].moved = self._clock
        return None

    def _judge(self) -> Verdict | None:
        if silent := [rank for rank, peer in self._peers.items() if self._clock - peer.heard > self.limit]:
            return Verdict(
                f"No heartbeat from {self._name(silent[0])} within dist.timeout ({self.timeout:g} s). "
                "Its process is frozen, or its node or the network is down."
            )
        if self._rank and 0 in self._peers:
            return None  # Rank 0 judges, for as long as it is there.
        # A death makes its peers' collectives raise. Waiting a moment lets the death take the blame.
        if self._failures and self._clock - self._failures[0][0] > 0.25:
            return self._failures[0][1]
        if all(self._clock - peer.moved > self.limit + self.interval for peer in self._peers.values()):
            fewest = min(peer.syncs for peer in self._peers.values())
            stalled = sorted(rank for rank, peer in self._peers.items() if peer.syncs == fewest)
            frame = self._activity.frame()
            place = own_line(frame) if frame else None
            return Verdict(
                f"{name_ranks(stalled)} stalled, with no progress within dist.timeout ({self.timeout:g} s). "
                + (f"Rank {self._rank} waits in {place}. " if place else "")
                + "Check the filesystem and the network, or raise dist.timeout."
            )
        return None

    def _end(self, verdict: Verdict) -> None:
        self._verdict = verdict
        self._on_beat()
        _briefly(lambda: self._report(verdict))
        self._judged.set()
        # The main thread may be blocked for good. It unwinds by itself only if it has already raised.
        if not self._failing.wait(0 if verdict.raised_on is None else 0.5):
            for last_act in (*self.cleanups, sys.stdout.flush):
                self._on_beat()
                _briefly(last_act)
            os._exit(verdict.exit_code)

    @reading_frames()
    def _report(self, verdict: Verdict) -> None:
        if verdict.raised_on is None:
            logger.error(verdict.message)
            if frame := self._activity.frame():
                logger.debug("Stack of rank {}:\n{}", self._rank, "".join(traceback.format_stack(frame)))
        elif verdict.raised_on != self._rank:
            logger.debug(verdict.message)

    def _name(self, rank: int) -> str:
        return f"rank {rank} (on {self._hosts[rank]})"


def _briefly(act: Callable[[], object]) -> None:
    def attempt() -> None:
        with suppress(OSError):
            act()

    thread = threading.Thread(target=attempt, daemon=True)
    thread.start()
    thread.join(FAREWELL_SECONDS)
