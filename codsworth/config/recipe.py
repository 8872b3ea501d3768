"""What follows from marking each key as recipe or execution: folder names, the resume check, comparisons."""

import re
from collections.abc import Sequence
from dataclasses import replace
from functools import reduce
from pathlib import Path
from typing import Any

from codsworth.config.schema import Config
from codsworth.config.validation import KEYS, OPEN_KEYS, owner
from codsworth.files import digest


def value(config: Config, key: str) -> Any:
    """A key's value, or a sub-key's, which is None where the config lacks it."""
    known = owner(key) or key
    found = reduce(getattr, known.split("."), config)
    return found if key == known else _leaves(known, found).get(key)


def _leaves(key: str, node: Any) -> dict[str, Any]:
    if not (isinstance(node, dict) and node):
        return {key: node}
    return {leaf: found for name, inner in node.items() for leaf, found in _leaves(f"{key}.{name}", inner).items()}


def _whole_numbers(node: Any) -> Any:
    """1.0 and 1 are one recipe. The schema sees to that for its own keys, but sub-keys have no declared type."""
    if isinstance(node, dict):
        return {name: _whole_numbers(inner) for name, inner in node.items()}
    if isinstance(node, list):
        return [_whole_numbers(inner) for inner in node]
    return int(node) if isinstance(node, float) and node.is_integer() else node


def changed(config: Config, **sections: dict[str, Any]) -> Config:
    """A copy with some keys replaced: changed(config, train={"stop_at": 5})."""
    return replace(config, **{name: replace(getattr(config, name), **keys) for name, keys in sections.items()})


def recipe_keys(config: Config, corpus: bool = True) -> list[str]:
    """The keys that decide the result. A resume leaves out the corpus keys, and checks the tokens instead."""
    kinds = {"recipe"} | ({"corpus"} if corpus else set()) | ({"rounding"} if config.train.bitwise else set())
    keys = [key for key, field in KEYS.items() if field.metadata["kind"] in kinds]
    # Where a store lies only identifies the data when nothing else does.
    return [key for key in keys if key != "data.dir" or not config.data.source]


def differing_keys(configs: Sequence[Config], corpus: bool = True) -> list[str]:
    wanted = {key for config in configs for key in recipe_keys(config, corpus)}
    leaves = [
        {leaf: x for key in KEYS if key in wanted for leaf, x in _leaves(key, value(c, key)).items()} for c in configs
    ]
    keys = dict.fromkeys(key for found in leaves for key in found if key not in OPEN_KEYS)
    return [key for key in keys if any(found.get(key, ...) != leaves[0].get(key, ...) for found in leaves)]


def recipe_hash(config: Config) -> str:
    values = {key: value(config, key) for key in recipe_keys(config)}
    values |= {key: _whole_numbers(values[key]) for key in OPEN_KEYS if key in values}
    return digest({key: found for key, found in values.items() if found != KEYS[key].default})[:8]


def run_path(config: Config) -> Path:
    if config.run.dir:
        return Path(config.run.dir).expanduser()
    name = "-".join(part for part in (config.run.name, config.run.tag, recipe_hash(config)) if part)
    return Path("runs", re.sub(r"[^\w.+=-]", "_", name))
