"""From a reader's records to clean documents, in pieces small enough to tokenize in constant memory."""

import itertools
import re
import tempfile
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from codsworth import hub
from codsworth.config.schema import DataConfig
from codsworth.errors import DISK_FULL, CodsworthError, UserError, causes, first_line
from codsworth.prepare.readers import READERS
from codsworth.prepare.records import Bad, Broken, Record
from codsworth.prepare.splits import TRAIN, VALIDATION, canonical
from codsworth.prepare.streams import Input, count_lines

LONG = 1_000_000  # A document with more characters than this is streamed, and never held out whole.
PIECE = 1 << 16
# Tokenizers split words first, and no word spans these places. So a cut here changes no token.
SAFE_CUT = re.compile(r"(?<=[!-~])(?= [!-~])|(?<=\S\n)(?=\S)")
_MIXED_SPLITS = 'has training and held-out rows, by its field "split". Give each a file, or set data.splits=false'
_UNDECODED = re.compile("[\ud800-\udfff]+")


class Document(NamedTuple):
    """A document, or a stretch of a long one."""

    pieces: list[str] | list[np.ndarray]  # texts, or arrays of ids
    closed: bool
    long: bool
    line: int = 1  # at which it begins, within the range that is read


def documents(source: Input, data: DataConfig, end_id: int, skipped: Counter[str]) -> Iterator[Document]:
    """`skipped` counts what is left out, by cause."""
    return _of_ids(source, data, end_id) if source.format == "bin" else _of_text(source, data, skipped)


def read_records(source: Input, data: DataConfig) -> Iterator[Record]:
    splits = set()
    with reading(source):
        for record in READERS[source.format](source, data):
            if data.splits and isinstance(record.fields, dict) and "split" in record.fields:
                splits.add(canonical(str(record.fields["split"])))
                if TRAIN in splits and splits & {VALIDATION, "test"}:
                    raise Broken(record.line, _MIXED_SPLITS)
            yield record


def _of_text(source: Input, data: DataConfig, skipped: Counter[str]) -> Iterator[Document]:
    trim = source.format == "text" and bool(data.separator)  # The line breaks around a separator belong to it.
    long = source.format == "text" and not trim and not source.is_whole
    pending: str | None = None
    first = 1
    for line, text, closed in _texts(source, data, skipped):
        if pending is None or not (pending or long):
            first = line + (len(text) - len(text.lstrip("\n")) if trim else 0)
        text = (pending or "") + text
        if trim:
            text = text if long else text.lstrip("\n")
            text = text.rstrip("\n") if closed else text
        long = long or len(text) > LONG
        pending = text
        if long:
            pieces = _cut(text)
            pending = None if closed else pieces.pop()
            for index, piece in enumerate(pieces, 1):
                yield Document([piece], closed and index == len(pieces), True, first)
        elif closed and text.strip():
            yield Document(_cut(text), True, False, first)
        elif closed and not trim:
            skipped["null or empty texts"] += 1
        if closed:
            pending = None
            long = False
    if pending is not None:  # The next part goes on with this document.
        yield Document([pending], False, True)


def _cut(text: str) -> list[str]:
    pieces = []
    start = 0
    while len(text) - start > 2 * PIECE:
        safe = SAFE_CUT.search(text, start + PIECE, start + 2 * PIECE)
        stop = safe.start() if safe else start + 2 * PIECE
        pieces.append(text[start:stop])
        start = stop
    return [*pieces, text[start:]]


def _texts(source: Input, data: DataConfig, skipped: Counter[str]) -> Iterator[tuple[int, str, bool]]:
    """Each sound record's line and text, and whether it ends a document."""
    for line, content, closed, _ in read_records(source, data):
        if isinstance(content, str) and (at := undecoded_at(content)) is not None:
            if source.format == "text" and data.skip_bad:
                content, stretches = _UNDECODED.subn("", content)
                skipped[f"stretches of undecodable bytes in {source.name}"] += stretches
            else:
                line += content.count("\n", 0, at) if source.format == "text" else 0
                content = Bad(f"is not valid {data.encoding}. Set data.encoding (cp1252 is usual on Windows)")
        if isinstance(content, list):
            content = Bad("holds messages, in a corpus of plain text. Give each kind an entry of data.mixture")
        if isinstance(content, Bad):
            pass_over(source, line, content.problem, data, skipped)
        else:
            yield line, content if isinstance(content, str) else "", closed


def pass_over(source: Input, line: int, problem: str, data: DataConfig, skipped: Counter[str]) -> None:
    """Counts a bad record, if that is allowed."""
    if not data.skip_bad:
        raise refusal(source, line, f"{problem}, or set data.skip_bad=true")
    skipped[f"bad records in {source.name}"] += 1


def undecoded_at(text: str) -> int | None:
    try:
        if not text.isascii():
            text.encode()
    except UnicodeEncodeError as error:
        return error.start
    return None


def _of_ids(source: Input, data: DataConfig, end_id: int) -> Iterator[Document]:
    pending = None
    long = False
    for _, block, ends_document, _ in read_records(source, data):
        assert isinstance(block, np.ndarray)
        for before, stop in itertools.pairwise([-1, *np.flatnonzero(block == end_id).tolist(), len(block)]):
            ids = block[before + 1 : stop]
            closed = stop < len(block) or ends_document
            ids = ids if pending is None else np.concatenate([pending, ids])
            if long := long or len(ids) > LONG:
                yield Document([ids[:-1]], False, True)
                ids = ids[-1:]  # so that the stretch which closes the document is never empty
            if closed and len(ids):
                yield Document([ids], True, long)
            pending, long = (None, False) if closed else (ids, long)


def refusal(source: Input, line: int, problem: str) -> UserError:
    return UserError(f"{source.name}:{line + count_lines(replace(source, start=0, stop=source.start))} {problem}.")


@contextmanager
def reading(source: Input) -> Iterator[None]:
    """Turns whatever goes wrong with a file into one message that names it."""
    try:
        yield
    except Broken as error:
        raise refusal(source, *error.args) from None
    except CodsworthError:
        raise
    except ImportError as error:
        raise UserError(f"Reading {source.name} needs {error.name}: pip install xopen charset-normalizer.") from None
    except UnicodeError as error:
        raise UserError(f"{source.name} cannot be decoded ({error}). Set data.encoding, or copy it again.") from None
    except Exception as error:  # Each decompressor, and Arrow, has errors of its own for a damaged file.
        if isinstance(error, OSError) and error.errno in DISK_FULL:
            raise OSError(error.errno, error.strerror, tempfile.gettempdir()) from error  # while it was unpacked
        if any(type(cause).__module__.startswith(("huggingface_hub", "httpx")) for cause in causes(error)):
            raise hub.unavailable(source.name, error) from None
        raise UserError(
            f"{source.name} cannot be read as {source.format}: {first_line(error)}. "
            "If it is truncated or damaged, copy it again; if it is something else, set data.format."
        ) from None
