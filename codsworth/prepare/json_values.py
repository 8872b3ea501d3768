"""JSON as a stream of values with their line numbers: one to a line, in an array, or spread over several lines.

Python's json module does the parsing. ijson refuses what it and pandas write and people keep (NaN, raw line breaks in
strings, a comma after the last item), and tells no line numbers.
"""

import itertools
import json
import re
from collections.abc import Iterator
from typing import IO

from codsworth.prepare import records
from codsworth.prepare.records import Bad, Broken, check_size

VALUE_LIMIT = 4_000_000  # in one record; each costs Python up to a hundred bytes, for as few as three of text
_TOO_DEEP = "is nested above the limit of about 1,000 levels. Flatten that record"
_TOO_MANY = f"has a record above the limit of {VALUE_LIMIT:,} values. Keep only its text"
_STRING_OR_MARK = re.compile(r'"(?:[^"\\]++|\\.)*+"?|[,\[{]', re.DOTALL)
_BETWEEN_ITEMS = re.compile(r"[\s,]*")
_BETWEEN_ARRAYS = re.compile(r"(?:[\s,]++|\[\s*+\])*+")


def by_line(stream: IO[str]) -> Iterator[tuple[int, object]]:
    for number, line in enumerate(records.lines(stream), 1):
        if line := line.lstrip("\ufeff").strip():  # Files joined with cat keep each one's byte-order mark.
            yield number, _parse(line)


def _parse(line: str) -> object:
    if _has_too_many_values(line):
        return Bad(_TOO_MANY)
    try:
        return json.loads(line, strict=False)
    except RecursionError:
        return Bad(_TOO_DEEP)
    except ValueError as error:
        return Bad(f"is not valid JSON ({getattr(error, 'msg', error)}). Fix that line")


def in_sequence(stream: IO[str]) -> Iterator[tuple[int, object]]:
    """The items of arrays, and objects outside any, holding only one of them in memory at a time."""
    decoder = json.JSONDecoder(strict=False)
    text = ""
    at = 0
    line = 1
    in_array = False
    ended = False
    while True:
        start = (_BETWEEN_ITEMS if in_array else _BETWEEN_ARRAYS).match(text, at).end()  # type: ignore[union-attr]
        line += text.count("\n", at, start)
        at = start
        if text[at : at + 1] == ("]" if in_array else "["):
            in_array = not in_array
            at += 1
            continue
        if at == len(text) and ended:
            if in_array:
                raise Broken(line, "ends inside its JSON array. The file is truncated; copy it again")
            return
        try:
            value, stop = decoder.raw_decode(text, at)
        except RecursionError:
            raise Broken(line, _TOO_DEEP) from None
        except json.JSONDecodeError as error:
            cut_by_the_buffer = error.msg.startswith("Unterminated") or error.pos > len(text) - 16
            if ended or not cut_by_the_buffer:
                line += text.count("\n", at, error.pos)
                raise Broken(line, f"is not valid JSON ({error.msg}). Fix that line") from None
            text = text[at:]
            at = 0
            check_size(line, len(text))
            if _has_too_many_values(text):
                raise Broken(line, _TOO_MANY) from None
            # Doubling the buffer keeps the time linear in the size of a long record.
            more = stream.read(min(max(records.BLOCK, len(text)), records.RECORD_LIMIT + 1 - len(text)))
            text += more
            ended = not more
            continue
        yield line, value
        line += text.count("\n", at, stop)
        at = stop


def _has_too_many_values(text: str) -> bool:
    """Counts the strings, and the commas and brackets outside them, without building anything."""
    return len(text) > VALUE_LIMIT and any(itertools.islice(_STRING_OR_MARK.finditer(text), VALUE_LIMIT, None))
