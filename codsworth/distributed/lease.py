"""One job to a folder in a bucket. As with lock.py, its owner rewrites a counter, and a newcomer watches that."""

import json
import os
import threading
import time
import uuid
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

from loguru import logger

from codsworth import bucket
from codsworth import bucket_client as client
from codsworth.distributed.lock import Busy, Owner, has_ended, this_process
from codsworth.errors import CodsworthError

BEATS = 6  # in the time after which a lease lapses


@dataclass
class Lease:
    """The right to write, which any rank can use."""

    url: str
    id: str

    def owner(self) -> Owner:
        """Empty if the lease has been deleted or damaged. Its holder's next beat mends that."""
        with suppress(ValueError):
            return json.loads(client.read(self.url))
        return {}

    def check(self) -> None:
        if self.owner().get("id", self.id) != self.id:
            logger.error(f"Another job took {os.path.dirname(self.url)} while this one was out of touch. Stopping.")
            os._exit(1)

    def upload(self, file: Path, is_final: bool = False, folder: Path | None = None) -> None:
        """A file that will never change is marked as a true copy, and so is not fetched again."""
        info = client.upload(bucket.to_url((folder or file.parent) / file.name), file, self.check)
        if is_final:
            os.utime(file, (0, client.version(info)))

    def remove(self, files: list[Path]) -> None:
        for file in files:
            self.check()
            client.remove(bucket.to_url(file))


@contextmanager
def leased(folder: Path, seconds: float) -> Iterator[Lease]:
    """Hold the bucket's `folder`, or raise Busy. The lease is never deleted, so it also marks that folder as ours."""
    lease = Lease(bucket.to_url(folder / bucket.LEASE), uuid.uuid4().hex)
    own: Owner = this_process() | {"id": lease.id, "seconds": seconds}

    def check_unchanged() -> None:
        now = lease.owner()
        if now != found and now.get("seconds") and now["id"] != lease.id:
            raise Busy(f"{folder} is in use by a job on {now['host']}. Wait for it, stop it, or choose another folder.")

    def write(guard: Callable[[], None] = lease.check) -> None:
        own["beat"] += 1
        client.upload(lease.url, json.dumps(own).encode(), guard)

    if (found := lease.owner()).get("seconds") and not has_ended(found, own):
        logger.info(f"{folder} was leased on {found['host']}. Waiting up to {found['seconds']:g} s for its heartbeat.")
        deadline = time.monotonic() + found["seconds"]
        while time.monotonic() < deadline and lease.owner() == found:
            time.sleep(0.5)
    write(check_unchanged)
    released = threading.Event()

    def beat() -> None:
        with suppress(CodsworthError):  # Whatever next writes there reports it.
            while not released.wait(seconds / BEATS):
                write()
            own["seconds"] = 0
            write()

    heart = threading.Thread(target=beat, name="lease", daemon=True)
    heart.start()
    try:
        yield lease
    finally:
        released.set()
        heart.join(seconds)
