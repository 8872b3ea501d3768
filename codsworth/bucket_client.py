"""Requests to a bucket, through fsspec: with one message for a refusal, and with patience for an outage."""

import errno
import io
import os
import re
import time
import zlib
from collections.abc import Callable
from contextlib import suppress
from functools import cache
from pathlib import Path
from typing import Any

from loguru import logger

from codsworth.errors import DISK_FULL, CodsworthError, UserError, first_line
from codsworth.files import Json, aside

PATIENCE_SECONDS = 1800
CHUNK = 16 << 20  # bytes of an upload in one request, of which four are in memory at a time
_BUSY = errno.EBUSY, errno.EIO, 121  # what s3fs makes of throttling and 5xx; the last is Linux's EREMOTEIO
_failing_since: dict[str, float | None] = {}  # for each bucket that has ever answered


@cache
def _filesystem(bucket: str, process: int) -> Any:
    """A client does not survive a fork."""
    import fsspec

    try:
        return fsspec.url_to_fs(bucket, use_listings_cache=False, skip_instance_cache=True)[0]
    except ImportError as error:
        raise UserError(f"{bucket} needs a package: {first_line(error)}. For S3, that is the [s3] extra.") from None
    except ValueError as error:
        raise UserError(f"{bucket} is no URL that fsspec knows: {first_line(error)}. Check its scheme.") from None


def request(url: str, attempt: Callable[[Any, str], Any]) -> Any:
    """Call attempt(filesystem, key). A bucket that has never answered may be misnamed, and is not waited for."""
    bucket = "/".join(url.split("/")[:3])
    began = None
    while True:
        try:
            filesystem = _filesystem(bucket, os.getpid())
            result = attempt(filesystem, filesystem._strip_protocol(url))
            _failing_since[bucket] = None
            return result
        except CodsworthError:
            raise
        except Exception as error:
            cause = first_line(error)
            number = getattr(error, "errno", None)
            if number in DISK_FULL or (isinstance(error, FileNotFoundError) and error.filename):  # on this machine
                raise
            is_refusal = isinstance(error, PermissionError) or number in (errno.EROFS, errno.ENOSYS, errno.ENOTDIR)
            if is_refusal or not (bucket in _failing_since or number in _BUSY):
                raise UserError(
                    f"{url} cannot be used: {cause}. Check the bucket's name, your rights to it, and the credentials "
                    "and endpoint in the environment."
                ) from None
        if not began:
            logger.warning(f"Waiting for {url}: {cause}.")
            began = _failing_since[bucket] = _failing_since.get(bucket) or time.monotonic()
        if (waited := time.monotonic() - began) > PATIENCE_SECONDS:
            raise CodsworthError(f"{url} has failed for {waited / 60:.0f} minutes: {cause}. The same command resumes.")
        time.sleep(min(0.1 + waited, 3))


def listing(url: str) -> dict[str, Json]:
    """Each object at or under `url`, by its own URL. A key that could lead out of a local folder is left out."""

    def attempt(filesystem: Any, key: str) -> dict[str, Json]:
        found = {key: filesystem.info(key)} if filesystem.isfile(key) else filesystem.find(key, detail=True)
        return {url + name[len(key) :]: info for name, info in found.items() if info["type"] == "file"}

    return {name: info for name, info in request(url, attempt).items() if not re.search(r"/\.\.(/|$)|/$", name)}


def version(info: Json) -> int:
    """A number that changes with the object. A local copy has it for its modification time, in seconds."""
    return 1 + zlib.crc32(repr(list(map(info.get, ("size", "ETag", "etag", "mtime")))).encode()) // 4


def read(url: str) -> bytes:
    """Empty if there is no such object."""

    def attempt(filesystem: Any, key: str) -> bytes:
        with suppress(FileNotFoundError):
            return filesystem.cat_file(key)
        return b""

    return request(url, attempt)


def download(url: str, file: Path, info: Json) -> None:
    """An object that has been deleted meanwhile leaves no file."""
    file.parent.mkdir(parents=True, exist_ok=True)
    partial = aside(file)

    def attempt(filesystem: Any, key: str) -> None:
        with suppress(FileNotFoundError):
            filesystem.get_file(key, str(partial))
            os.utime(partial, (0, version(info)))
            partial.replace(file)

    request(url, attempt)


def upload(url: str, content: Path | bytes, guard: Callable[[], object] = bool) -> Json:
    """Write an object whole, or not at all. On S3, only if it is still as it was before `guard` last returned.

    So a job that freezes here, and wakes after another has taken over, cannot overwrite what that one wrote.
    """

    def attempt(filesystem: Any, key: str) -> Json:
        before = None
        with suppress(FileNotFoundError):
            before = filesystem.info(key)
        guard()
        target = key
        options: Json = {}
        if not filesystem.async_impl:  # It has folders, and shows a file while that is being written.
            filesystem.makedirs(os.path.dirname(key), exist_ok=True)
            target = str(aside(Path(key)))
        elif "s3" in filesystem.protocol:  # s3fs sends IfMatch only with an upload in one part.
            create = {"mode": "create", "chunksize": CHUNK, "max_concurrency": 4}
            options = {"IfMatch": before["ETag"], "chunksize": 2**31} if before else create
        if isinstance(content, bytes):
            filesystem.pipe_file(target, content, **options)
        else:
            filesystem.put_file(str(content.resolve(strict=True)), target, **options)
        if target != key:
            filesystem.mv(target, key)
        return filesystem.info(key)

    return request(url, attempt)


def remove(url: str) -> None:
    def attempt(filesystem: Any, key: str) -> None:
        with suppress(FileNotFoundError):
            filesystem.rm_file(key)

    request(url, attempt)


def copy(url: str, target: str) -> None:
    def attempt(filesystem: Any, key: str) -> None:
        if not filesystem.async_impl:
            filesystem.makedirs(os.path.dirname(target), exist_ok=True)
        filesystem.cp_file(key, target)

    request(url, attempt)


def stream(url: str, size: int) -> io.IOBase:
    """A file that can seek, and reads a megabyte at a time."""
    from fsspec.spec import AbstractBufferedFile

    class Ranges(AbstractBufferedFile):
        def _fetch_range(self, start: int, end: int) -> bytes:
            return request(url, lambda filesystem, key: filesystem.cat_file(key, start=start, end=end))

    return Ranges(None, url, block_size=1 << 20, size=size)
