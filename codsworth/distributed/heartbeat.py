"""A thread on each rank that ends the whole job, and says why, when one rank fails, dies or hangs.

A process group's timeout cannot do that alone. It takes a long preparation on one rank for a hang, names no rank, and
does not watch a single rank at all. So each rank posts a heartbeat in the TCPStore, rank 0 reads them all, and the
first verdict to reach the store ends every rank. None of this is a collective, so it works while one is stuck.
"""

import faulthandler
import gc
import json
import os
import sys
import threading
import time
import traceback
from collections.abc import Callable, Iterable, Sequence
from concurrent import futures
from contextlib import suppress
from types import FrameType
from typing import Any, NamedTuple, TypeVar

import psutil
import torch.distributed as dist
from loguru import logger

from codsworth.errors import first_line, some

T = TypeVar("T")
GRACE_SECONDS = 2.0  # for a live rank to answer, and for each last act: the log may be on the filesystem that hangs
BUSY = 0.1  # of a core. Real work takes far more, and a tracker's or a data loader's polling far less.


class Verdict(NamedTuple):
    message: str
    exit_code: int = 1
    raised_on: int | None = None  # the rank whose exception is the cause, and which reports it itself
    stalled: Sequence[int] = ()


class Heartbeat:
    """Watches the thread that makes it. Time is counted in beats, so that a suspended job's pause does not count."""

    ticks = 0  # calls of world.progress()
    idle = False  # inside world.idle()
    strict = False  # inside one of our commands, where no wait is unlimited
    _beat = _progress_at = _measured_at = 0
    _signs: object = None
    _work = 0.0
    _lost_peer = False
    _proposal: Verdict | None = None
    _verdict: Verdict | None = None

    def __init__(self, store: dist.Store, rank: int, hosts: list[str], timeout: float) -> None:
        self.store = store
        self.rank = rank
        self.timeout = timeout
        self.names = [f"rank {rank} (on {host})" for rank, host in enumerate(hosts)]
        self.groups: list[Any] = []  # whose collectives are counted
        self.cleanups: list[Callable[[], None]] = []  # to run before the thread ends the process
        self._interval = min(0.5, timeout / 20)
        self._patience = 0.8 * timeout  # leaves time to tell the others and exit
        self._watched = threading.get_ident()
        self._changed_at: dict[object, tuple[object, int]] = {}
        self._stopping = threading.Event()
        self._thread = threading.Thread(target=self._run, name="heartbeat", daemon=True)
        if rank == 0:
            for peer in range(len(hosts)):
                store.compare_set(f"beat/{peer}", "", "[0, 0, 0, false]")
        self._thread.start()

    def stop(self, error: BaseException | None = None) -> Verdict | None:
        """Leave the job. After an error, the verdict may name an earlier cause."""
        if error is not None:
            # A collective raises when a peer has died. Rank 0 gets a moment to find out which.
            if isinstance(error, dist.DistError) or (isinstance(error, RuntimeError) and "/gloo/" in str(error)):
                self._lost_peer = True
                self._thread.join(2 * GRACE_SECONDS)
            message = f"{self.names[self.rank]} failed: {first_line(error)}"
            self._proposal = Verdict(message, getattr(error, "exit_code", 1), self.rank)
        self._stopping.set()
        self._thread.join()
        return self._verdict

    def _run(self) -> None:
        armed = False
        stopping = False
        has_store = True
        while not self._verdict and not stopping:
            stopping = self._stopping.wait(self._interval)
            # A call that hangs while it holds the GIL stops this thread too. faulthandler's timer needs no GIL.
            if self.strict:
                armed = True
                faulthandler.dump_traceback_later(2 * self.timeout, exit=True, file=2)
            elif armed:
                armed = False
                faulthandler.cancel_dump_traceback_later()
            try:
                self._verdict = within(self._patience, self._exchange)
            except (TimeoutError, dist.DistError):  # The store is in rank 0's process.
                self._verdict = self._silent(0)
                has_store = False
        if armed:
            faulthandler.cancel_dump_traceback_later()
        if self._verdict:
            _attempt(self._report, self._verdict)
        if has_store:
            _attempt(self.store.add, "left", 1)
            deadline = time.monotonic() + (GRACE_SECONDS if self._verdict else self.timeout)
            # Rank 0 goes last, since the store ends with it.
            while self.rank == 0 and self.store.add("left", 0) < len(self.names) and time.monotonic() < deadline:
                time.sleep(0.01)
        # The watched thread may be blocked for good. It gets to unwind only if it has already raised.
        if self._verdict and not self._lost_peer and not self._stopping.wait(0.2):
            for act in (*self.cleanups, sys.stdout.flush):
                _attempt(act)
            os._exit(self._verdict.exit_code)

    def _exchange(self) -> Verdict | None:
        self._beat += 1
        collectives = sum(group._get_sequence_number_for_group() for group in self.groups)
        if self._made_progress(collectives):
            self._progress_at = self._beat
        self.store.set(f"beat/{self.rank}", json.dumps([self._beat, self._progress_at, collectives, self._lost_peer]))
        proposal = self._proposal or (self._judge() if self.rank == 0 else None)
        verdict = self.store.compare_set("verdict", "", json.dumps(proposal) if proposal else "")
        return Verdict(*json.loads(verdict)) if verdict else None

    def _made_progress(self, collectives: int) -> bool:
        """Using the CPU is no proof by itself, because a rank that waits for NCCL spins at full speed."""
        if not self.strict and (self.idle or len(self.names) == 1):
            return True  # A user's program may wait in idle() for as long as it likes, or anywhere if it is alone.
        frame = self._frame()
        wakeups = self.idle and psutil.Process().num_ctx_switches().voluntary
        before = self._signs
        self._signs = (self.ticks, collectives, frame.f_code, frame.f_lineno, wakeups)
        if self._signs != before:
            return True
        seconds = (self._beat - self._measured_at) * self._interval
        if seconds < self.timeout / 10:  # Finding a process's children is costly.
            return False
        work = self._work
        self._work = _work_done(self.idle)
        self._measured_at = self._beat
        return self._work - work - time.thread_time() > BUSY * seconds  # This thread was started for this beat.

    def _judge(self) -> Verdict | None:
        ranks = range(len(self.names))
        posted = map(json.loads, self.store.multi_get([f"beat/{rank}" for rank in ranks]))
        beats, progress, collectives, lost_peer = zip(*posted)
        silences = [self._unchanged_for(rank, beats[rank]) for rank in ranks]
        if max(silences) > (GRACE_SECONDS if any(lost_peer) else self._patience):
            return self._silent(silences.index(max(silences)))
        if self._unchanged_for("progress", progress) > self._patience + self._interval:
            # The others are waiting in a collective for the rank that has entered the fewest.
            stalled = [rank for rank in ranks if collectives[rank] == min(collectives)]
            return Verdict(
                f"{name_ranks(stalled)} stalled, with no progress within dist.timeout ({self.timeout:g} s). "
                "Check the filesystem and the network, or raise dist.timeout.",
                stalled=stalled,
            )
        return None

    def _unchanged_for(self, key: object, value: object) -> float:
        if key not in self._changed_at or self._changed_at[key][0] != value:
            self._changed_at[key] = value, self._beat
        return (self._beat - self._changed_at[key][1]) * self._interval

    def _silent(self, rank: int) -> Verdict:
        return Verdict(
            f"No heartbeat from {self.names[rank]}. If its log gives no cause, it was killed (perhaps for memory), "
            "it is frozen, or its node or the network is down."
        )

    def _frame(self) -> FrameType:
        # Python 3.11 crashes if it collects garbage in the middle of this call.
        was_enabled = gc.isenabled()
        gc.disable()
        frame = sys._current_frames()[self._watched]
        if was_enabled:
            gc.enable()
        return frame

    def _report(self, verdict: Verdict) -> None:
        """DEBUG goes to logs/rankN.log and not to the console."""
        if verdict.raised_on is None:
            logger.error(verdict.message)
            stack = "".join(traceback.format_stack(self._frame()))
            logger.log("ERROR" if self.rank in verdict.stalled else "DEBUG", f"Stack of rank {self.rank}:\n{stack}")
        elif verdict.raised_on != self.rank:
            logger.debug(verdict.message)


