"""From a file, or a range of one, to bytes or text: decompression, byte-order marks and line ends."""

import bz2
import codecs
import gzip
import io
import lzma
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import IO, Any

from codsworth.data.prepare import remote
from codsworth.errors import UserError, require

COMPRESSED = (".gz", ".gzip", ".zst", ".zstd", ".bz2", ".xz")
_MARKS = [
    (codecs.BOM_UTF8, "utf-8-sig"),
    (codecs.BOM_UTF32_LE, "utf-32"),
    (codecs.BOM_UTF32_BE, "utf-32"),
    (codecs.BOM_UTF16_LE, "utf-16"),
    (codecs.BOM_UTF16_BE, "utf-16"),
]


@dataclass(frozen=True)
class Input:
    """A file, or the part of it from `start` to `stop`: in bytes, or for Parquet in row groups."""

    name: str  # a path or a hub URL
    format: str
    size: int
    modified: int = 0
    start: int = 0
    stop: int | None = None

    @staticmethod
    def local(path: Path, format: str) -> "Input":
        status = path.stat()
        return Input(str(path), format, status.st_size, status.st_mtime_ns)

    @property
    def is_whole(self) -> bool:
        return not self.start and self.stop is None


def decompressor(head: bytes) -> Any:
    """By content, since downloads often lose or gain an extension."""
    if head.startswith(b"\x1f\x8b\x08"):
        return gzip.open
    if head.startswith(b"BZh") and head[4:10] in (b"1AY&SY", b"\x17rE8P\x90"):
        return bz2.open
    if head.startswith(b"\xfd7zXZ\x00"):
        return lzma.open
    if head.startswith(b"\x28\xb5\x2f\xfd") or head[1:4] == b"\x2a\x4d\x18":
        # Unlike the zstandard package, pyarrow reports a truncated frame.
        return lambda raw: require("pyarrow", "data", "A zstd file").CompressedInputStream(raw, "zstd")
    return None


def marked_encoding(head: bytes) -> str | None:
    return next((encoding for mark, encoding in _MARKS if head.startswith(mark)), None)


@contextmanager
def open_raw(source: Input) -> Iterator[tuple[IO[bytes], Any]]:
    """The whole file as stored, and the function that decompresses it, if it needs one."""
    path = remote.local_path(source.name)
    with path.open("rb") if path else remote.stream(source.name) as raw:
        decompress = decompressor(raw.read(10))
        raw.seek(0)
        yield raw, decompress


@contextmanager
def open_bytes(source: Input) -> Iterator[io.BufferedReader]:
    with open_raw(source) as (raw, decompress), ExitStack() as stack:
        raw.seek(source.start)
        stream = stack.enter_context(decompress(raw)) if decompress else raw
        yield io.BufferedReader(_Range(stream, None if source.stop is None else source.stop - source.start), 1 << 20)


@contextmanager
def open_text(source: Input, encoding: str) -> Iterator[io.TextIOWrapper]:
    """Every line end becomes \\n. Undecodable bytes become surrogates, so that the reader can name their line."""
    with open_bytes(source) as stream:
        head = b"" if source.start else stream.peek(1024)[:1024]
        marked = marked_encoding(head)
        if head.startswith((b"PK\x03\x04", b"%PDF")) or head[257:262] == b"ustar":
            raise UserError(f"{source.name} is an archive or a document, not text. Unpack or export it first.")
        if (
            head.count(0) > len(head) // 16
            and not marked
            and not codecs.lookup(encoding).name.startswith(("utf-16", "utf-32"))
        ):
            raise UserError(f"{source.name}:1 is not {encoding} text. If it is UTF-16, set data.encoding=utf-16-le.")
        if not marked and not source.start and _is_plainly_utf8(stream.peek(1)):
            encoding = "utf-8"  # A legacy encoding is given for some files of a folder, and would garble the others.
        yield io.TextIOWrapper(stream, marked or encoding, errors="surrogateescape")


def _is_plainly_utf8(head: bytes) -> bool:
    try:
        return not codecs.getincrementaldecoder("utf-8")().decode(head).isascii()
    except UnicodeError:
        return False


def lines_before(source: Input) -> int:
    """What to add to a line number within a range. Only an error message needs this."""
    if not source.start or source.format == "parquet":
        return 0
    with open_bytes(Input(source.name, source.format, source.size, stop=source.start)) as stream:
        return sum(block.count(b"\n") for block in iter(lambda: stream.read(1 << 20), b""))


class _Range(io.RawIOBase):
    def __init__(self, stream: IO[bytes], left: int | None) -> None:
        self._stream, self._left = stream, left

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        data = self._stream.read(len(buffer) if self._left is None else min(len(buffer), self._left))
        buffer[: len(data)] = data
        if self._left is not None:
            self._left -= len(data)
        return len(data)
