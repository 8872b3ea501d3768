"""Listing what a folder or a glob names, in a fixed order, and entering no folder twice however links lead there."""

import glob
import os
import re
from collections.abc import Iterator
from pathlib import Path

from codsworth.errors import UserError, suggest
from codsworth.files import read_json

_ABOUT_THE_DATA = re.compile(
    r"(readme|licen[cs]e|copying|changelog|citation)(\.\w+)?|(dataset_(infos?|dict)|state|metadata)\.json|~\$.*|.*~",
    re.IGNORECASE,
)


def listing(path: Path, split: str, or_else: str) -> dict[Path, bool]:
    """Everything that `path` names, and whether it may be data. `datasets` saves splits, of which one is wanted."""
    listed: dict[Path, bool] = {}
    entered: set[str] = set()

    def visit(path: Path) -> None:
        if path.is_file():
            listed.setdefault(path, not path.name.startswith(".") and not _ABOUT_THE_DATA.fullmatch(path.name))
        elif not path.is_dir() or _is_ours(path):
            listed[path] = False
        elif (real := os.path.realpath(path)) not in entered:
            entered.add(real)
            names = sorted(os.listdir(path))
            wanted = _saved_by_datasets(path, names, split, or_else) or [name for name in names if not _is_hidden(name)]
            for name in wanted:
                visit(path / name)
            listed.update({path / name: False for name in set(names) - set(wanted)})

    for match in sorted(set(_expand(Path(path.anchor), path.relative_to(path.anchor).parts, set()))):
        visit(match)
    return listed


def _expand(folder: Path, pattern: tuple[str, ...], entered: set[str]) -> Iterator[Path]:
    """A glob, one level at a time. A name that exists is taken as it is, so that `c[1]/*.txt` reads `c[1]`."""
    if not pattern:
        yield folder
    elif pattern[0] != "**":
        for name in pattern[:1] if os.path.lexists(folder / pattern[0]) else glob.glob(pattern[0], root_dir=folder):
            if len(pattern) == 1 or name == pattern[0] or not _is_ours(folder / name):
                yield from _expand(folder / name, pattern[1:], set())
    elif folder.is_dir() and (real := os.path.realpath(folder)) not in entered and not _is_ours(folder):
        entered.add(real)
        yield from _expand(folder, pattern[1:], set())
        for name in sorted(glob.glob("*/", root_dir=folder)):
            yield from _expand(folder / name, pattern, entered)


def _is_hidden(name: str) -> bool:
    return name.startswith(".") or name in ("__MACOSX", "__pycache__")


def _is_ours(folder: Path) -> bool:
    """A token store or a run folder, perhaps one that this very command is beginning."""
    signs = (["store.json"], [".parts"], ["provenance.json", "config.yaml"], ["logs/rank0.log"])
    return any(all(os.path.exists(folder / name) for name in names) for names in signs)


def _saved_by_datasets(folder: Path, names: list[str], split: str, or_else: str) -> list[str]:
    """The wanted split's folder, or that folder's shards in their order. Nothing, for any other folder."""
    try:
        if "dataset_dict.json" in names and (splits := read_json(folder / "dataset_dict.json").get("splits")):
            if split not in splits and or_else not in splits:
                raise UserError(f"{folder} has no split {or_else}. Set data.hub_split. {suggest('', splits)}")
            return [split if split in splits else or_else]
        if {"state.json", "dataset_info.json"} <= set(names):
            shards = [entry["filename"] for entry in read_json(folder / "state.json").get("_data_files", ())]
            if lost := [shard for shard in shards if not (folder / shard).is_file()]:
                raise UserError(f"{folder / lost[0]} is listed in state.json, and is missing. Copy the folder again.")
            return shards
    except (AttributeError, KeyError, TypeError):
        raise UserError(f"{folder} is not as datasets saves it. Copy it again, or name its files by a glob.") from None
    return []
