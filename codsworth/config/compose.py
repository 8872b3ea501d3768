"""From what the user gave to configs: the defaults or a saved config, then groups and an experiment, then overrides."""

from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass, field, replace
from functools import cache
from pathlib import Path

from omegaconf import DictConfig, OmegaConf

from codsworth.config import interpolation, limits
from codsworth.config.draft import draft_config
from codsworth.config.groups import CONF, GROUPS, PACKAGE, choices, compose_files, own_hydra
from codsworth.config.interpolation import Clock
from codsworth.config.keys import KEYS, by_key, leaves
from codsworth.config.overrides import parse, sweep
from codsworth.config.recipe import changed, value
from codsworth.config.saved import read_config, refuse_foreign, to_dict, to_yaml, with_foreign
from codsworth.config.schema import Config
from codsworth.config.sizing import shape_for
from codsworth.config.validation import build, under_version
from codsworth.config.versions import FIRST, LATEST, default_of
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
    names_version: bool = True  # Otherwise its recipe version is the one that it was composed under.


def as_config(config: ConfigLike) -> Config:
    """Accept a config in any form that the Python interface offers."""
    return compose_any(config).config


def compose(overrides: Sequence[str], saved: Path | None = None, config_dir: Path = Path("conf")) -> Config:
    """One config to train under."""
    return compose_runs("train", [overrides], saved, config_dir)[0].config


def compose_any(given: ConfigLike, clock: Clock | None = None, version: str = LATEST) -> Composed:
    """`version` is the recipe version to take if `given` names none."""
    if isinstance(given, Config):
        refuse_foreign(given)
        if given.model.size:
            given = changed(given, model=asdict(shape_for(given.model.size)) | {"size": None})
        return Composed(given)
    if isinstance(given, DictConfig):
        return _from_dict_config(given, clock, version)
    if isinstance(given, Mapping):
        return _from_dict(given, version)
    overrides = given.split() if isinstance(given, str) else given
    if not (isinstance(overrides, Sequence) and all(isinstance(one, str) for one in overrides)):
        raise UserError('A config is a list of overrides such as ["train.steps=5"], a nested dict or a DictConfig.')
    return compose_runs("train", [overrides], clock=clock, version=version)[0]


def compose_runs(
    command: str,
    runs: Sequence[Sequence[str]],
    saved: Path | None = None,
    config_dir: Path = Path("conf"),
    clock: Clock | None = None,
    version: str = LATEST,
) -> list[Composed]:
    """A config for each list of overrides."""
    start = _start_from(saved, command) if saved else None
    with own_hydra():
        files = cache(lambda chosen: compose_files(dict(chosen), config_dir))
        drafts = [
            draft_config([parse(override) for override in overrides], start, files, version) for overrides in runs
        ]
        trees = interpolation.resolve([draft.tree() for draft in drafts], clock)
    configs = [with_foreign(build(tree), draft.foreign) for tree, draft in zip(trees, drafts)]
    if command != "eval":
        for config in configs:
            refuse_foreign(config)
    return [
        Composed(config, draft.typed, draft.groups, draft.warnings, draft.names_version)
        for config, draft in zip(configs, drafts)
    ]


def _start_from(saved: Path, command: str) -> Config:
    config = read_config(saved)
    if saved.resolve().name == "config.yaml" and saved.resolve().with_name("provenance.json").exists():
        config = changed(config, train={"stop_at": None})  # That was for the launch that wrote the run folder.
    if command == "eval":  # A run's author cannot vouch for the run's code on the reader's behalf.
        config = changed(config, model={"trust_remote_code": False})
    return config


def _from_dict(given: Mapping[str, object], version: str) -> Composed:
    composed = _from_values(given, version)
    warnings = [
        f"{key}={text} is taken as typed, because a plain dict resolves nothing. Pass OmegaConf.create(config)."
        for key, text in leaves(given).items()
        if isinstance(text, str) and "${" in text
    ]
    return replace(composed, warnings=warnings)


def _from_dict_config(given: DictConfig, clock: Clock | None, version: str) -> Composed:
    if clock is None and OmegaConf.has_resolver("now"):  # With nobody to agree with, the caller's own time stands.
        return _from_values(interpolation.resolved(given), version)
    with own_hydra():
        [values] = interpolation.resolve([given], clock)
    return _from_values(values, version)


def _from_values(given: Mapping[str, object], version: str) -> Composed:
    limits.check_tree(given, "The config")
    values = by_key(given)
    # Such as a config.yaml that the caller has loaded. It holds more than was typed, and may be older than versions.
    is_saved = len(values.keys() & KEYS.keys()) > len(KEYS) / 2
    config = build(under_version(given, FIRST if is_saved else version))
    typed = [key for key, found in values.items() if found is not None and key in KEYS]
    if is_saved:
        typed = [key for key in typed if key != "recipe" and value(config, key) != default_of(key, config.recipe)]
    return Composed(config, typed, names_version=is_saved or "recipe" in given)
