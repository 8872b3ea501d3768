"""A run's config.yaml. It is data: reading it resolves no interpolation and imports no target."""

import json
from dataclasses import asdict, dataclass, field
from pathlib import Path

import yaml

from codsworth.config import yaml_files
from codsworth.config.coercion import coerce
from codsworth.config.keys import KEYS, SECTIONS, Tree, by_key, by_section, leaves, unknown_key
from codsworth.config.mixture import OWN_KEYS
from codsworth.config.schema import Config
from codsworth.config.stages import typed_entries
from codsworth.config.validation import build_section, settled, under_version
from codsworth.config.versions import FIRST
from codsworth.errors import UserError


@dataclass(frozen=True)
class ForeignConfig(Config):
    """Written by an edited or newer Codsworth. It can be shown, compared and scored, but not trained under."""

    # The keys that our schema lacks, and the values that it does not allow, for which the fields hold defaults.
    foreign: dict[str, object] = field(default_factory=dict)


def foreign_values(config: Config) -> dict[str, object]:
    return config.foreign if isinstance(config, ForeignConfig) else {}


def with_foreign(config: Config, foreign: dict[str, object]) -> Config:
    return ForeignConfig(**vars(config), foreign=foreign) if foreign else config


def describe_foreign(config: Config) -> str:
    return ", ".join(f"{key}={value}" for key, value in leaves(foreign_values(config)).items())


def refuse_foreign(config: Config) -> None:
    for key, value in foreign_values(config).items():
        cause = _objection(key, value)
        raise UserError(f"{cause} If an edited Codsworth wrote this config, use that code, as `codsworth rerun` does.")


def read_config(path: Path) -> Config:
    values = by_key(yaml_files.parse(path, yaml_files.read_text(path), yaml.safe_load))
    if section := next((name for name in SECTIONS if name in values), None):
        raise UserError(f"{path}: {unknown_key(section)}")
    foreign = {key: value for key, value in values.items() if _objection(key, value)}
    known = {key: value for key, value in values.items() if key not in foreign}
    config = settled(build_section(Config, under_version(by_section(known), FIRST)))
    return with_foreign(config, foreign)


def _objection(key: str, value: object) -> UserError | None:
    if key not in KEYS:
        return unknown_key(key, value)
    try:
        checked = coerce(key, KEYS[key], value)
        if key == "train.stages" and isinstance(checked, tuple):
            typed_entries(checked)
    except UserError as error:
        return error
    if key == "data.mixture" and isinstance(checked, tuple):  # Its entries hold data keys in their turn.
        inner = [(f"data.{name}", item) for entry in checked for name, item in entry.items() if name not in OWN_KEYS]
        return next(filter(None, (_objection(*pair) for pair in inner)), None)
    return None


def to_dict(config: Config) -> Tree:
    values = by_key(asdict(config))
    values.pop("foreign", None)
    plain: Tree = json.loads(json.dumps(by_section(values)))  # Tuples become lists.
    return by_section(by_key(plain) | foreign_values(config))


def to_yaml(config: Config) -> str:
    return yaml.safe_dump(to_dict(config), sort_keys=False, allow_unicode=True)
