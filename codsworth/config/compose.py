"""From what the user gave to configs: the defaults or a saved config, then groups and an experiment, then overrides."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from functools import cache
from pathlib import Path
from typing import cast

from omegaconf import DictConfig, OmegaConf

from codsworth.config import interpolation
from codsworth.config.draft import draft_config
from codsworth.config.groups import CONF, GROUPS, PACKAGE, choices, compose_files, own_hydra
from codsworth.config.interpolation import Clock
from codsworth.config.keys import KEYS, Tree, by_key, leaves
from codsworth.config.overrides import parse, sweep
from codsworth.config.recipe import changed, value
from codsworth.config.saved import read_config, refuse_foreign, to_dict, to_yaml, with_foreign
from codsworth.config.schema import Config
from codsworth.config.validation import build
from codsworth.errors import UserError

__all__ = [
    "CONF",
    "GROUPS",
    "PACKAGE",
    "Composed",
    "ConfigLike",
    "as_config",
    "choices",
    "compose",
    "compose_any",
    "compose_runs",
    "read_config",
    "sweep",
    "to_dict",
    "to_yaml",
]

ConfigLike = Config | Mapping[str, object] | DictConfig | Sequence[str]


@dataclass(frozen=True)
class Composed:
    """A config, and what it takes to tell the user which of their words had no effect."""

    config: Config
    typed: list[str] = field(default_factory=list)  # keys from the command line, from Python and from their own files
    groups: dict[str, list[str]] = field(default_factory=dict)  # the keys that a choice such as "model=124m" set
    warnings: list[str] = field(default_factory=list)


def as_config(config: ConfigLike) -> Config:
    """Accept a config in any form that the Python interface offers."""
    return compose_any(config).config


def compose(overrides: Sequence[str], saved: Path | None = None, config_dir: Path = Path("conf")) -> Config:
    """One config to train under."""
    return compose_runs("train", [overrides], saved, config_dir)[0].config


def compose_any(given: ConfigLike, clock: Clock | None = None) -> Composed:
    if isinstance(given, Config):
        refuse_foreign(given)
        return Composed(given)
    if isinstance(given, DictConfig):
        return _from_dict_config(given, clock)
    if isinstance(given, Mapping):
        return _from_dict(given)
    overrides = given.split() if isinstance(given, str) else given
    if not (isinstance(overrides, Sequence) and all(isinstance(one, str) for one in overrides)):
        raise UserError('A config is a list of overrides such as ["train.steps=5"], a nested dict or a DictConfig.')
    return compose_runs("train", [overrides], clock=clock)[0]


def compose_runs(
    command: str,
    runs: Sequence[Sequence[str]],
    saved: Path | None = None,
    config_dir: Path = Path("conf"),
    clock: Clock | None = None,
) -> list[Composed]:
    """A config for each list of overrides."""
    start = _start_from(saved, command) if saved else None
    with own_hydra():
        files = cache(lambda chosen: compose_files(dict(chosen), config_dir))
        drafts = [draft_config([parse(override) for override in overrides], start, files) for overrides in runs]
        configs = interpolation.resolve([draft.tree() for draft in drafts], clock)
    configs = [with_foreign(config, draft.foreign) for config, draft in zip(configs, drafts)]
    if command != "eval":
        for config in configs:
            refuse_foreign(config)
    return [Composed(config, draft.typed, draft.groups, draft.warnings) for config, draft in zip(configs, drafts)]


def _start_from(saved: Path, command: str) -> Config:
    config = read_config(saved)
    if saved.resolve().name == "config.yaml" and saved.resolve().with_name("provenance.json").exists():
        config = changed(config, train={"stop_at": None})  # That was for the launch that wrote the run folder.
    if command == "eval":  # A run's author cannot vouch for the run's code on the reader's behalf.
        config = changed(config, model={"trust_remote_code": False})
    return config


def _from_dict(given: Mapping[str, object]) -> Composed:
    config = build(given)
    warnings = [
        f"{key}={text} is taken as typed, because a plain dict resolves nothing. Pass OmegaConf.create(config)."
        for key, text in leaves(given).items()
        if isinstance(text, str) and "${" in text
    ]
    return Composed(config, _typed_keys(given, config), warnings=warnings)


def _from_dict_config(given: DictConfig, clock: Clock | None) -> Composed:
    if clock is None and OmegaConf.has_resolver("now"):  # With nobody to agree with, the caller's own time stands.
        config = build(interpolation.resolved(given))
    else:
        with own_hydra():
            [config] = interpolation.resolve([given], clock)
    return Composed(config, _typed_keys(cast(Tree, OmegaConf.to_container(given)), config))


def _typed_keys(given: Mapping[str, object], config: Config) -> list[str]:
    keys = [key for key, found in by_key(given).items() if found is not None and key in KEYS]
    is_whole_config = len(keys) > len(KEYS) / 2  # such as a config.yaml that the caller has loaded
    return [key for key in keys if not is_whole_config or value(config, key) != KEYS[key].default]
