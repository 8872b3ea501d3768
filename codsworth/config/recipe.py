"""What follows from marking each key as recipe or execution: folder names, the resume check, comparisons."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import reduce
from pathlib import Path

from codsworth.config.keys import KEYS, OPEN_KEYS, leaves, owner
from codsworth.config.saved import foreign_values
from codsworth.config.schema import Config
from codsworth.files import digest


def value(config: Config, key: str) -> object:
    """The value of a key, a sub-key or a foreign key. None where the config has no such thing."""
    values = dict(foreign_values(config))
    if known := owner(key):
        values.setdefault(known, reduce(getattr, known.split("."), config))
    return values[key] if key in values else leaves(values).get(key)


def changed(config: Config, **sections: Mapping[str, object]) -> Config:
    """A copy with some keys replaced: changed(config, train={"stop_at": 5})."""
    return replace(config, **{name: replace(getattr(config, name), **keys) for name, keys in sections.items()})


def recipe_keys(config: Config, corpus: bool = True) -> list[str]:
    """The keys that decide the result. A resume leaves out the corpus keys, and checks the tokens instead."""
    kinds = {"recipe"} | ({"corpus"} if corpus else set()) | ({"rounding"} if config.train.bitwise else set())
    keys = [key for key, field in KEYS.items() if field.metadata["kind"] in kinds]
    # Where a store lies only identifies the data when nothing else does.
    keys = [key for key in keys if key != "data.dir" or not config.data.source]
    return [*keys, *(key for key in foreign_values(config) if key not in keys)]  # For all we know, these decide it too.


def differing_keys(configs: Sequence[Config], corpus: bool = True) -> list[str]:
    """In the schema's order, with a sub-key under its own name, such as model.factory.width."""
    wanted = dict.fromkeys(key for config in configs for key in recipe_keys(config, corpus))
    ordered = [*(key for key in KEYS if key in wanted), *(key for key in wanted if key not in KEYS)]
    differing = []
    for key in ordered:
        found = [leaves({key: value(config, key)}) for config in configs]
        names = dict.fromkeys(name for one in found for name in one)
        if len(names) > 1 and all(one.get(key) is None for one in found):
            names.pop(key, None)  # One config has sub-keys where another has none.
        differing += [name for name in names if any(one.get(name, ...) != found[0].get(name, ...) for one in found)]
    return differing


def recipe_hash(config: Config) -> str:
    values = {key: value(config, key) for key in recipe_keys(config) if key in KEYS}
    values |= {key: _whole_numbers(values[key]) for key in OPEN_KEYS if key in values}
    return digest({key: found for key, found in values.items() if found != KEYS[key].default})[:8]


def _whole_numbers(node: object) -> object:
    """1.0 and 1 are one recipe. The schema sees to that for its own keys, but sub-keys have no declared type."""
    if isinstance(node, dict):
        return {name: _whole_numbers(inner) for name, inner in node.items()}
    if isinstance(node, list):
        return [_whole_numbers(inner) for inner in node]
    return int(node) if isinstance(node, float) and node.is_integer() else node


def run_path(config: Config) -> Path:
    if config.run.dir:
        return Path(config.run.dir).expanduser()
    name = "-".join(part for part in (config.run.name, config.run.tag, recipe_hash(config)) if part)
    return Path("runs", re.sub(r"[^\w.+=-]", "_", name))
