"""The schema as a table of dotted keys."""

import difflib
from collections.abc import Mapping
from dataclasses import Field, fields, is_dataclass
from types import UnionType
from typing import Any, Union, get_args, get_origin

from codsworth.config.schema import Config
from codsworth.errors import UserError

Tree = dict[str, Any]  # nested plain values, as YAML holds them, before or after the schema's check

_OTHER_NAMES = {  # as other trainers call them
    "batch_size": "train.global_batch",
    "learning_rate": "optim.lr",
    "max_steps": "train.steps",
    "block_size": "train.seq_len",
}


def _keys(section: type, prefix: str = "") -> dict[str, Field]:
    found: dict[str, Field] = {}
    for field in fields(section):
        if isinstance(field.type, type) and is_dataclass(field.type):
            found |= _keys(field.type, f"{prefix}{field.name}.")
        else:
            found[prefix + field.name] = field
    return found


def options(annotation: object) -> tuple[object, ...]:
    """The members of a union, or the one type."""
    return get_args(annotation) if get_origin(annotation) in (Union, UnionType) else (annotation,)


KEYS = _keys(Config)
SECTIONS = tuple(field.name for field in fields(Config) if field.name not in KEYS)
# Keys that hold a dict, whose sub-keys are the user's to choose.
OPEN_KEYS = tuple(key for key, field in KEYS.items() if dict in map(get_origin, options(field.type)))


def owner(key: str) -> str | None:
    """The schema's key that `key` is, or lies under: model.factory for model.factory.width."""
    return key if key in KEYS else next((known for known in OPEN_KEYS if key.startswith(f"{known}.")), None)


def holds_text(key: str) -> bool:
    return key in KEYS and str in options(KEYS[key].type)


def by_key(tree: Mapping[str, object]) -> dict[str, object]:
    """{"train": {"steps": 5}} as {"train.steps": 5}. A key's own dict stays whole, and an empty section is nothing."""
    found: dict[str, object] = {}
    for name, node in tree.items():
        if name in SECTIONS and isinstance(node, Mapping):
            found |= {f"{name}.{key}": value for key, value in node.items()}
        elif name not in SECTIONS or node is not None:
            found[str(name)] = node
    return found


def by_section(values: Mapping[str, object]) -> Tree:
    """The inverse of by_key."""
    tree: Tree = {}
    for key, value in values.items():
        section, _, name = key.partition(".")
        if section in SECTIONS and name:
            tree.setdefault(section, {})[name] = value
        else:
            tree[key] = value
    return tree


def leaves(values: Mapping[str, object]) -> dict[str, object]:
    """With every dict opened up: {"callbacks": {"a": {"every": 5}}} as {"callbacks.a.every": 5}."""
    found: dict[str, object] = {}
    for key, node in values.items():
        if isinstance(node, Mapping) and node:
            found |= leaves({f"{key}.{name}": inner for name, inner in node.items()})
        else:
            found[key] = node
    return found


def unknown_key(key: str, value: object = None) -> UserError:
    key = next(iter(leaves({key: value})))
    leaf = key.split(".")[-1]
    same_leaf = [known for known in KEYS if known.split(".")[-1] == leaf]
    if key in SECTIONS:
        example = next(known for known in KEYS if known.startswith(f"{key}."))
        return UserError(f"{key} is a section, not a value. Set a key in it, such as {example}.")
    if key in KEYS:
        return UserError(f"{key} has a dot in one name. In a file or a dict, put {leaf} inside its section.")
    if len(same_leaf) == 1:
        likely = same_leaf
    elif leaf in _OTHER_NAMES:
        likely = [_OTHER_NAMES[leaf]]
    else:
        likely = difflib.get_close_matches(key, [*KEYS, "+experiment"], n=1, cutoff=0.8)
    if likely:
        return UserError(f"{key} is not a config key. Did you mean {likely[0]}?")
    return UserError(
        f"{key} is not a config key. --help lists them; a new one needs a line in codsworth/config/schema.py."
    )
