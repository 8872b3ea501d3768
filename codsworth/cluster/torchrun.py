"""`python -m codsworth.cluster.torchrun ...` is torchrun, except that it hands Slurm's warning on to its ranks.

Most clusters signal only the task's own process, which is the launcher. torchrun's --signals-to-handle would pass the
warning on too, but as a shutdown: it signals each rank's compilers and loaders as well, kills the ranks 30 s later
(torch 2.11 has no setting for that), and exits with a traceback even when they have all saved.
"""

import os
import signal
import threading
import time
from contextlib import suppress

import psutil

from codsworth.distributed.signals import WARNINGS


def main() -> None:
    # The ranks inherit this mask, so a warning that finds one still starting waits until it has its handlers.
    signal.pthread_sigmask(signal.SIG_BLOCK, WARNINGS)
    threading.Thread(target=_pass_on_warnings, daemon=True).start()
    from torch.distributed import run  # only now, so that every thread of torch's has the mask too

    run.main()


def _pass_on_warnings() -> None:
    while True:
        number = signal.sigwait(WARNINGS)
        while not (ranks := _started_ranks()):
            time.sleep(0.1)
        for rank in ranks:  # One would do: the ranks agree among themselves to stop.
            with suppress(psutil.NoSuchProcess):
                rank.send_signal(number)


def _started_ranks() -> list[psutil.Process]:
    """torchrun gives each rank a session of its own, which tells them from any program that an import runs."""
    ranks = []
    for child in psutil.Process().children():
        with suppress(ProcessLookupError):
            if os.getsid(child.pid) == child.pid:
                ranks.append(child)
    return ranks


if __name__ == "__main__":
    main()
