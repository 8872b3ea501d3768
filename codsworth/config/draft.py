"""One run's overrides, applied in order to what the files say."""

from collections.abc import Callable, Mapping
from copy import deepcopy
from dataclasses import dataclass
from typing import cast

from omegaconf import DictConfig, OmegaConf
from omegaconf.errors import OmegaConfBaseException

from codsworth.config import limits, versions
from codsworth.config.groups import GROUPS, Files
from codsworth.config.interpolation import escaped, resolved_key
from codsworth.config.keys import KEYS, SECTIONS, Tree, by_key, by_section, leaves, owner, unknown_key
from codsworth.config.overrides import Override
from codsworth.config.saved import foreign_values, to_dict
from codsworth.config.schema import Config
from codsworth.config.sizing import SHAPE_KEYS
from codsworth.config.validation import version_named, with_shape
from codsworth.errors import UserError, one_line


@dataclass
class Draft:
    """A config whose overrides are being applied, and whose interpolations are yet to resolve."""

    values: dict[str, object]  # by dotted key
    foreign: dict[str, object]
    typed: list[str]
    warnings: list[str]
    groups: dict[str, list[str]]
    defaults: dict[str, object]  # those of its version
    names_version: bool

    def set(self, key: str, new: object) -> None:
        known = owner(key) or key
        node, name = self.values, known
        for inner in key.removeprefix(known).split(".")[1:]:
            if not isinstance(node.get(name), dict):
                node[name] = {}
            node, name = cast(Tree, node[name]), inner
        node[name] = new
        self.foreign.pop(known, None)
        self._forget(key)
        if new is not None:
            self.typed.append(key)

    def remove(self, key: str, expected: object) -> None:
        """A key of the schema cannot be absent, so it goes back to its default."""
        present = self.values | self.foreign
        if expected is not None and (actual := (leaves(present) | present).get(key)) != expected:
            raise UserError(f"~{key}={expected} does not match, because {key} is {actual}. Write ~{key}.")
        covered = [one for one in present if one == key or one.startswith(f"{key}.")]
        for one in covered:
            self.foreign.pop(one, None)
            if one in KEYS:
                self.values[one] = deepcopy(self.defaults[one])
            else:
                self.values.pop(one, None)
        if not covered:
            self._remove_sub_key(key)
        self._forget(key)

    def tree(self) -> DictConfig:
        limits.check_tree(self.values, "The config")
        if section := next((name for name in SECTIONS if name in self.values), None):
            raise unknown_key(section)
        try:
            return OmegaConf.create(by_section(self.values))
        except OmegaConfBaseException as error:
            raise UserError(f"The config cannot be composed: {one_line(error)}. Correct that value.") from error

    def fill_in_shape(self) -> None:
        """What model.size stands for, before anything can refer to ${model.width}. Only typed keys of a shape stay."""
        if self.values["model.size"] is None:
            return
        fixed = [key for key in SHAPE_KEYS if key in self.typed]
        tree = self.tree()
        given = {key: resolved_key(tree, key) for key in ("model.size", *fixed)}
        shape = by_key(with_shape(by_section(given)))
        self.values |= {key: shape[key] for key in SHAPE_KEYS if key in shape}
        for choice, keys in self.groups.items():
            if keys and set(keys) <= set(SHAPE_KEYS) - set(fixed):
                self.warnings.append(f"{choice} has no effect: model.size stands in for its shape.")

    def _remove_sub_key(self, key: str) -> None:
        if not (known := owner(key)):
            raise unknown_key(key)
        *parents, name = key.removeprefix(f"{known}.").split(".")
        node = self.values[known]
        for parent in parents:
            node = node.get(parent) if isinstance(node, dict) else None
        if not (isinstance(node, dict) and name in node):
            raise UserError(f"~{key} removes nothing, because this config has no {key}. Check it with --cfg job.")
        del node[name]

    def _forget(self, key: str) -> None:
        self.typed = [one for one in self.typed if one != key and not one.startswith(f"{key}.")]


