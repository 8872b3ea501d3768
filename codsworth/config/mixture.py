"""What an entry of data.mixture says beside its data keys: its weight and its name."""

import re
import reprlib

from codsworth.config import limits
from codsworth.config.coercion import as_number
from codsworth.config.schema import DataConfig
from codsworth.errors import UserError

OWN_KEYS = ("weight", "name")


def weights(data: DataConfig) -> tuple[float, ...]:
    """Those that the run begins with. Data that is no mixture is one corpus."""
    return as_weights([entry.get("weight", 1) for entry in data.mixture] or [1], "data.mixture")


def as_weights(given: list[object], place: str) -> tuple[float, ...]:
    numbers = []
    for value in given:
        if (number := as_number(value)) is None or number < 0:
            raise UserError(f"{place} has the weight {reprlib.repr(value)}. Give a number that is 0 or more.")
        limits.check_number(f"A weight in {place}", number)
        numbers.append(number)
    if not any(numbers):
        raise UserError(f"{place} leaves nothing to train on. Give a corpus a weight above 0.")
    return tuple(numbers)


def names(data: DataConfig) -> tuple[str | None, ...]:
    """A corpus that has one is scored by itself too, as val_loss/NAME."""
    found = tuple(None if entry.get("name") is None else str(entry["name"]) for entry in data.mixture)
    for name in found:
        if name is not None and not re.fullmatch(r"[\w.-]+", name):
            raise UserError(f"{name!r} cannot name a corpus in data.mixture. Make it of letters, digits, _, . and -.")
        if name is not None and found.count(name) > 1:
            raise UserError(f"data.mixture has two corpora called {name}. Give each its own name.")
    return found or (None,)
