"""A small process that ends a rank whose watchdog thread cannot run.

That happens when a call blocks while it holds Python's interpreter lock, as reading a memory-mapped file does on a hung
filesystem. This file is also that process's script, so it imports nothing from Codsworth.
"""

import os
import select
import signal
import subprocess
import sys
import threading
from contextlib import suppress

import psutil

BUSY_SHARE = 0.1  # of one core; threads that wait for the interpreter lock take less
LOOKS = 20  # at the rank, within one timeout


class Backstop:
    """The rank's end. It must call `beat` more often than every `timeout` seconds."""

    def __init__(self, timeout: float, message: str) -> None:
        self._process = subprocess.Popen(
            [sys.executable, "-P", __file__, str(os.getpid()), str(timeout), message], stdin=subprocess.PIPE, bufsize=0
        )

    def beat(self) -> None:
        assert self._process.stdin
        with suppress(OSError, ValueError):  # It has been closed.
            self._process.stdin.write(b".")

    def close(self) -> None:
        self._process.kill()
        self._process.communicate()


def _watch(rank: psutil.Process, timeout: float, message: str) -> None:
    pause, looks_in_vain, used = timeout / LOOKS, 0, 0.0
    # Looks are counted, and not seconds, so that the time for which the whole job is suspended is not.
    while looks_in_vain < LOOKS:
        has_beaten = select.select([sys.stdin], [], [], pause)[0]
        if has_beaten and not os.read(sys.stdin.fileno(), 4096):
            return  # The rank has ended.
        used_before, used = used, sum(rank.cpu_times()[:2])
        excused = used - used_before > BUSY_SHARE * pause or rank.status() == psutil.STATUS_STOPPED
        looks_in_vain = 0 if has_beaten or excused else looks_in_vain + 1
    # The log may lie on the filesystem that hangs.
    telling = threading.Thread(target=os.write, args=(sys.stderr.fileno(), f"{message}\n".encode()), daemon=True)
    telling.start()
    telling.join(2)
    rank.send_signal(signal.SIGKILL)


if __name__ == "__main__":
    with suppress(psutil.NoSuchProcess):
        _watch(psutil.Process(int(sys.argv[1])), float(sys.argv[2]), sys.argv[3])
