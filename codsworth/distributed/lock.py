"""One job to a folder, without flock, which shared filesystems often lack.

The lock is a file that names its owner, who rewrites a counter in it every few seconds. A newcomer on the same machine
asks whether that process lives; one on another node watches the counter, so that no two clocks are compared.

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
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import NamedTuple

import psutil
from loguru import logger

from codsworth.distributed.launch import slurm_job
from codsworth.distributed.world import World
from codsworth.errors import UserError
from codsworth.files import aside

BEAT_SECONDS = 2.0
STALE_SECONDS = 30.0


class Busy(UserError):
    """A live job holds the lock."""


class Process(NamedTuple):
    machine: str
    pid: int
    born: float  # Process ids are used again.


@dataclass(frozen=True)
class Owner:
    """The content of the file, as JSON."""

    host: str
    process: Process
    job: tuple[str, int] | None  # its Slurm job, and how often that had restarted
    beat: int = 0
    folder: int | None = None  # the inode of the folder that it holds, which a copy does not share


@contextmanager
def locked(folder: Path, world: World) -> Iterator[None]:
    """Hold `folder` for this process, or raise Busy."""
    folder.mkdir(parents=True, exist_ok=True)
    path, owner = folder / "lock", replace(_identity(), folder=folder.stat().st_ino)
    with world.idle():
        _acquire(path, owner)
    done = threading.Event()

    def beat() -> None:
        count = 0
        while not done.wait(BEAT_SECONDS):
            count += 1
            if (found := _read(path)) and found.process != owner.process:
                logger.error(f"Another job took {folder} while this one was frozen. Stopping.")
                os._exit(1)
            with suppress(OSError), path.open("r+") as file:  # in place, so that it works on a full disk
                json.dump(asdict(replace(owner, beat=count)), file)

    def release() -> None:
        done.set()
        if (found := _read(path)) and found.process == owner.process:
            with suppress(OSError):
                path.unlink()

    threading.Thread(target=beat, name="lock", daemon=True).start()
    world.watchdog.cleanups.append(release)
    try:
        yield
    finally:
        world.watchdog.cleanups.remove(release)
        release()


def _identity() -> Owner:
    machine = socket.gethostname()
    with suppress(OSError):  # Containers may share a hostname and not their process ids.
        machine = Path("/proc/sys/kernel/random/boot_id").read_text().strip() + os.readlink("/proc/self/ns/pid")
    return Owner(socket.gethostname(), Process(machine, os.getpid(), psutil.Process().create_time()), slurm_job())


def _acquire(path: Path, owner: Owner) -> None:
    while True:
        try:
            with path.open("x") as file:
                json.dump(asdict(owner), file)
            return
        except FileExistsError:
            found = _read(path)
        if found is None:  # Its owner is writing it, or was killed doing so.
            time.sleep(BEAT_SECONDS)
            if not (found := _read(path)) and _is_someone_elses(path):
                raise UserError(
                    f"{path} is not our lock, and would be written over. Move it, or choose another folder."
                )
        if found and _alive(path, found, owner):
            raise Busy(
                f"{path.parent} is in use by process {found.process.pid} on {found.host}. "
                "Wait for that job, stop it, or choose another folder."
            )
        if _read(path) == found:
            with suppress(FileNotFoundError):  # Of two newcomers, only one can rename it.
                path.rename(aside(path)).unlink()


def _alive(path: Path, found: Owner, own: Owner) -> bool:
    if found.process.machine == own.process.machine:
        if found.folder not in (None, own.folder):
            return False  # This is a copy of a live run.
        with suppress(psutil.Error):
            process = psutil.Process(found.process.pid)
            return abs(process.create_time() - found.process.born) < 2 and process.status() != psutil.STATUS_ZOMBIE
        return False
    if found.job and own.job and found.job[0] == own.job[0] and found.job[1] < own.job[1]:
        return False  # an earlier life of this Slurm job
    logger.info(f"{path.parent} was locked on {found.host}. Watching for {STALE_SECONDS:g} s whether that job lives.")
    deadline = time.monotonic() + STALE_SECONDS
    while time.monotonic() < deadline and path.exists():
        time.sleep(BEAT_SECONDS / 4)
        if _read(path) not in (found, None):
            return True
    return False


def _read(path: Path) -> Owner | None:
    try:
        fields = json.loads(path.read_bytes())
        return Owner(fields["host"], Process(*fields["process"]), fields["job"], fields["beat"], fields.get("folder"))
    except (OSError, ValueError, KeyError, TypeError):
        return None


def _is_someone_elses(path: Path) -> bool:
    """Ours begins as all of ours do, however early it was cut short. A crash may also leave it as zeros."""
    ours = b'{"host": '
    with suppress(FileNotFoundError):
        return path.is_dir() or not ours.startswith(path.read_bytes()[: len(ours)].rstrip(b"\0"))
    return False
