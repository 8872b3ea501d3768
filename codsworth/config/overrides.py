"""Hydra's overrides, KEY=VALUE and ~KEY, and the sweeps that they stand for.

Hydra's grammar cannot parse an ordinary path that holds a comma or an accent, so the schema says which values go
through it, and text is taken as typed.
"""

import itertools
import math
import re
from collections.abc import Sequence
from dataclasses import dataclass

from hydra.core.override_parser import types as grammar
from hydra.core.override_parser.overrides_parser import OverridesParser
from hydra.errors import HydraException

from codsworth.config import interpolation, limits
from codsworth.config.coercion import as_number
from codsworth.config.groups import GROUPS
from codsworth.config.keys import KEYS, holds_text, owner, unknown_key
from codsworth.errors import UserError


@dataclass(frozen=True)
class Override:
    key: str
    value: object  # for a group, the name of its choice
    removes: bool = False  # ~KEY. If it has a value, that is the one that the key must have had.
    warning: str | None = None


def parse(override: str) -> Override:
    if override.startswith("~"):
        key, equals, text = override[1:].partition("=")
        return Override(key, _value(key, text) if equals else None, removes=True)
    key, text = _split(override)
    if key in GROUPS:
        return Override(key, text)
    if _is_bare_text(key, text) and (name := interpolation.first_unknown(text)):
        warning = (
            f"{key}={text} is taken as typed, because ${{{name}}} is neither a config key nor a resolver. For an "
            "environment variable write ${oc.env:NAME}, and for the very characters write \\${."
        )
        return Override(key, interpolation.escaped(text), warning=warning)
    return Override(key, _value(key, text))


def sweep(overrides: Sequence[str]) -> list[list[str]]:
    """Every combination that comma-separated values, choice() and range() stand for."""
    axes = [[override] if override.startswith("~") else _axis(*_split(override)) for override in overrides]
    _check_runs(math.prod(map(len, axes)))
    return [list(combination) for combination in itertools.product(*axes)]


def _split(override: str) -> tuple[str, str]:
    key, equals, text = override.partition("=")
    key = key.lstrip("+")
    if not equals:
        raise UserError(
            f"{override!r} is not an override. Write key=value, as in data.source=FILE or eval.model=RUN, "
            "or see --help."
        )
    if not owner(key) and key not in GROUPS:
        raise unknown_key(key)
    if key.count(".") > limits.DEPTH:
        raise limits.too_deep(owner(key))
    if not all(re.fullmatch(r"[\w-]+", name) for name in key.split(".")):
        raise UserError(f"{key} cannot be a key. Make each of its names of letters, digits, _ and -.")
    return key, text


def _is_bare_text(key: str, text: str) -> bool:
    is_text = holds_text(key) or (key == "eval.tasks" and not text.startswith("["))
    return is_text and text != "null" and not re.fullmatch(r"'.*'|\".*\"", text, re.DOTALL)


def _value(key: str, text: str) -> object:
    if _is_bare_text(key, text):
        limits.check_tree(text, key)
        return text
    parsed = _by_hydra(key, text)
    if parsed is None:
        if key not in KEYS and not text.startswith(("[", "{", "'", '"')):  # A sub-key may hold a path too.
            return text
        raise UserError(f"{key}={text} cannot be parsed. Inside a list, put text in quotes.")
    if parsed.is_sweep_override():
        raise UserError(
            f"{key}={text} has several values. Add --multirun to sweep them, write a list as [a,b], or quote it."
        )
    return parsed.value()


def _by_hydra(key: str, text: str) -> grammar.Override | None:
    limits.check_brackets(key, text)
    try:
        return OverridesParser.create().parse_override(f"key={text}")
    except HydraException:
        return None
    except ValueError as error:  # Python reads no number of thousands of digits.
        raise UserError(f"{key} is over its limit {limits.WHERE}. Choose a smaller value.") from error


def _axis(key: str, text: str) -> list[str]:
    parsed = _by_hydra(key, text)
    if parsed is None and not text.startswith(("[", "{")):  # such as paths with accents
        return [f"{key}={choice}" for choice in text.split(",")]
    if parsed is None or not isinstance(parsed.value(), grammar.ChoiceSweep | grammar.RangeSweep):
        return [f"{key}={text}"]
    if isinstance(span := parsed.value(), grammar.RangeSweep):  # Measured first, since shuffle() lists all of it.
        if not span.step or not all(abs(end or 0) < limits.NUMBER for end in (span.start, span.stop, span.step)):
            raise UserError(f"{key}={text} has no end. Give range() finite numbers, and a step other than 0.")
        _check_runs(((span.stop or 0) - (span.start or 0)) / span.step)
    choices = list(parsed.sweep_string_iterator())
    if not choices:
        raise UserError(f"{key}={text} has no values, so there is nothing to run. Write range(START,STOP).")
    if holds_text(key) and not re.search(r"[(\[{'\"\\]", text):  # Hydra gives 1.10 back as 1.1.
        for written, choice in zip(text.split(","), choices):
            if as_number(written) is not None and written.strip() != choice:
                raise UserError(f"A sweep reads {key}={written} as {choice}. Put each value in quotes: '{written}'.")
    return [f"{key}={choice}" for choice in choices]


def _check_runs(count: float) -> None:
    if count > limits.SWEEP_RUNS:
        raise UserError(
            f"This sweep has more runs than the limit of {limits.SWEEP_RUNS:,} {limits.WHERE}. Split it into several."
        )
