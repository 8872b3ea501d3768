"""From a reader's records to clean documents, in pieces small enough to tokenize in constant memory."""

import lzma
import re
import zlib
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

import numpy as np

from codsworth.config.schema import DataConfig
from codsworth.data.prepare.readers import READERS, Bad, Broken, Record
from codsworth.data.prepare.streams import Input, lines_before
from codsworth.errors import UserError, first_line

LONG = 1_000_000  # A document with more characters than this is streamed, and never held out whole.
PIECE = 1 << 16
# Tokenizers split words first, and no word spans these places. So a cut here changes no token.
SAFE_CUT = r"(?<=[!-~])(?= [!-~])|(?<=\S\n)(?=\S)"
_SAFE_CUT = re.compile(SAFE_CUT)


class Document(NamedTuple):
    """A document, or a stretch of a long one."""

    pieces: list[Any]  # texts, or arrays of ids
    closed: bool
    long: bool


def documents(source: Input, data: DataConfig, end_id: int, skipped: Counter[str]) -> Iterator[Document]:
    trim = source.format == "text" and bool(data.separator)  # The line breaks around a separator belong to it.
    pending: Any = None
    long = source.format == "text" and not trim and not source.is_whole
    records = _checked(source, data, skipped)
    for _, content, closed in _split_at_ends(records, end_id) if source.format == "bin" else records:
        is_text = isinstance(content, str)
        if pending is not None:
            content = pending + content if is_text else np.concatenate([pending, content])
        if trim:
            content = content if long else content.lstrip("\n")
            content = content.rstrip("\n") if closed else content
        long = long or len(content) > LONG
        pending = content
        if long:
            pieces = _cut(content) if is_text else [content[:-1], content[-1:]]
            pending = None if closed else pieces.pop()
            for index, piece in enumerate(pieces, 1):
                yield Document([piece], closed and index == len(pieces), True)
        elif closed and (content.strip() if is_text else len(content)):
            yield Document(_cut(content) if is_text else [content], True, False)
        elif closed and is_text and not trim:
            skipped["null or empty texts"] += 1
        if closed:
            pending, long = None, False
    if pending is not None:  # The next part goes on with this document.
        yield Document([pending], False, True)


def _cut(text: str) -> list[str]:
    pieces, start = [], 0
    while len(text) - start > 2 * PIECE:
        safe = _SAFE_CUT.search(text, start + PIECE, start + 2 * PIECE)
        stop = safe.start() if safe else start + 2 * PIECE
        pieces.append(text[start:stop])
        start = stop
    return [*pieces, text[start:]]


def _split_at_ends(records: Iterator[Record], end_id: int) -> Iterator[Record]:
    for line, ids, closed in records:
        start = 0
        for end in np.flatnonzero(ids == end_id).tolist():
            yield Record(line, ids[start:end])
            start = end + 1
        yield Record(line, ids[start:], closed)


def _checked(source: Input, data: DataConfig, skipped: Counter[str]) -> Iterator[Record]:
    with reading(source):
        for line, content, closed in READERS[source.format](source, data):
            if isinstance(content, str) and not content.isascii():
                try:
                    content.encode()
                except UnicodeEncodeError as error:
                    if source.format == "text" and data.skip_bad:
                        skipped[f"stretches of undecodable bytes in {source.name}"] += 1
                        content = content.encode(errors="ignore").decode()
                    else:
                        line += content.count("\n", 0, error.start) if source.format == "text" else 0
                        content = Bad(f"is not valid {data.encoding}. Set data.encoding (cp1252 is usual on Windows)")
            if not isinstance(content, Bad):
                yield Record(line, "" if content is None else content, closed)
            elif data.skip_bad:
                skipped[f"bad records in {source.name}"] += 1
            else:
                raise Broken(line, f"{content.problem}, or set data.skip_bad=true")


@contextmanager
def reading(source: Input) -> Iterator[None]:
    """Turn whatever goes wrong with a file into one message that names it."""
    try:
        yield
    except Broken as error:
        line, problem = error.args
        raise UserError(f"{source.name}:{line + lines_before(source)} {problem}.") from None
    except UserError:
        raise
    except UnicodeError as error:
        raise UserError(f"{source.name} cannot be decoded ({error}). Set data.encoding, or copy it again.") from None
    except (OSError, EOFError, ValueError, zlib.error, lzma.LZMAError) as error:
        raise UserError(
            f"{source.name} cannot be read as {source.format}: {first_line(error)}. "
            "If it is truncated or damaged, copy it again; if it is something else, set data.format."
        ) from None
