"""Telling slow work from a hang, by what Linux counts for each thread and process.

Using the CPU is no proof of progress: a rank that waits for NCCL spins at full speed, and housekeeping threads, such as
a progress bar's, wake up for ever. So each sign of life below counts only where no endless wait could give it.
"""

import gc
import sys
import threading
import time
import traceback
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from types import FrameType

import psutil

BUSY_SHARE = 0.05  # of one core. Real work takes far more, and a tracker's or a loader's polling far less.
BYTES_PER_CPU_SECOND = 1e6  # Writing counts as work too, since a download takes little CPU.


@contextmanager
def reading_frames() -> Iterator[None]:
    """Python 3.11 may collect garbage in the middle of reading another thread's frame. If a finalizer then lets that
    thread run on, the frame is freed memory."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()


class Activity:
    """Signs of life from the thread that made this object, and from the helpers that it may be waiting for."""

    def __init__(self, timeout: float) -> None:
        self._thread, self._native_id = threading.get_ident(), threading.get_native_id()
        self._seen: object = None
        self._effort = Effort(psutil.Process(), timeout)
        self._workers: dict[threading.Thread, tuple[object, float]] = {}  # each one's run time, and since when

    @reading_frames()
    def frame(self) -> FrameType | None:
        return sys._current_frames().get(self._thread)

    def moved(self, alone: bool) -> bool:
        """Whether there was progress since the last call. A thread that works `alone` cannot be in a collective."""
        before, self._seen = self._seen, self._signs(alone)
        if self._seen != before:
            self._effort.forget()
            return True
        return self._effort.is_high(own_cpu=alone)

    @reading_frames()
    def blocked_worker(self, now: float, limit: float) -> FrameType | None:
        """Where a background thread of ours, such as the checkpoint's writer, has stood for over `limit` seconds."""
        before, self._workers = self._workers, {}
        for thread, frame in self._worker_threads():
            if not own_line(frame) or _module(frame) == "threading":
                continue  # It has no task of ours, or waits for another thread.
            ran = run_time(thread.native_id)
            ran_before, since = before.get(thread, (None, now))
            self._workers[thread] = ran, since if ran == ran_before else now
            if now - self._workers[thread][1] > limit:
                return frame
        return None

    @reading_frames()
    def _signs(self, alone: bool) -> object:
        frame = self.frame()
        position = [(f.f_code, f.f_lasti) for f, _ in traceback.walk_stack(frame)] if frame else []
        workers = [run_time(thread.native_id) for thread, _ in self._worker_threads()]
        return position, _bytes_moved(self._native_id), workers, run_time(self._native_id) if alone else None

    def _worker_threads(self) -> Iterator[tuple[threading.Thread, FrameType]]:
        """Those with work to finish: a thread pool's, and our own. Housekeeping threads are daemons."""
        frames = sys._current_frames()
        del frames[threading.get_ident()]  # That would be a cycle, which keeps every thread's tensors until collected.
        for thread in threading.enumerate():
            if thread.daemon or thread.ident in (self._thread, threading.main_thread().ident):
                continue
            if frame := frames.get(thread.ident or 0):
                modules = [_module(outer) for outer, _ in traceback.walk_stack(frame)]
                if "concurrent.futures.thread" in modules or own_line(frame):
                    yield thread, frame


class Effort:
    """Whether a process keeps busy where no Python frame shows it: in a subprocess, or in a library's own threads."""

    def __init__(self, process: psutil.Process, timeout: float) -> None:
        self._process = process
        self._period = timeout / 10  # Finding a process's children is costly, so it is done seldom.
        self._own_cpu = False
        self.forget()

    def forget(self) -> None:
        self._start: tuple[float, float] | None = None  # a time, and the work done by then
        self._looked = time.monotonic()

    def is_high(self, own_cpu: bool) -> bool:
        """Averaged since it was last high, so that a monitor's short bursts don't count."""
        now = time.monotonic()
        if now - self._looked < self._period:
            return False
        self._looked, work = now, self._work(own_cpu)
        if not self._start or own_cpu != self._own_cpu or work < self._start[1]:
            self._start, self._own_cpu = (now, work), own_cpu
            return False
        high = work - self._start[1] > BUSY_SHARE * (now - self._start[0])
        if high:
            self._start = now, work
        return high

    def _work(self, own_cpu: bool) -> float:
        """In CPU seconds."""
        total = 0.0
        with suppress(psutil.Error):
            for process in (self._process, *self._process.children(recursive=True)):
                with suppress(psutil.Error):  # It has just ended.
                    times = process.cpu_times()
                    total += times.children_user + times.children_system
                    if own_cpu or process is not self._process:
                        total += times.user + times.system
                    if sys.platform == "linux":
                        total += process.io_counters().write_chars / BYTES_PER_CPU_SECOND
        is_measuring_itself = own_cpu and self._process == psutil.Process()
        return total - time.thread_time() if is_measuring_itself else total


@dataclass
class _Worker:
    effort: Effort
    ran: object = None
    still: float = 0.0


class Stillness:
    """For how long worker processes have shown no sign of life. They join no collective, so any running counts."""

    def __init__(self, timeout: float) -> None:
        self._timeout, self._looked = timeout, time.monotonic()
        self._workers: dict[int, _Worker] = {}

    def longest(self, pids: Iterable[int]) -> float:
        """In seconds, among these processes. Call it a few times a second."""
        now, before = time.monotonic(), self._workers
        passed = min(now - self._looked, 1.0)  # Any longer, and this process was itself suspended.
        self._looked, self._workers = now, {}
        for pid in pids:
            with suppress(psutil.NoSuchProcess):
                worker = self._workers[pid] = before.get(pid) or _Worker(Effort(psutil.Process(pid), self._timeout))
                if (ran := run_time(pid)) != worker.ran or _is_pausing(pid):
                    worker.ran, worker.still = ran, 0.0
                    worker.effort.forget()
                else:
                    worker.still = 0.0 if worker.effort.is_high(own_cpu=True) else worker.still + passed
        return max((worker.still for worker in self._workers.values()), default=0.0)


def run_time(thread_id: int | None) -> object:
    """Changes whenever that thread runs at all. Where the system won't say, it always changes."""
    try:
        return Path(f"/proc/{thread_id}/schedstat").read_text()
    except OSError:
        return object()


@reading_frames()
def own_line(frame: FrameType) -> str | None:
    """The innermost line of Codsworth's code on a stack."""
    for outer, line in traceback.walk_stack(frame):
        if (module := _module(outer)).startswith("codsworth."):
            return f"{module}.{outer.f_code.co_name}, line {line}"
    return None


def _is_pausing(pid: int) -> bool:
    """In a sleep, which ends by itself: a server that limits its rate may ask for a long one."""
    with suppress(OSError):
        return "nanosleep" in Path(f"/proc/{pid}/wchan").read_text()
    return False


def _module(frame: FrameType) -> str:
    return str(frame.f_globals.get("__name__"))


def _bytes_moved(thread_id: int) -> list[str]:
    try:
        counters = Path(f"/proc/self/task/{thread_id}/io").read_text().splitlines()
    except OSError:
        return []
    return [line for line in counters if not line.startswith("sysc")]  # Calls that moved nothing are no progress.
