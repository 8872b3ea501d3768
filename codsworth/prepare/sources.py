"""From data.source to a list of files, each with its format, and without those whose names mark them as held out."""

import glob
import os
import re
import sysconfig
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from pathlib import Path

from codsworth import bucket
from codsworth.config.schema import DataConfig
from codsworth.errors import UserError, some, suggest
from codsworth.files import read_json
from codsworth.prepare import remote
from codsworth.prepare.documents import reading
from codsworth.prepare.pretokenized import SIDE_FILES
from codsworth.prepare.readers import EXTENSIONS, NOTES, READERS, format_by_content, format_by_extension
from codsworth.prepare.splits import TRAIN, VALIDATION, other_splits
from codsworth.prepare.streams import Input, unpacked_name

_NOT_STDLIB = re.compile("(site|dist)-packages|tests?|idlelib|lib2to3|encodings|pydoc_data|config-.*")
BUILTIN = {"builtin:stdlib": "text", "builtin:stdlib-chat": "docstrings"}  # how each reads Python's own source

_HIDDEN = re.compile(r"\..*|__MACOSX|__pycache__")
_ABOUT_THE_DATA = re.compile(
    r"(readme|licen[cs]e|copying|changelog|citation|datasheet)(\.\w+)?|(dataset_(infos?|dict)|state|metadata)\.json|~\$.*|.*~",
    re.IGNORECASE,
)


@dataclass
class Found:
    inputs: list[Input]
    skipped: list[str] = field(default_factory=list)  # by name or extension
    other_splits: dict[str, str] = field(default_factory=dict)  # the split of each file that was left out for it
    repeats: list[str] = field(default_factory=list)  # further names of files that are among the inputs


class Missing(UserError):
    """The source names nothing that exists."""


def find(source: str | None, data: DataConfig, key: str = "data.source") -> Found:
    """Goes by names where it can, so that a finished store is found quickly and without the readers' packages."""
    if data.format not in ("auto", *READERS):
        raise UserError(f"data.format={data.format} is not a format. {suggest(data.format, ['auto', *READERS])}")
    if source is None or source.startswith("builtin:"):
        if not (kind := BUILTIN.get(source or "builtin:stdlib")):
            raise UserError(f"{key}={source} is not built in. {suggest(str(source), BUILTIN)}")
        return Found([Input.local(path, kind, plain=True) for path in _standard_library()])
    if source.startswith("hf://"):
        files = remote.files(source, data)
        return Found([Input(name, format_of(name, data) or "text", size) for name, size in files])
    with bucket.outline(source) as path:
        return _find_files(path, source, data, key)


def _find_files(path: Path, source: str, data: DataConfig, key: str) -> Found:
    if path.is_file():
        if not path.stat().st_size:
            raise UserError(f"{path} is empty. Point {key} at a file that has text.")
        if not (kind := format_of(path.name, data)):
            with reading(unknown := Input.local(path, "text")):
                kind = format_by_content(unknown, data)
        return Found([Input.local(path, kind)])
    for_validation = key == "data.val_source" and data.hub_split == TRAIN
    wanted = VALIDATION if for_validation else data.hub_split
    if not (listed := listing(path, wanted, or_else=data.hub_split)):
        problem = "is an empty folder" if path.is_dir() else "matches no file or folder"
        where = "URL" if bucket.is_url(source) else f"path; it is relative to {Path.cwd()}"
        raise Missing(f"{key}={source} {problem}. Check the {where}.")
    found = _choose(listed, data, wanted)
    if for_validation and source == data.source:  # Here, the files that name no split are for training.
        named = other_splits(map(Path, [*(one.name for one in found.inputs), *found.other_splits]), data, TRAIN)
        found = replace(found, inputs=[one for one in found.inputs if Path(one.name) in named] or found.inputs)
    if not found.inputs:
        raise Missing(
            f"{key}={source} holds no file of a known format (skipped: {some(found.skipped)}). "
            f"Use the extensions {' '.join(EXTENSIONS.values())}, or set data.format."
        )
    return found


def _choose(listed: dict[Path, bool], data: DataConfig, split: str) -> Found:
    formats = {path: kind for path, wanted in listed.items() if wanted and (kind := format_of(path.name, data))}
    for path in () if data.skip_bad else listed:  # as git-annex and the hub's cache leave what was not fetched
        if not listed[path] and not path.exists() and format_of(path.name, data) and not _HIDDEN.fullmatch(path.name):
            raise UserError(f"{path} is a link that leads nowhere. Fetch what it points to, or set data.skip_bad=true.")
    holds_records = {path.parent for path, kind in formats.items() if kind != "text"}
    side_files = SIDE_FILES if "bin" in formats.values() else ()
    # Dolma keeps a table beside each file of ids, under the same name.
    of_ids = {path: _without_extension(path) for path in formats if format_by_extension(path.name) == "bin"}
    stems = set(of_ids.values())
    for path in list(formats):
        is_side_file = path.name.endswith(side_files) or (
            stems and path not in of_ids and _without_extension(path) in stems
        )
        if is_side_file or (path.parent in holds_records and path.suffix.lower() in NOTES):
            del formats[path]
    others = other_splits(formats, data, split)
    first_names = dict[object, Path]()
    repeats = []
    for path in formats:
        if path not in others and first_names.setdefault(identity(path), path) != path:
            repeats.append(str(path))
    skipped = [
        bucket.to_url(path) for path in sorted(listed) if path not in formats and not path.name.endswith(side_files)
    ]
    inputs = [Input.local(path, formats[path]) for path in first_names.values()]
    return Found(inputs, skipped, {bucket.to_url(path): split for path, split in others.items()}, repeats)


def _without_extension(path: Path) -> str:
    return os.path.splitext(unpacked_name(str(path)))[0]


def identity(path: str | Path) -> object:
    """The same for every link to a file. Size and time are there for filesystems that make up their inode numbers."""
    if "://" in str(path):
        return path
    status = os.stat(path)
    return status.st_dev, status.st_ino or hash(os.path.realpath(path)), status.st_size, status.st_mtime_ns


def format_of(name: str, data: DataConfig) -> str | None:
    return format_by_extension(name) if data.format == "auto" else data.format


def _standard_library() -> list[Path]:
    """Its source, without tests, generated tables and whatever was installed beside it."""
    found = []
    for folder, folders, names in os.walk(sysconfig.get_path("stdlib")):
        folders[:] = [name for name in folders if not _NOT_STDLIB.fullmatch(name)]
        found += [Path(folder, name) for name in names if name.endswith(".py") and not name.startswith("_sysconfig")]
    return sorted(found)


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
            wanted = _saved_by_datasets(path, names, split, or_else) or [
                name for name in names if not _HIDDEN.fullmatch(name)
            ]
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


def _is_ours(folder: Path) -> bool:
    """A token store or a run folder, perhaps one that this very command is beginning."""
    signs = (["store.json"], [".parts"], [bucket.LEASE], ["provenance.json", "config.yaml"], ["logs/rank0.log"])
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
