"""What follows from marking each key as recipe or execution: folder names, the resume check, comparisons."""

import re
from collections.abc import Sequence
from dataclasses import replace
from functools import reduce
from pathlib import Path
from typing import Any

from codsworth.config.schema import Config
from codsworth.config.validation import KEYS
from codsworth.files import digest


def value(config: Config, key: str) -> Any:
    return reduce(getattr, key.split("."), config)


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
    return [key for key in KEYS if key in wanted and any(value(c, key) != value(configs[0], key) for c in configs)]


def recipe_hash(config: Config) -> str:
    values = {key: value(config, key) for key in recipe_keys(config)}
    return digest({key: found for key, found in values.items() if found != KEYS[key].default})[:8]


def run_path(config: Config) -> Path:
    if config.run.dir:
        return Path(config.run.dir).expanduser()
    name = "-".join(part for part in (config.run.name, config.run.tag, recipe_hash(config)) if part)
    return Path("runs", re.sub(r"[^\w.+=-]", "_", name))
