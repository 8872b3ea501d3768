"""From Hydra overrides to configs.

This uses Hydra's compose interface and not @hydra.main, which gives each rank an output folder of its own, accepts any
key that starts with + and cannot parse an ordinary path that holds a comma or an accent.
"""

import itertools
import json
import re
from collections.abc import Mapping, Sequence
from dataclasses import asdict
from pathlib import Path
from typing import Any

import hydra
import yaml
from hydra.core.config_store import ConfigStore
from hydra.core.override_parser.overrides_parser import OverridesParser
from hydra.core.override_parser.types import Quote, QuotedString
from hydra.errors import HydraException
from omegaconf import DictConfig, OmegaConf
from omegaconf.errors import OmegaConfBaseException

from codsworth.config.recipe import changed, run_path
from codsworth.config.schema import Config
from codsworth.config.validation import KEYS, build, options, owner, unknown_key
from codsworth.errors import UserError, first_line, suggest

PACKAGE = Path(__file__).resolve().parents[1]
# A wheel carries conf/ inside the package; a checkout and a snapshot have it beside.
CONF = PACKAGE / "conf" if (PACKAGE / "conf").is_dir() else PACKAGE.parent / "conf"
GROUPS = ("experiment", "model", "data", "optim", "cluster")


def as_config(config: Config | Mapping[str, Any] | Sequence[str]) -> Config:
    """Accept a config in any form that the Python interface offers."""
    if isinstance(config, Config):
        return config
    if isinstance(config, DictConfig):
        return build(_plain(config))
    if isinstance(config, Mapping):
        return build(config)
    return compose(config.split() if isinstance(config, str) else config)


def compose(overrides: Sequence[str], saved: Path | None = None, config_dir: Path = Path("conf")) -> Config:
    """One config: the defaults or a saved config.yaml, then groups and an experiment, then single keys."""
    groups, values = {}, {}
    for override in overrides:
        key, text = _split(override)
        if key not in GROUPS:
            values[key] = _parse(key, text)
        elif text in choices(key, config_dir):
            groups[key] = text
        else:
            hint = suggest(text, choices(key, config_dir))
            raise UserError(
                f"There is no {key} called {text!r}. {hint} Your own goes in {config_dir / key / text}.yaml."
            )
    if saved and "init.checkpoint" in values:  # A branch from a run's config is not that run.
        values.setdefault("run.dir", None)
    if "train.steps" in values:
        if values.get("train.tokens"):
            raise UserError("train.tokens stands in for train.steps. Give only one of them.")
        values["train.tokens"] = None
    try:
        tree = _compose_groups(groups, saved, config_dir)
        for key, value in values.items():
            OmegaConf.update(tree, key, value, merge=False)
        for key in KEYS:
            section, _, name = key.rpartition(".")
            if section and OmegaConf.is_missing(tree[section], name):
                raise UserError(f"This config needs a value for {key}. Add {key}=... to the command.")
        return build(_plain(tree))
    except (HydraException, OmegaConfBaseException, yaml.YAMLError, UnicodeError) as error:
        raise UserError(f"The config cannot be composed: {' '.join(str(error).split())[:400]}") from error


def sweep(overrides: Sequence[str]) -> list[list[str]]:
    """Every combination that comma-separated values, choice() and range() stand for."""
    axes = []
    for override in overrides:
        key, text = _split(override)
        try:
            parsed = OverridesParser.create().parse_override(f"{key}={text}")
            axis = list(parsed.sweep_string_iterator()) if parsed.is_sweep_override() else [text]
        except HydraException:
            axis = text.split(",")
        axes.append([f"{key}={choice}" for choice in axis])
    return [list(combination) for combination in itertools.product(*axes)]


def separate_folders(configs: list[Config]) -> list[Config]:
    """In a sweep, a run.dir that the runs share becomes the parent of their folders."""
    if len(configs) == 1 or len({config.run.dir for config in configs}) > 1 or not (parent := configs[0].run.dir):
        return configs
    return [
        changed(config, run={"dir": f"{parent}/{run_path(changed(config, run={'dir': None})).name}"})
        for config in configs
    ]


