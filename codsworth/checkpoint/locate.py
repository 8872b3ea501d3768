"""Which folder a run belongs in: run.dir, or else runs/NAME[-TAG][-KEY=VALUE+KEY=VALUE]-HASH.

The swept values are there for people, and the hash of the recipe keeps new names apart. A run is known by its saved
config, so it is found again after the schema has gained a key, when its sweep is widened, and when launched alone.

Every rank works this out before the ranks meet. They agree, because none of them saves a config until all have met.
"""

import json
import re
from collections.abc import Callable, Collection
from contextlib import suppress
from functools import cache
from pathlib import Path
from typing import Any

from codsworth import bucket
from codsworth.checkpoint.migrate import read_config
from codsworth.config.keys import Tree, as_number, changed, describe_changes, recipe_keys, value
from codsworth.config.schema import Config
from codsworth.config.yaml_files import LADDER
from codsworth.errors import UserError
from codsworth.files import digest

RUNS = Path("runs")


def run_recipe(config: Config) -> Tree:
    return {key: value(config, key) for key in recipe_keys(config)}


def run_path(config: Config) -> Path:
    if config.run.dir:
        return bucket.copy_of(config.run.dir)
    return RUNS / f"{_stem(config)}-{_hash(run_recipe(config))}"


def is_named_by_us(folder: Path, config: Config, suffix: str = "") -> bool:
    return bool(re.fullmatch(rf"{re.escape(_stem(config))}{suffix}(-.+=.*)?-[0-9a-f]{{8}}", folder.name))


def locate(
    config: Config,
    typed: Collection[str],
    label: str | None = None,
    ladder_recipe: Callable[[Config], Tree] | None = None,
) -> Config:
    """The config, with run.dir set unless that would be run_path's default.

    `typed` has the keys that did not come from defaults. With a `label`, this run is one of a sweep, and run.dir is
    the parent of its folder. With `ladder_recipe`, it is a ladder.
    """
    recipe_of, file, suffix = (ladder_recipe, LADDER, "-ladder") if ladder_recipe else (run_recipe, "config.yaml", "")
    recipe = recipe_of(config)
    if config.run.dir and label is None:
        folders = [new := run_path(config)]
    else:
        parent = bucket.local(config.run.dir or RUNS)
        ending = _hash(recipe)
        new = parent / "-".join(filter(None, [_stem(config) + suffix, label, ending]))
        folders = [folder for folder in parent.glob("*") if is_named_by_us(folder, config, suffix)]
        folders.sort(key=lambda folder: (not folder.name.endswith(ending), folder))

    unfinished = []  # runs of the same name with another recipe
    for folder in folders:
        if not (saved := _saved(folder / file)) or (_stem(saved) != _stem(config) and folder != new):
            continue
        before = recipe_of(saved)
        if not (keys := [key for key in before | recipe if before.get(key) != recipe.get(key)]):
            return _in_folder(config, folder)
        if _is_unfinished(folder, file):
            unfinished.append((folder, saved, keys))

    for folder, saved, keys in unfinished:
        # A run that records no command may have been begun by this one, unless they differ in what was typed.
        is_same_command = config.command and saved.command in (config.command, None)
        if is_same_command and folder != new and not set(keys) & set(typed) - {"data.mixture"}:
            raise UserError(
                f"{folder} is unfinished, and began under other defaults:{describe_changes(saved, config, keys)}\n"
                f"To resume it, use --config {folder / file} run.dir={folder}. To start afresh, add run.tag=NAME."
            )
    return _in_folder(config, new)


def begun_by(config: Config, label: str | None) -> Config | None:
    """The saved config of the run that this very command has begun."""
    folders = [parent := bucket.local(config.run.dir or RUNS)]
    if label is not None or not config.run.dir:
        folders = [folder for folder in sorted(parent.glob("*")) if is_named_by_us(folder, config)]
    for folder in folders:
        saved = _saved(folder / "config.yaml")
        is_same = saved and saved.command == config.command and (config.run.dir or _stem(saved) == _stem(config))
        if is_same and _run_dir(folder).has_steps():
            return saved
    return None


def _hash(recipe: Tree) -> str:
    return digest(json.loads(json.dumps(recipe), parse_float=as_number))[:8]  # A sub-key's 1.0 and 1 are one recipe.


def _stem(config: Config) -> str:
    return re.sub(r"[^\w.+=-]", "_", "-".join(filter(None, [config.run.name, config.run.tag])))


def _in_folder(config: Config, folder: Path) -> Config:
    return config if folder == run_path(config) else changed(config, run={"dir": bucket.to_url(folder)})


def _saved(path: Path) -> Config | None:
    with suppress(OSError, UserError):  # Whoever goes on to use the folder says what is wrong with it.
        return _read_once(path.resolve(), path.stat().st_mtime_ns)
    return None


@cache
def _read_once(path: Path, _modified: int) -> Config:
    """Each run of a sweep looks at all of its neighbours."""
    return read_config(path)


def _is_unfinished(folder: Path, file: str) -> bool:
    if file == LADDER:
        return not (folder / "ladder.json").exists()
    run = _run_dir(folder)
    return run.has_steps() and not (run.is_finished() or run.has_diverged())


def _run_dir(folder: Path) -> Any:
    from codsworth.checkpoint.run_dir import RunDir  # It imports torch, for which --help and --cfg should not wait.

    return RunDir(folder)
