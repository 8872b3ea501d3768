"""Signals only set a flag. Loops look at it where stopping is safe, and all ranks agree before any of them acts."""

import ctypes
import os
import signal
import sys
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from types import FrameType
from typing import TYPE_CHECKING

from codsworth.errors import CodsworthError

if TYPE_CHECKING:
    from codsworth.distributed.world import World

WARNINGS = {signal.SIGUSR1, signal.SIGUSR2}
STOPS = {signal.SIGTERM, signal.SIGINT, signal.SIGHUP, *WARNINGS}
received: dict[int, float] = {}  # when each signal first came
stopped = False  # whether the ranks agreed to stop, which also ends a sweep


class Interrupted(CodsworthError):
    """Raised on all ranks together, after a signal to any of them, where there is nothing to save."""

    def __init__(self, message: str, folder: Path | None = None, progress: int = 0) -> None:
        """`progress` counts the work done so far, and `folder` can remember that until the next attempt."""
        super().__init__(message)
        global stopped
        self.folder = folder
        self.progress = progress
        stopped = True


def agreed(world: "World") -> bool:
    """Whether any rank has had a signal. Every rank must call this."""
    return bool(world.sum([bool(received)])[0])


def stop_if_agreed(world: "World", work: str) -> None:
    if agreed(world):
        raise Interrupted(f"{work} stopped on a signal.")


def _note(number: int, _frame: FrameType | None) -> None:
    first = received.setdefault(number, time.monotonic())
    # A launcher may pass on a Ctrl-C that this process also got directly, so a quick repeat is the same one.
    if number == signal.SIGINT and time.monotonic() - first > 0.2:
        os._exit(128 + number)


@contextmanager
def caught() -> Iterator[None]:
    if threading.current_thread() is not threading.main_thread() or signal.getsignal(signal.SIGTERM) is _note:
        yield
        return
    global stopped
    stopped = False
    received.clear()
    wanted = STOPS - ({signal.SIGHUP} if signal.getsignal(signal.SIGHUP) is signal.SIG_IGN else set())  # nohup
    before = {number: signal.signal(number, _note) for number in wanted}
    signal.pthread_sigmask(signal.SIG_UNBLOCK, WARNINGS)  # Our torchrun holds them back until a rank gets here.
    try:
        yield
    finally:
        for number, handler in before.items():
            if signal.getsignal(number) is _note:
                signal.signal(number, handler)


@contextmanager
def shielding_children() -> Iterator[None]:
    """Processes forked in here never see a stop signal, though launchers send it to the whole process group."""
    before = signal.pthread_sigmask(signal.SIG_BLOCK, STOPS)
    try:
        yield
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, before)


def die_with_parent(*_: object) -> None:
    if sys.platform == "linux":
        set_parent_death_signal = 1
        ctypes.CDLL(None).prctl(set_parent_death_signal, signal.SIGKILL)