def choices(group: str, config_dir: Path = Path("conf")) -> list[str]:
    folders = (CONF / group, config_dir / group)
    return sorted({str(path.relative_to(f).with_suffix("")) for f in folders for path in f.glob("**/*.yaml")})


def to_dict(config: Config) -> dict[str, Any]:
    return json.loads(json.dumps(asdict(config)))


def to_yaml(config: Config) -> str:
    return yaml.safe_dump(to_dict(config), sort_keys=False, allow_unicode=True)


def read_config(path: Path) -> Config:
    try:
        return build(yaml.safe_load(path.read_bytes()) or {})
    except (OSError, yaml.YAMLError) as error:
        raise UserError(f"{path} cannot be read as a config: {first_line(error)}. Name a run's config.yaml.") from error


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
    return key, text


def _parse(key: str, text: str) -> Any:
    """Hydra's grammar for numbers, lists and quoted text. Any other text is taken as typed."""
    is_text = (key in KEYS and str in options(KEYS[key].type)) or (key == "eval.tasks" and not text.startswith("["))
    if is_text and text != "null" and not re.fullmatch(r"'.*'|\".*\"", text, re.DOTALL):
        # Only a reference to a config key interpolates, so that a path may hold "${".
        if all(name in KEYS for name in re.findall(r"\$\{([^}]*)\}?", text)):
            return text
        return _literal(text)
    try:
        parsed = OverridesParser.create().parse_override(f"key={text}")
    except HydraException as error:
        if key not in KEYS and not text.startswith(("[", "{")):
            return _literal(text)
        raise UserError(f"{key}={text} cannot be parsed. Inside a list, put text in quotes.") from error
    if parsed.is_sweep_override():
        raise UserError(f"{key}={text} has several values. Add --multirun to sweep them, or write a list as [a,b].")
    return parsed.value()


def _literal(value: Any) -> Any:
    """Escape OmegaConf's interpolation in every string of a value."""
    if isinstance(value, str):
        return re.sub(r"(\\*)\$\{", lambda match: match[1] * 2 + r"\${", value)
    if isinstance(value, list):
        return [_literal(item) for item in value]
    return {key: _literal(item) for key, item in value.items()} if isinstance(value, dict) else value


def _compose_groups(groups: dict[str, str], saved: Path | None, config_dir: Path) -> DictConfig:
    if saved and "experiment" in groups:
        raise UserError("A saved config already is an experiment. Remove +experiment, and override single keys.")
    chosen = [f"{group}={name}" for group, name in groups.items() if group != "experiment"]
    if config_dir.is_dir():
        chosen.append(
            f"hydra.searchpath=[{QuotedString(f'file://{config_dir.resolve()}', Quote.single).with_quotes()}]"
        )
    defaults = to_dict(Config())
    for key, field in KEYS.items():
        if field.default is None and "." in key:  # Left out, because a file's ??? would not replace a null.
            del defaults[key.split(".")[0]][key.split(".")[1]]
    ConfigStore.instance().store("schema", OmegaConf.create(defaults))
    with hydra.initialize_config_dir(str(CONF), version_base="1.3"):
        tree = plain = hydra.compose("config", chosen)
        if name := groups.get("experiment"):
            path = next(p for f in (CONF, config_dir) if (p := f / "experiment" / f"{name}.yaml").exists())
            if not re.search(r"@package\s+_global_", path.read_text(encoding="utf-8")):
                raise UserError(f"{path} would be ignored. Make '# @package _global_' its first line.")
            tree = hydra.compose("config", [*chosen, f"+experiment={name}"])
            if tree.run.name == plain.run.name:
                tree.run.name = name
    if saved:
        tree = OmegaConf.create(_literal(to_dict(read_config(saved))))
    OmegaConf.set_struct(tree, False)  # build() checks the keys, with better messages.
    # In Hydra an experiment's inline values beat a group chosen on the command line. Here the command line wins.
    for group in groups.keys() - {"experiment"}:
        tree[group] = plain[group]
    return tree


def _plain(tree: DictConfig) -> Any:
    return OmegaConf.to_container(tree, resolve=True)