def _work_done(own_cpu: bool) -> float:
    """CPU seconds of this process's children, such as a compiler. A megabyte written counts as one, for downloads."""
    own = psutil.Process()
    total = 0 if own_cpu else -sum(own.cpu_times()[:2])
    for process in (own, *own.children(recursive=True)):
        with suppress(psutil.Error):  # It has just ended.
            total += sum(process.cpu_times()[:4])  # with those of its children that have ended
            if sys.platform == "linux":
                total += process.io_counters().write_chars / 1e6
    return total


def within(seconds: float, function: Callable[..., T], *arguments: object) -> T:
    """Call a function that may never return, in a thread. Raises TimeoutError if it does not."""
    future: futures.Future[T] = futures.Future()

    def call() -> None:
        try:
            future.set_result(function(*arguments))
        except Exception as error:
            future.set_exception(error)

    thread = threading.Thread(target=call, daemon=True)
    thread.start()
    while thread.is_alive() and seconds > 0:  # in short waits, so that a suspension counts as only one of them
        thread.join(0.1)
        seconds -= 0.1
    return future.result(0)


def _attempt(function: Callable[..., object], *arguments: object) -> None:
    with suppress(OSError, dist.DistError):
        within(GRACE_SECONDS, function, *arguments)


def name_ranks(ranks: Iterable[int]) -> str:
    return some([f"rank {rank}" for rank in sorted(ranks)], 8)
