"""Reading and writing files so that a kill at any moment leaves the old content or the new."""

import errno
import hashlib
import json
import os
import re
import shutil
import uuid
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, BinaryIO

from codsworth.errors import UserError

Json = dict[str, Any]  # a JSON object


def refuse_url(text: str, key: str = "") -> None:
    """As a path, s3://bucket would be a local folder called s3:. The message leaves out what may be a password."""
    if url := re.match(r"([a-zA-Z][\w+.:-]*://)", text):
        raise UserError(f"{key}{url[1]}... is a URL, and only a path on this machine will do here. Copy the files.")
    if slip := re.match(r"[a-z]\w+:/", text):
        raise UserError(f"{key}{slip[0]}... has one slash. Write {slip[0]}/ for a URL, or begin a path with ./")


def aside(path: Path) -> Path:
    """A hidden sibling to write into before renaming, which no other process on any node will choose."""
    return path.with_name(f".{path.name}.{uuid.uuid4().hex[:8]}.tmp")


@contextmanager
def naming(path: Path) -> Iterator[None]:
    """A full disk's error names no file by itself."""
    try:
        yield
    except OSError as error:
        raise OSError(error.errno, error.strerror, str(path)) from error


@contextmanager
def writing(path: Path) -> Iterator[BinaryIO]:
    """A file that is on the disk once this ends."""
    with naming(path):
        with path.open("wb") as file:
            yield file
        sync(path)


@contextmanager
def replacing(path: Path) -> Iterator[BinaryIO]:
    """A file that takes the place of `path` once it is whole."""
    path.parent.mkdir(parents=True, exist_ok=True)
    temporary = aside(path)
    try:
        with naming(path):
            with writing(temporary) as file:
                yield file
            temporary.replace(path)
    finally:
        with suppress(OSError):
            temporary.unlink()


def write_text(path: Path, text: str) -> None:
    with replacing(path) as file:
        file.write(text.encode())


def write_json(path: Path, value: Any) -> None:
    write_text(path, json.dumps(value, indent=2) + "\n")


def read_json(path: Path, if_absent: dict | None = None) -> Any:
    if if_absent is not None and not path.exists():
        return if_absent
    try:
        return json.loads(path.read_bytes())
    except ValueError as error:
        raise UserError(f"{path} is damaged ({error}). Restore it from a copy.") from error


def sync(path: Path) -> None:
    """Flush a file, or a folder's entries, to disk."""
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


def revalidate(folder: Path) -> None:
    """Call this before reading what another node has made. NFS remembers for a minute that a name was missing, unless
    the folder that would hold it is opened."""
    for one in reversed([folder, *folder.parents]):
        with suppress(OSError):
            os.scandir(one).close()


def mkdir_shared(folder: Path) -> None:
    """Other nodes may make it, or its parent, first. Then exist_ok would fail while NFS remembers it as missing."""
    for one in folder.parent, folder:
        with suppress(FileExistsError):
            one.mkdir(parents=True)
    revalidate(folder)


def sha256(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def digest(value: Any) -> str:
    """A hash of a JSON value that ignores the order of its keys."""
    return hashlib.sha256(json.dumps(value, sort_keys=True).encode()).hexdigest()


def check_format(path: Path, found: int, known: int) -> None:
    if found > known:
        raise UserError(f"{path} has format {found}, and this Codsworth reads up to {known}. Upgrade Codsworth.")


@contextmanager
def atomic_output(output: Path) -> Iterator[Path]:
    """A path to make a file or a folder at, which becomes `output` if all goes well. It overwrites nothing."""
    taken = UserError(f"{output} already exists. Choose another --output, or remove it first.")
    # An empty folder holds nothing to lose.
    if output.is_symlink() or (output.exists() and (not output.is_dir() or any(output.iterdir()))):
        raise taken
    output = output.resolve()
    scratch = aside(output)
    try:
        scratch.mkdir(parents=True)
        yield (made := scratch / output.name)
        for file in [*made.glob("*"), made]:
            sync(file)
        if made.is_file():  # Another writer may have been quicker, and a rename would replace its file.
            output.touch(exist_ok=False)
        made.rename(output)
    except FileNotFoundError as error:
        raise UserError(
            f"{output} cannot be made, because {error.filename} is gone or cannot be created. Choose another --output. "
            "If a live run has deleted a checkpoint, copy that first, or raise checkpoint.keep."
        ) from error
    except OSError as error:
        if error.errno in (errno.EEXIST, errno.ENOTEMPTY) and output.exists():
            raise taken from None
        if error.filename and str(scratch) not in f"{error.filename} {error.filename2}":
            raise
        number = error.errno or errno.ENOSPC  # numpy says only that it wrote fewer bytes than it was given.
        raise OSError(number, os.strerror(number), str(output)) from error
    finally:
        shutil.rmtree(scratch, ignore_errors=True)


def read_versioned(path: Path, known: int) -> Any:
    """A JSON file of ours, of a format up to the `known` one."""
    match content := read_json(path):
        case {"format": int(found)}:
            check_format(path, found, known)
            return content
    raise UserError(f"{path} is not ours, or is damaged. Move it, restore it, or use another folder.")
