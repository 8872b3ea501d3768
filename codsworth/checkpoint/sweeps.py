"""The folders of a sweep's runs: NAME[-TAG]-KEY=VALUE+KEY=VALUE-HASH.

The values are there for people. A run is still known by its name, tag and hash alone, so it keeps its folder when the
sweep is widened, when it is launched by itself, and when that folder's name has no values.
"""

import re
from collections.abc import Sequence
from pathlib import Path

from codsworth.checkpoint.run_dir import RunDir
from codsworth.config.compose import GROUPS, Composed
from codsworth.config.keys import owner
from codsworth.config.recipe import changed, recipe_keys, run_path
from codsworth.config.schema import Config

VALUE_BYTES, LABEL_BYTES = 32, 120  # A file's name may have 255 in all.


def in_their_folders(runs: Sequence[Composed], overrides: Sequence[Sequence[str]]) -> list[Config]:
    """`overrides` has the words of each run. A run.dir that several runs share becomes the parent of their folders."""
    configs = [_without_inherited_folder(run) for run in runs]
    if len({config.run.dir for config in configs}) > 1 or (len(configs) == 1 and configs[0].run.dir):
        return configs
    swept = [place for place, words in enumerate(zip(*overrides)) if len(set(words)) > 1]
    placed = []
    for config, words in zip(configs, overrides):
        plain = _plain_path(config)
        parent = Path(config.run.dir).expanduser() if config.run.dir else plain.parent
        stem, _, recipe = plain.name.rpartition("-")
        label = _label(config, [words[place] for place in swept])
        folder = _existing(parent, config) or parent / "-".join(filter(None, [stem, label, recipe]))
        placed.append(changed(config, run={"dir": None if folder == plain and not config.run.dir else str(folder)}))
    return placed


def _plain_path(config: Config) -> Path:
    return run_path(changed(config, run={"dir": None}))


def _label(config: Config, words: list[str]) -> str:
    """Of the keys that decide the result, since runs that differ in no other are one run."""
    deciding, parts = {*recipe_keys(config), *GROUPS}, []
    for key, _, text in (word.lstrip("+").partition("=") for word in words):
        if (owner(key) or key) in deciding:
            plain = re.sub(r"[^\w.-]+", "_", text).strip("_")
            ending = plain.encode()[-VALUE_BYTES:].decode(errors="ignore")  # Paths differ at their ends.
            parts.append(f"{key}={ending}")
    return "+".join(parts).encode()[:LABEL_BYTES].decode(errors="ignore")


def _existing(parent: Path, config: Config) -> Path | None:
    plain = parent / _plain_path(config).name
    if plain.exists():
        return plain
    stem, _, recipe = plain.name.rpartition("-")
    return next((folder for folder in sorted(parent.glob(f"{stem}-*=*-{recipe}")) if _is_for(folder, config)), None)


def _is_for(folder: Path, config: Config) -> bool:
    """A tag may look like swept values. A run that has not begun has no config to tell by, and nothing to lose."""
    run = RunDir(folder)
    return _plain_path(run.config()) == _plain_path(config) if run.exists() else folder.is_dir()


def _without_inherited_folder(run: Composed) -> Config:
    """A folder that a sweep chose stands in its run's config.yaml, and is not for another recipe made from that."""
    config, plain = run.config, _plain_path(run.config)
    folder = Path(config.run.dir or "")
    was_chosen = folder.parent == plain.parent and re.fullmatch(r".+=.*-[0-9a-f]{8}", folder.name)
    if was_chosen and "run.dir" not in run.typed and folder.exists() and not _is_for(folder, config):
        return changed(config, run={"dir": None})
    return config
