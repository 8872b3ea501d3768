"""The recipe version of a command that names none: its run's, if that has begun; else its parent's; else the latest.

Every rank works this out by itself, before the ranks meet, since the folder in which they meet depends on it. They
agree because only runs with steps count, and a launch takes no step until all of its ranks have met. Nor
does a ladder save its config before that.
"""

import os
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

from loguru import logger

from codsworth.checkpoint.run_dir import LADDER, RunDir
from codsworth.checkpoint.sweeps import in_their_folders
from codsworth.config.compose import Composed, read_config
from codsworth.config.recipe import run_path, value
from codsworth.config.schema import Config
from codsworth.config.versions import FIRST, LATEST, VERSIONS
from codsworth.distributed.launch import detect
from codsworth.errors import UserError
from codsworth.files import read_json
from codsworth.tools.ladder.rungs import as_ladders


def under_their_versions(
    compose: Callable[[str], list[Composed]], words: Sequence[Sequence[str]], ladders: bool = False
) -> list[Composed]:
    """`compose` gives a command's runs, or its `ladders`, under a version, and `words` has the overrides of each."""
    candidates: dict[str, list[Composed]] = {}
    refusals: dict[str, UserError] = {}
    for version in VERSIONS:
        try:
            candidates[version] = compose(version)
        except UserError as error:  # A command may suit the defaults of one version only.
            refusals[version] = error
            continue
        if all(run.names_version for run in candidates[version]):
            return candidates[version]
    if not candidates:
        raise refusals[LATEST]

    placed = {name: as_ladders(runs) if ladders else in_their_folders(runs, words) for name, runs in candidates.items()}
    chosen, notes = [], []
    for index in range(len(words)):
        version, note = _choose({version: configs[index] for version, configs in placed.items()})
        if version in refusals:
            raise refusals[version]
        run = candidates[version][index]
        if note and not run.names_version:
            notes.append(note)
            run = replace(run, typed=[key for key in run.typed if key != "run.dir"])  # It has acted, in any command.
        chosen.append(run)
    if detect().rank == 0:
        _tell(notes, chosen)
    return chosen


def _choose(configs: dict[str, Config]) -> tuple[str, str | None]:
    """From one run's config under each version, the version to take, and why if it is an earlier one."""
    for version, config in reversed(configs.items()):
        folder = RunDir(run_path(config))
        if version == (_version_of_run(folder) if folder.has_steps() else _version_of_ladder(folder.path)):
            note = f"{folder.path} began under recipe={version}, and keeps it. For a new run, add recipe={LATEST}"
            where = " and another run.dir." if len(set(map(run_path, configs.values()))) == 1 else "."
            return version, note + where if version != LATEST else None
    parent = next(iter(configs.values())).init.checkpoint
    if parent and (inherited := _version_of_parent(Path(parent).expanduser())) in VERSIONS.keys() - {LATEST}:
        return str(inherited), f"This branch takes its parent's recipe={inherited}. recipe={LATEST} is the latest."
    return LATEST, None


def _version_of_run(folder: RunDir) -> object:
    with suppress(UserError):  # Whoever goes on to use the folder says what is wrong with it.
        return value(folder.config(), "recipe") if folder.exists() else None
    return None


def _version_of_ladder(path: Path) -> object:
    with suppress(UserError):
        return value(read_config(path / LADDER), "recipe") if os.path.exists(path / LADDER) else None
    return None


def _version_of_parent(path: Path) -> object:
    """Of a checkpoint, wherever it has been copied to, or else of the run that `path` is or lies in."""
    with suppress(OSError, UserError, AttributeError):
        return str(read_json(path / "state.json").get("recipe", FIRST))
    return _version_of_run(RunDir(path)) or _version_of_run(RunDir(path.parent.parent))


def _tell(notes: list[str], runs: list[Composed]) -> None:
    for note in dict.fromkeys(notes):
        logger.info(note)
    if len(versions := sorted({run.config.recipe for run in runs if not run.names_version})) > 1:
        logger.warning(
            f"This sweep mixes recipes {' and '.join(versions)}, so its runs differ in more than the swept keys. "
            f"Add recipe={versions[0]} or recipe={versions[-1]}."
        )
