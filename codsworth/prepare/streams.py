"""From a file, or a range of one, to bytes or text.

xopen and charset-normalizer are imported where they are used, so that a bare GPU image needs neither for the default
corpus.
"""

import io
import os
import re
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import IO, Any

from codsworth import bucket, bucket_client
from codsworth.errors import UserError
from codsworth.prepare import remote

# What a clone has in place of a large file, and the command that fetches the file.
_POINTERS = {"version https://git-lfs.github.com/spec/": "git lfs pull", "/annex/objects/": "git annex get"}
_CONTAINERS = {
    rb"WARC/\d|filedesc://": "a web archive (WARC or WET)",
    rb"\x93NUMPY": "a NumPy array",
    rb"PK\x03\x04": "a zip archive, such as a .docx, .epub, .npz or .pt file",
    rb".{257}ustar[\0 ]": "a tar archive",
    rb"%PDF-": "a PDF document",
    rb"\{\\rtf": "an RTF document",
    rb"SQLite format": "an SQLite database",
    rb"\x89HDF": "an HDF5 file",
    rb"LITPKDS": "a chunk of litgpt's",
    rb"From \S+ +\w{3} \w{3} +\d+ \d\d:": "a mailbox (mbox)",
}


@dataclass(frozen=True)
class Input:
    """A file, or the part of it from `start` to `stop`: in bytes, or for Parquet in row groups."""

    name: str  # a path or a URL
    format: str
    size: int
    modified: int = 0
    start: int = 0
    stop: int | None = None
    plain: bool = False  # known to be uncompressed UTF-8
    index: int = 0  # among its store's inputs

    @staticmethod
    def local(path: Path, format: str, plain: bool = False) -> "Input":
        status = path.stat()
        return Input(bucket.to_url(path), format, status.st_size, status.st_mtime_ns, plain=plain)

    @property
    def is_whole(self) -> bool:
        return not self.start and self.stop is None


def unpacked_name(name: str) -> str:
    return re.sub(r"(?i)\.(gz|gzip|zstd?|bz2|xz)$", "", name)


@contextmanager
def open_stored(source: Input) -> Iterator[IO[bytes]]:
    """The whole file, as it is stored. It has no name, so xopen goes by the content: downloads lose extensions."""
    path = remote.local_path(source.name)
    stream: Any = bucket_client.stream if (is_url := bucket.is_url(source.name)) else remote.stream
    with open(os.open(path, os.O_RDONLY), "rb") if path and not is_url else stream(source.name, source.size) as stored:
        if source.size < 1024:
            content = stored.read().decode("latin-1")
            for opening, command in _POINTERS.items():
                if content.startswith(opening):
                    raise UserError(f"{source.name} is a pointer, and not the data. Run `{command}` in its clone.")
            stored.seek(0)
        yield stored


@contextmanager
def open_unpacked(source: Input) -> Iterator[tuple[IO[bytes], bool]]:
    """The whole file, and whether it is being decompressed on the way, in which case it cannot seek."""
    from xopen import xopen

    known = "zst" if source.name.endswith(".zst") else None  # The content of pzstd's files does not tell.
    with open_stored(source) as stored, xopen(stored, "rb", threads=0, format=known) as stream:
        yield stream, stream is not stored


@contextmanager
def open_bytes(source: Input) -> Iterator[io.BufferedReader]:
    with open_unpacked(source) as (stream, _):
        if source.start:
            stream.seek(source.start)
        yield io.BufferedReader(_Range(stream, (source.stop or sys.maxsize) - source.start), 1 << 20)


@contextmanager
def open_text(source: Input, encoding: str) -> Iterator[IO[str]]:
    if source.plain:
        with open(source.name, encoding="utf-8", errors="surrogateescape") as text:
            yield text
        return
    with open_bytes(source) as stream:
        # Only UTF-8 files are cut into ranges.
        yield (
            io.TextIOWrapper(stream, "utf-8", "surrogateescape")
            if source.start
            else as_text(stream, source.name, encoding)
        )


def as_text(stream: Any, name: str, encoding: str) -> IO[str]:
    """Every line end becomes \\n. Undecodable bytes become surrogates, so that the reader can name their line."""
    head = stream.peek()[:1024]
    encoding = encoding_of(head, encoding)
    opening = head.decode(encoding, "replace")
    refuse_container(name, head)
    if opening.count("\0") > len(opening) // 16:
        raise UserError(
            f"{name}:1 is not {encoding} text. If it is an archive or a document, unpack or export it first. "
            "If it is UTF-16, set data.encoding=utf-16-le."
        )
    return io.TextIOWrapper(stream, encoding, "surrogateescape")


def refuse_container(name: str, head: bytes) -> None:
    """By its first bytes, whatever it is called."""
    for pattern, what in _CONTAINERS.items():
        if re.match(pattern, head, re.DOTALL):
            raise UserError(
                f"{name}:1 is {what}, which Codsworth does not read. Unpack or export its text first, as JSON Lines or "
                "plain text; datatrove does that for a web crawl. Write an array of ids with numpy's tofile."
            )


def encoding_of(head: bytes, stated: str) -> str:
    """That of the byte-order mark, if there is one."""
    from charset_normalizer.utils import identify_sig_or_bom

    marked, _ = identify_sig_or_bom(head)
    return "utf-8-sig" if marked == "utf_8" else marked or stated


def count_lines(source: Input) -> int:
    """In a range of a file. A reader counts from the range's start, except for Parquet's rows."""
    if source.stop == 0 or source.format == "parquet":
        return 0
    with open_bytes(source) as stream:
        return sum(block.count(b"\n") for block in iter(stream.read1, b""))


@dataclass
class _Range(io.RawIOBase):
    """The next `left` bytes of a stream."""

    stream: IO[bytes]
    left: int

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: memoryview) -> int:  # type: ignore[override]
        data = self.stream.read(min(len(buffer), self.left))
        buffer[: len(data)] = data
        self.left -= len(data)
        return len(data)