def draft_config(
    overrides: list[Override],
    start: Config | None,
    files: Callable[[tuple[tuple[str, str], ...]], Files],
    version: str,
) -> Draft:
    """`start` is a saved config, if there is one, and `files` composes the groups that the overrides choose.

    `version` is the recipe version to take if none of these names one.
    """
    chosen: dict[str, str] = {}
    for override in overrides:
        if override.key in GROUPS and override.removes:
            chosen.pop(override.key, None)
        elif override.key in GROUPS:
            chosen[override.key] = str(override.value)
    if start and "experiment" in chosen:
        raise UserError("A saved config already is an experiment. Remove +experiment, and override single keys.")
    draft = _before_overrides(files(tuple(chosen.items())), chosen, start, overrides, version)

    given = {override.key: override.value for override in overrides if not override.removes}
    if start and "init.checkpoint" in given:  # A branch from a run's config is not that run.
        draft.set("run.dir", None)
    for override in overrides:
        if override.removes and override.key != "experiment" and override.key not in chosen:
            draft.remove(override.key, None if override.key in GROUPS else override.value)
        elif override.key not in GROUPS:
            draft.set(override.key, override.value)
            draft.warnings += filter(None, [override.warning])

    if "train.steps" in given:
        if given.get("train.tokens"):
            raise UserError("train.tokens stands in for train.steps. Give only one of them.")
        draft.set("train.tokens", None)
    elif {"train.steps", "train.tokens"} <= {*draft.typed} - {*given} and draft.values["train.tokens"]:
        draft.warnings.append("train.steps has no effect: train.tokens stands in for it. Keep one of them.")
    draft.fill_in_shape()
    return draft


def _before_overrides(
    files: Files, chosen: Mapping[str, str], start: Config | None, overrides: list[Override], version: str
) -> Draft:
    if dotted := next((name for name in files.tree if "." in str(name)), None):
        raise unknown_key(dotted)
    from_files = by_key(deepcopy(files.tree))
    groups = {
        f"{group}={name}": [key for key in from_files if key.startswith(f"{group}.")] for group, name in chosen.items()
    }
    typed = [key for key in files.own_keys if from_files.get(key) is not None or key == "hydra"]
    # A saved config stands in for everything but the groups that were chosen.
    saved = by_key(to_dict(start)) if start else {}
    kept = {key: item for key, item in saved.items() if key.partition(".")[0] not in chosen}
    foreign = {key: item for key, item in kept.items() if start and key in foreign_values(start)}
    kept = {key: escaped(item) for key, item in kept.items() if key not in foreign}

    # Which defaults lie beneath depends on what is said above them: the version and the model.
    said = _after(overrides, from_files | kept)
    version = version_named(said, version)
    bearing = versions.changes(version, said, _experiments(files), chosen)
    defaults = by_key(to_dict(Config())) | {"recipe": version, **bearing.defaults}
    fresh = defaults | from_files | _changes_to_files(bearing, files)
    draft = Draft(deepcopy(fresh | kept), foreign, typed, list(files.warnings), groups, defaults, "recipe" in said)
    if start and start.recipe != version:
        draft.warnings += _warn_of_saved_values(start.recipe, version, kept, defaults, overrides)
    return draft


def _after(overrides: list[Override], values: dict[str, object]) -> dict[str, object]:
    for override in overrides:
        if override.removes:
            values = {key: item for key, item in values.items() if not f"{key}.".startswith(f"{override.key}.")}
        else:
            values = values | {override.key: override.value}
    return values


def _experiments(files: Files) -> list[str]:
    """The chosen one, and any that it builds on."""
    return [file.removeprefix("experiment/") for file in files.keys_by_file if file.startswith("experiment/")]


def _changes_to_files(bearing: versions.Version, files: Files) -> dict[str, object]:
    """A version's values for the experiments that we ship, each of which yields where their file would."""
    changes = {key: item for values in bearing.experiments.values() for key, item in values.items()}
    return {key: item for key, item in changes.items() if key not in files.own_keys}


def _warn_of_saved_values(
    before: str, version: str, kept: dict[str, object], defaults: dict[str, object], overrides: list[Override]
) -> list[str]:
    """A saved config does not say which of its values were typed, so another version replaces none of them."""
    overridden = {override.key for override in overrides}
    moved = [key for key in KEYS if versions.default_of(key, before) != versions.default_of(key, version)]
    if not (stale := [key for key in moved if key in kept.keys() - overridden and kept[key] != defaults[key]]):
        return []
    return [
        f"recipe={version} leaves the saved config's {', '.join(f'{key}={kept[key]}' for key in stale)}. "
        f"For the defaults of {version}, add {' '.join(repr(f'~{key}') for key in stale)}."
    ]
