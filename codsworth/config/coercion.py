"""One value, as people write it, to the type that its key declares.

A conversion never loses anything: 1e4 and "200e6" are whole numbers, 1.5 is not, and no text is a boolean.
"""

import math
import operator
import os
import reprlib
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import Field
from types import NoneType
from typing import Literal, get_args, get_origin

from codsworth.config import limits
from codsworth.config.keys import options
from codsworth.errors import UserError

_BOUNDS = {
    "least": (operator.ge, "at least"),
    "most": (operator.le, "at most"),
    "above": (operator.gt, "above"),
    "below": (operator.lt, "below"),
}
_TYPE_NAMES = {int: "a whole number", float: "a number", bool: "true or false", str: "text", NoneType: "null"}


def coerce(key: str, field: Field, value: object, limit_of: str | None = None) -> object:
    """The value as the first of the key's types that it fits, within its bounds and its limit, or another key's."""
    for kind in options(field.type):
        with suppress(_Mismatch):
            converted = _convert(key, kind, value)
            break
    else:
        raise UserError(f"{key}={reprlib.repr(value)} must be {' or '.join(map(_describe, options(field.type)))}.")
    if isinstance(converted, int | float) and not isinstance(converted, bool):
        limits.check_number(key, converted, limit_of)
        for bound, (holds, words) in _BOUNDS.items():
            if bound in field.metadata and not holds(converted, field.metadata[bound]):
                raise UserError(f"{key}={value} must be {words} {field.metadata[bound]}.")
    return converted


def as_number(value: object) -> float | None:
    """YAML reads 1e4 as text, Hydra reads it as a float, and a Python caller may pass one of numpy's numbers."""
    try:
        number = float(value)  # type: ignore[arg-type]
    except (TypeError, ValueError, OverflowError):
        return None
    return number if math.isfinite(number) and not isinstance(value, bool) else None


class _Mismatch(Exception):
    """The value is not of this type, though it may be of the key's next one."""


def _convert(key: str, kind: object, value: object) -> object:
    origin = get_origin(kind)
    if origin is Literal and isinstance(value, str) and value in get_args(kind):
        return value
    if origin is tuple:
        return tuple(_convert(key, get_args(kind)[0], item) for item in _as_list(value))
    if origin is dict and isinstance(value, Mapping):
        return _as_saved(key, value)
    if kind is str and (type(value) in (str, int, float) or isinstance(value, os.PathLike)):
        return str(value)
    if type(value) is kind and kind is not float:
        return value
    if (number := as_number(value)) is not None:
        if kind is float:
            return number
        if kind is int and number.is_integer():
            return int(number)
    raise _Mismatch


def _as_list(value: object) -> list[object]:
    if isinstance(value, str):
        return [item.strip() for item in value.split(",") if item.strip()]
    return list(value) if isinstance(value, list | tuple) else [value]


def _as_saved(key: str, value: object) -> object:
    """Sub-keys declare no type. They take the form that a saved config gives them, so that a resume finds no change."""
    if isinstance(value, Mapping) and all(isinstance(name, str) for name in value):
        return {name: _as_saved(f"{key}.{name}", item) for name, item in value.items()}
    if isinstance(value, list | tuple):
        return [_as_saved(key, item) for item in value]
    if isinstance(value, os.PathLike):
        return str(value)
    if isinstance(value, float) and not math.isnan(value):
        return float(value)
    if type(value) in (NoneType, bool, int, str):
        return value
    raise UserError(
        f"{key}={reprlib.repr(value)} cannot be saved in a config. Use numbers, text, lists, and dicts with text keys."
    )


def _describe(kind: object) -> str:
    if get_origin(kind) is Literal:
        return " or ".join(get_args(kind))
    if get_origin(kind) is dict:
        return "a dict of sub-keys"
    if get_origin(kind) is tuple and get_origin(get_args(kind)[0]) is dict:
        return "a list of entries in braces, as --help shows"
    if get_origin(kind) is tuple and get_args(kind)[0] is int:
        return "a list of whole numbers, such as [10,2e4]"
    return _TYPE_NAMES[kind] if isinstance(kind, type) and kind in _TYPE_NAMES else "a list, as --help shows"
