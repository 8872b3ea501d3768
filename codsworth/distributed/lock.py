"""One job to a folder, without flock, which shared filesystems often lack.

The lock is a JSON file that names its owner, who rewrites a counter in it every few seconds. A newcomer on the same
machine asks whether that process lives; one on another node watches the counter, so that no two clocks are compared.

filelock's lease does much the same, but takes over from a dead owner only by an atomic exchange of two names, which
network filesystems refuse. There, a killed job's folder would stay locked for good.
"""

import json
import os
import socket
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import psutil
from loguru import logger

from codsworth.distributed.launch import slurm_job
from codsworth.distributed.world import World
from codsworth.errors import UserError
from codsworth.files import aside

BEAT_SECONDS = 2.0
STALE_SECONDS = 30.0
Owner = dict[str, Any]


class Busy(UserError):
    """A live job holds the lock."""


@contextmanager
def locked(folder: Path, world: World) -> Iterator[None]:
    """Hold `folder` for this process, or raise Busy."""
    folder.mkdir(parents=True, exist_ok=True)
    path = folder / "lock"
    own = this_process() | {"folder": folder.stat().st_ino}  # which a copy of the folder does not have
    with world.idle():
        _acquire(path, own)
    released = threading.Event()

    def beat() -> None:
        while not released.wait(BEAT_SECONDS):
            if (_read(path) or own)["process"] != own["process"]:
                logger.error(f"Another job took {folder} while this one was frozen. Stopping.")
                os._exit(1)
            own["beat"] += 1
            with suppress(OSError), path.open("r+") as file:  # in place, so that it works on a full disk
                json.dump(own, file)

    def release() -> None:
        released.set()
        with suppress(OSError):
            if _read(path).get("process") == own["process"]:
                path.unlink()

    threading.Thread(target=beat, name="lock", daemon=True).start()
    world.heartbeat.cleanups.append(release)
    try:
        yield
    finally:
        world.heartbeat.cleanups.remove(release)
        release()


def this_process() -> Owner:
    machine = host = socket.gethostname()
    with suppress(OSError):  # Containers may share a hostname and not their process ids.
        machine = Path("/proc/sys/kernel/random/boot_id").read_text().strip() + os.readlink("/proc/self/ns/pid")
    process = [machine, os.getpid(), psutil.Process().create_time()]  # Process ids are used again.
    return {"host": host, "process": process, "job": slurm_job(), "beat": 0}


def has_ended(found: Owner, own: Owner) -> bool:
    """Whether that is certain: it was a process on this machine, or this Slurm job before it was requeued."""
    machine, pid, created = found["process"]
    if machine == own["process"][0]:
        with suppress(psutil.Error):
            process = psutil.Process(pid)
            return abs(process.create_time() - created) >= 2 or process.status() == psutil.STATUS_ZOMBIE
        return True
    return bool(found["job"] and own["job"] and found["job"][0] == own["job"][0] and found["job"][1] < own["job"][1])


def _acquire(path: Path, own: Owner) -> None:
    while True:
        with suppress(FileExistsError), path.open("x") as file:
            return json.dump(own, file)
        if not (found := _read(path)):  # Its owner is writing it, or was killed doing so.
            time.sleep(BEAT_SECONDS)
            found = _read(path)
        if found and _is_alive(path, found, own):
            raise Busy(
                f"{path.parent} is in use by process {found['process'][1]} on {found['host']}. "
                "Wait for that job, stop it, or choose another folder."
            )
        with suppress(FileNotFoundError):
            # A lock begins like this, however early it was cut short. A crash may also leave it as zeros.
            if path.is_dir() or not b'{"host": '.startswith(path.read_bytes()[:9].rstrip(b"\0")):
                raise UserError(f"{path} is not our lock, and would be overwritten. Move it, or choose another folder.")
            if _read(path) == found:
                path.rename(aside(path)).unlink()  # Of two newcomers, only one can rename it.


def _is_alive(path: Path, found: Owner, own: Owner) -> bool:
    if has_ended(found, own):
        return False
    if found["process"][0] == own["process"][0]:
        return found.get("folder") in (None, own["folder"])  # Otherwise this is a copy of a live run.
    logger.info(f"{path.parent} was locked on {found['host']}. Waiting up to {STALE_SECONDS:g} s for its heartbeat.")
    deadline = time.monotonic() + STALE_SECONDS
    while time.monotonic() < deadline and path.exists():
        time.sleep(BEAT_SECONDS / 4)
        if _read(path) not in (found, {}):
            return True
    return False


def _read(path: Path) -> Owner:
    """Empty if there is no whole lock."""
    with suppress(OSError, ValueError, TypeError):
        owner = json.loads(path.read_bytes())
        if {"host", "process", "job"} <= set(owner):
            return owner
    return {}
