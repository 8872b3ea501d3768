"""A config as a table of dotted keys: to look one up, to check its value, and to compare configs."""

import difflib
import json
import re
import reprlib
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import Field, fields, is_dataclass, replace
from functools import cache, reduce
from operator import or_
from types import UnionType
from typing import Annotated, Any, Union, get_args, get_origin

import pydantic
from pydantic_core import to_jsonable_python

from codsworth.config.schema import Config
from codsworth.errors import UserError

Tree = dict[str, Any]  # nested plain values, as YAML holds them

SECTIONS: dict[str, Any] = {field.name: field.type for field in fields(Config) if is_dataclass(field.type)}
KEYS = {field.name: field for field in fields(Config) if field.metadata}
KEYS |= {f"{name}.{key.name}": key for name, section in SECTIONS.items() for key in fields(section)}

MAX_DEPTH = 16
MAX_VALUES = 20_000
OTHER_NAMES = {  # as other trainers call them
    "batch_size": "train.global_batch",
    "learning_rate": "optim.lr",
    "max_steps": "train.steps",
    "block_size": "train.seq_len",
}


def flatten(tree: Any) -> Tree:
    """{"train": {"steps": 5}} as {"train.steps": 5}. A key's own dict stays whole, and an empty section is nothing."""
    values: Tree = {}
    for name, node in tree.items():
        if name in SECTIONS and isinstance(node, Mapping | None):
            values |= {f"{name}.{key}": item for key, item in (node or {}).items()}
        else:
            values[str(name)] = node
    return values


def nest(values: Tree) -> Tree:
    """The inverse of flatten."""
    tree: Tree = {}
    for key, item in values.items():
        section, _, name = key.partition(".")
        if section in SECTIONS and name:
            tree.setdefault(section, {})[name] = item
        else:
            tree[key] = item
    return tree


def leaves(values: Tree) -> Tree:
    """With every dict opened up: {"callbacks": {"a": {"every": 5}}} as {"callbacks.a.every": 5}."""
    found: Tree = {}
    for key, node in values.items():
        if isinstance(node, Mapping) and node:
            found |= leaves({f"{key}.{name}": inner for name, inner in node.items()})
        else:
            found[key] = node
    return found


def scalars(tree: object, what: object) -> Iterator[tuple[tuple, object]]:
    """Each value in nested dicts and lists, with its path. Refuses a tree that holds itself, or a YAML alias bomb."""
    pending: list[tuple[tuple, object]] = [((), tree)]
    for path, node in pending:
        if len(path) > MAX_DEPTH or len(pending) > MAX_VALUES:
            raise UserError(f"{what} is over the limit of {MAX_DEPTH} levels or {MAX_VALUES:,} values. Simplify it.")
        if isinstance(node, Mapping):
            pending += [((*path, name), inner) for name, inner in node.items()]
        elif isinstance(node, list | tuple):
            pending += [((*path, index), inner) for index, inner in enumerate(node)]
        else:
            yield path, node


def owner(key: str) -> str:
    """The schema's key that `key` lies under, such as model.factory for model.factory.width. Otherwise `key` itself."""
    return key if key in KEYS else next((known for known in KEYS if key.startswith(f"{known}.")), key)


def value(config: Config, key: str) -> Any:
    """Of a key, a sub-key or a foreign key. None where the config has no such thing."""
    values = dict(config.foreign)
    known = owner(key)
    if known in KEYS:
        values.setdefault(known, reduce(getattr, known.split("."), config))
    return values[key] if key in values else leaves(values).get(key)


def to_dict(config: Config) -> Tree:
    return nest(to_jsonable_python({key: value(config, key) for key in [*KEYS, *config.foreign]}))


def changed(config: Config, **sections: Tree) -> Config:
    """A copy with some keys replaced: changed(config, train={"stop_at": 5})."""
    return replace(config, **{name: replace(getattr(config, name), **keys) for name, keys in sections.items()})


def recipe_keys(config: Config, corpus: bool = True) -> list[str]:
    """The keys that decide the result. A resume leaves out the corpus keys, and checks the tokens instead."""
    decides = {"recipe": True, "corpus": corpus, "rounding": config.train.bitwise, "execution": False}
    keys = [key for key, field in KEYS.items() if decides[field.metadata["kind"]]]
    if corpus and config.data.source:  # Where a store lies identifies the data only when nothing else does.
        keys.remove("data.dir")
    return list(dict.fromkeys([*keys, *config.foreign]))  # For all we know, foreign keys decide it too.


