"""What every reader yields, and the rules that they share: how a field is named, and how large a record may be."""

import itertools
from collections.abc import Collection, Iterable, Iterator
from typing import IO, NamedTuple

import numpy as np

RECORD_LIMIT = 256 * 2**20  # characters in one JSON or CSV record
BLOCK = 1 << 20


class Bad(NamedTuple):
    """A record that data.skip_bad may pass over."""

    problem: str


class Record(NamedTuple):
    line: int
    content: str | np.ndarray | Bad | None  # an array holds ids
    closed: bool = True  # False if the document goes on in the next record


class Broken(Exception):
    """(line, problem): nothing after this can be read, so data.skip_bad could not count what it drops."""


def text_in(value: object, name: str) -> str | Bad | None:
    """The field `name` of a JSON object or a row. A bare string is its own text."""
    if isinstance(value, str | Bad) or value is None:
        return value
    if not isinstance(value, dict):
        return Bad("is not a JSON object. Fix that line")
    key, (outer, _, inner) = match(name, value), name.partition(".")
    if key is None and inner and isinstance(value.get(outer), dict):
        return text_in(value[outer], inner)
    if key is None:
        return Bad(missing(name, value, [key for key in value if isinstance(value[key], str)]))
    if isinstance(value[key], str | None):
        return value[key]
    return Bad(f'has a field "{key}" that is not text. Set data.text_field to one that is')


def match(name: str, names: Collection[str]) -> str | None:
    """Letter case and surrounding spaces only count where they tell two fields apart."""
    if name in names:
        return name
    return next((found for found in names if found.strip().casefold() == name.casefold()), None)


def missing(name: str, names: Iterable[str], likely: list[str]) -> str:
    found = ", ".join(key[:40] for key in itertools.islice(names, 12))
    guess = next((key for key in likely if key.lower() in ("content", "body", "document")), (likely or ["NAME"])[0])
    return f'has no field "{name}" (found: {found}). Set data.text_field={guess[:40]}'


def lines(stream: IO[str]) -> Iterator[str]:
    for number, line in enumerate(iter(lambda: stream.readline(RECORD_LIMIT + 1), ""), 1):
        check_size(number, len(line))
        yield line


def check_size(line: int, characters: int) -> None:
    if characters > RECORD_LIMIT:
        raise Broken(
            line, f"has a record above the limit of {RECORD_LIMIT >> 20} MiB. Split it, or save it as plain text"
        )
