"""From a file, or a range of one, to bytes or text.

xopen and charset-normalizer are imported where they are used, so that a bare GPU image needs neither to train from a
finished store or on the default corpus.
"""

import codecs
import io
import re
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import IO

from codsworth.errors import UserError
from codsworth.prepare import remote

COMPRESSED = (".gz", ".gzip", ".zst", ".zstd", ".bz2", ".xz")
HEAD_BYTES = 1 << 20
# xopen judges by too few bytes: a file of ids that begins with 35615 passes for gzip, and "BZhang" for bzip2.
_ONLY_LOOKS_PACKED = re.compile(rb"\x1f\x8b(?!\x08)|BZh(?!.(1AY&SY|\x17rE8P\x90))")
_PZSTD = re.compile(rb"[\x50-\x5f]\x2a\x4d\x18")  # the skippable frame with which it begins, unknown to xopen
POINTERS = {  # what a clone has in place of a large file, and the command that fetches the file
    "version https://git-lfs.github.com/spec/": ("Git LFS", "git lfs pull"),
    "/annex/objects/": ("git-annex", "git annex get"),
}


@dataclass(frozen=True)
class Input:
    """A file, or the part of it from `start` to `stop`: in bytes, or for Parquet in row groups."""

    name: str  # a path or a hub URL
    format: str  # "auto" until the content of a file with no known extension has been looked at
    size: int
    modified: int = 0
    start: int = 0
    stop: int | None = None
    plain: bool = False  # known to be uncompressed UTF-8

    @staticmethod
    def local(path: Path, format: str, plain: bool = False) -> "Input":
        status = path.stat()
        return Input(str(path), format, status.st_size, status.st_mtime_ns, plain=plain)

    @property
    def is_whole(self) -> bool:
        return not self.start and self.stop is None


@contextmanager
def open_stored(source: Input) -> Iterator[IO[bytes]]:
    """The whole file, as it is stored."""
    path = remote.local_path(source.name)
    with path.open("rb") if path else remote.stream(source.name, source.size) as stored:
        head = stored.read(64).decode("latin-1")
        for opening, (tool, command) in POINTERS.items():
            if head.startswith(opening) and source.size < 1024:
                raise UserError(f"{source.name} is a {tool} pointer, and not the data. Run `{command}` in its clone.")
        stored.seek(0)
        yield stored


@contextmanager
def open_unpacked(source: Input) -> Iterator[tuple[IO[bytes], bool]]:
    """The whole file, and whether it is being decompressed on the way, in which case it cannot seek."""
    with open_stored(source) as stored:
        head = stored.read(10)
        stored.seek(0)
        if not source.plain and not _ONLY_LOOKS_PACKED.match(head):
            from xopen import xopen

            # Given no name, xopen goes by the content, and downloads often lose or gain an extension.
            nameless = io.BufferedReader(_Range(stored, None))
            with xopen(nameless, "rb", threads=0, format="zst" if _PZSTD.match(head) else None) as unpacked:
                if unpacked is not nameless:
                    yield unpacked, True
                    return
            stored.seek(0)
        yield stored, False


@contextmanager
def open_bytes(source: Input) -> Iterator[io.BufferedReader]:
    with open_unpacked(source) as (stream, _):
        if source.start:
            stream.seek(source.start)
        yield io.BufferedReader(_Range(stream, None if source.stop is None else source.stop - source.start), HEAD_BYTES)


@contextmanager
def open_text(source: Input, encoding: str) -> Iterator[io.TextIOWrapper]:
    with open_bytes(source) as stream:
        # Only UTF-8 files are cut into ranges.
        yield _decoded(stream, "utf-8") if source.start or source.plain else as_text(stream, source.name, encoding)


def as_text(stream: IO[bytes], name: str, encoding: str) -> io.TextIOWrapper:
    """A file from its start, refused if it is plainly not text."""
    buffered = io.BufferedReader(_Range(stream, None), HEAD_BYTES)
    head = buffered.peek(HEAD_BYTES)
    if head.startswith((b"PK\x03\x04", b"%PDF")) or head[257:262] == b"ustar":
        raise UserError(f"{name} is an archive or a document, not text. Unpack or export it first.")
    found = encoding_of(head, encoding)
    if head[:1024].count(0) > len(head[:1024]) // 16 and not found.startswith(("utf-16", "utf-32", "utf-8-sig")):
        raise UserError(f"{name}:1 is not {encoding} text. If it is UTF-16, set data.encoding=utf-16-le.")
    return _decoded(buffered, found)


def encoding_of(head: bytes, given: str) -> str:
    """As data.encoding promises: it yields to a byte-order mark, and to text that is plainly UTF-8."""
    from charset_normalizer.utils import identify_sig_or_bom

    marked, _ = identify_sig_or_bom(head)
    if marked in ("utf_8", "utf_16", "utf_32"):
        return codecs.lookup("utf-8-sig" if marked == "utf_8" else marked).name
    # A legacy encoding is given for some files of a folder, and would garble the others.
    with suppress(UnicodeError):
        if not codecs.getincrementaldecoder("utf-8")().decode(head).isascii():
            return "utf-8"
    return codecs.lookup(given).name


def _decoded(stream: IO[bytes], encoding: str) -> io.TextIOWrapper:
    """Every line end becomes \\n. Undecodable bytes become surrogates, so that the reader can name their line."""
    return io.TextIOWrapper(stream, encoding, errors="surrogateescape")


def lines_before(source: Input) -> int:
    """What to add to a line number within a range. Only an error message needs this."""
    if not source.start or source.format == "parquet":
        return 0
    with open_bytes(Input(source.name, source.format, source.size, stop=source.start)) as stream:
        return sum(block.count(b"\n") for block in iter(lambda: stream.read(HEAD_BYTES), b""))


class _Range(io.RawIOBase):
    """The next `left` bytes of a stream, or all that remain."""

    def __init__(self, stream: IO[bytes], left: int | None) -> None:
        self._stream, self._left = stream, left

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: memoryview) -> int:  # type: ignore[override]
        data = self._stream.read(len(buffer) if self._left is None else min(len(buffer), self._left))
        buffer[: len(data)] = data
        if self._left is not None:
            self._left -= len(data)
        return len(data)