def differing_keys(configs: Sequence[Config], corpus: bool = True) -> list[str]:
    """Among the recipe keys, with a sub-key under its own name, such as model.factory.width."""
    differing = []
    for key in dict.fromkeys(key for config in configs for key in recipe_keys(config, corpus)):
        found = [leaves({key: value(config, key)}) for config in configs]
        for name in dict.fromkeys(name for one in found for name in one):
            absent = None if name in KEYS else ...  # A key that is null in one config may have sub-keys in another.
            if any(one.get(name, absent) != found[0].get(name, absent) for one in found):
                differing.append(name)
    return differing


def describe_changes(saved: Config, config: Config, keys: list[str]) -> str:
    """An indented line for each of these keys in which they differ."""
    pairs = ((key, value(saved, key), value(config, key)) for key in keys)
    return "".join(f"\n  {key}: {there} there, {now} now" for key, there, now in pairs if there != now)


def holds_text(key: str) -> bool:
    return key in KEYS and KEYS[key].type in (str, str | None, tuple[str, ...])


def as_number(given: Any) -> Any:
    """YAML reads 1e4 as text, and Hydra as a float. Either becomes 10000, and what is no number stays as it is."""
    if isinstance(given, str | float):
        with suppress(ValueError):
            number = float(given)
            return int(number) if number.is_integer() else number
    return given


def checked(key: str, given: Any, field: Field | None = None) -> Any:
    """The value as its key's type, within its bounds. `field` is for a value that is not in KEYS."""
    if not (field := field or KEYS.get(key)):
        raise unknown_key(next(iter(leaves({key: given}))))
    try:
        # Paths, tuples and numpy's numbers take the form that a saved config gives them, so a resume finds no change.
        plain = to_jsonable_python(given, fallback=float)
        json.dumps(plain, allow_nan=False)
    except (TypeError, ValueError):
        raise UserError(f"{key} cannot be saved in a config. Use finite numbers, text, lists and dicts.") from None
    if get_origin(field.type) is tuple and not isinstance(plain, list):
        plain = re.findall(r"[^,\s][^,]*", plain) if isinstance(plain, str) else [plain]
    try:
        return _adapter(field).validate_python(plain)
    except pydantic.ValidationError as error:
        problems = error.errors()
    if limit := problems[0].get("ctx", {}).get("le"):
        raise UserError(f"{key} is over its limit of {limit:,}. Choose a smaller value.")
    wanted = " or ".join(dict.fromkeys(problem["msg"].removeprefix("Input should be ") for problem in problems))
    raise UserError(f"{key}={reprlib.repr(given)} must be {wanted}.")


@cache
def _adapter(field: Field) -> pydantic.TypeAdapter:
    def bounded(kind: Any) -> Any:
        if get_origin(kind) in (Union, UnionType):
            return reduce(or_, map(bounded, get_args(kind)))
        if get_origin(kind) is tuple:
            return tuple[bounded(get_args(kind)[0]), ...]  # type: ignore[misc]
        if kind not in (int, float):
            return kind
        # Any number must fit a 64-bit integer or a 32-bit float. Strict, because true is no count.
        bounds = {"le": 10**18 if kind is int else 1e38} | field.metadata["bounds"]
        return Annotated[kind, pydantic.Field(strict=True, **bounds), pydantic.BeforeValidator(as_number)]

    return pydantic.TypeAdapter(bounded(field.type), config=pydantic.ConfigDict(coerce_numbers_to_str=True))


def unknown_key(key: str) -> UserError:
    leaf = key.rpartition(".")[2]
    likely = [known for known in KEYS if known.rpartition(".")[2] == leaf]
    if len(likely) != 1:
        likely = difflib.get_close_matches(OTHER_NAMES.get(leaf, key), [*KEYS, "+experiment"], n=1, cutoff=0.8)
    if key == "recipe":
        advice = "Drop recipe=v2, and see CHANGELOG.md for the overrides that equal recipe=v1."
    elif key in SECTIONS:
        advice = f"It is a section: set one of its keys, as in {key}.KEY=VALUE."
    elif key.startswith("experiment."):
        advice = "An experiment's file needs '# @package _global_' as its first line."
    elif likely:
        advice = f"Did you mean {likely[0]}?"
    else:
        advice = "--help lists them; a new one needs a line in codsworth/config/schema.py."
    return UserError(f"{key} is not a config key. {advice}")


def describe_foreign(config: Config) -> str:
    return ", ".join(f"{key}={item}" for key, item in leaves(config.foreign).items())
