"""From data.source to a list of files, each with its format."""

import glob
import os
import re
import sysconfig
from dataclasses import dataclass, field
from pathlib import Path

from codsworth.config.schema import DataConfig
from codsworth.data.prepare import remote
from codsworth.data.prepare.readers import EXTENSIONS, READERS, sniff_format
from codsworth.data.prepare.streams import COMPRESSED, Input
from codsworth.errors import UserError, suggest
from codsworth.files import read_json

_ABOUT_THE_DATA = re.compile(
    r"(readme|licen[cs]e|copying|changelog|citation)(\.\w+)?|(dataset_(infos?|dict)|state|metadata)\.json|~\$.*|.*~",
    re.IGNORECASE,
)
_NOT_STDLIB = {"site-packages", "dist-packages", "test", "tests", "idlelib", "lib2to3", "encodings", "pydoc_data"}


@dataclass(frozen=True)
class Found:
    inputs: list[Input]
    skipped: list[str] = field(default_factory=list)


class Missing(UserError):
    """The source names nothing that exists."""


def find(source: str | None, data: DataConfig, key: str = "data.source") -> Found:
    if data.format not in ("auto", *READERS):
        raise UserError(f"data.format={data.format} is not a format. {suggest(data.format, ['auto', *READERS])}")
    if source is None:
        return Found([Input.local(path, "text") for path in _standard_library()])
    if source.startswith("hf://"):
        files = remote.files(source, data)
        return Found([Input(name, _format(name, data) or "text", size) for name, size in files])
    path = Path(source).expanduser()
    if path.is_file():
        if not path.stat().st_size:
            raise UserError(f"{path} is empty. Point {key} at a file that has text.")
        return Found([Input.local(path, _format(path.name, data) or sniff_format(Input.local(path, ""), data))])
    matches = [path] if path.is_dir() else sorted(map(Path, glob.glob(str(path), recursive=True)))
    if not matches:
        raise Missing(f"{key}={source} matches no file or folder. Check the path; it is relative to {Path.cwd()}.")
    listed = {file: wanted for match in matches for file, wanted in _walk(match, data).items()}
    found = _choose(listed, data)
    if not found.inputs:
        raise UserError(
            f"{key}={source} holds no file of a known format ({len(found.skipped)} skipped). "
            f"Use the extensions {' '.join(EXTENSIONS)}, or set data.format."
        )
    return found


def _walk(path: Path, data: DataConfig) -> dict[Path, bool]:
    """Everything below `path` in a fixed order, and whether it may be data."""
    if path.is_file():
        return {path: not path.name.startswith(".") and not _ABOUT_THE_DATA.fullmatch(path.name)}
    if not path.is_dir():
        return {path: False}
    names = sorted(os.listdir(path))
    if "store.json" in names or ".parts" in names:
        return {path: False}  # a token store, perhaps the one being made
    if "dataset_dict.json" in names and (splits := read_json(path / "dataset_dict.json").get("splits")):
        if data.hub_split not in splits:
            raise UserError(f"{path} has no split {data.hub_split}. Set data.hub_split. {suggest('', splits)}")
        return {path / name: False for name in names if name != data.hub_split} | _walk(path / data.hub_split, data)
    if {"state.json", "dataset_info.json"} <= set(names):
        state = read_json(path / "state.json")
        if shards := [path / entry["filename"] for entry in state.get("_data_files", ())]:
            return dict.fromkeys(shards, True) | {path / name: False for name in names if path / name not in shards}
    found: dict[Path, bool] = {}
    for name in names:
        hidden = name.startswith(".") or name in ("__MACOSX", "__pycache__")
        found |= {path / name: False} if hidden else _walk(path / name, data)
    return found


def _choose(listed: dict[Path, bool], data: DataConfig) -> Found:
    formats = {path: kind for path, wanted in listed.items() if wanted and (kind := _format(path.name, data))}
    # In the hub's layout the splits lie side by side, and only one of them is for training.
    splits = {path: match[1] for path in formats if (match := re.match(r"(\w+)-\d{5}-of-\d{5}", path.name))}
    other_splits = {path for path in splits if splits[path] != data.hub_split and data.hub_split in splits.values()}
    holds_records = {path.parent for path, kind in formats.items() if kind != "text"}
    notes = {path for path in formats if path.parent in holds_records and path.suffix.lower() in (".md", ".rst")}
    left_out = listed.keys() - formats.keys() | other_splits | notes
    inputs = [Input.local(path, kind) for path, kind in formats.items() if path not in left_out]
    return Found(inputs, [str(path) for path in listed if path in left_out])


def _format(name: str, data: DataConfig) -> str | None:
    if data.format != "auto":
        return data.format
    plain = Path(name.lower())
    return EXTENSIONS.get(Path(plain.stem).suffix if plain.suffix in COMPRESSED else plain.suffix)


def _standard_library() -> list[Path]:
    """Its source, without tests, generated tables and whatever was installed beside it."""
    found = []
    for folder, folders, names in os.walk(sysconfig.get_path("stdlib")):
        folders[:] = [name for name in folders if name not in _NOT_STDLIB and not name.startswith("config-")]
        found += [Path(folder, name) for name in names if name.endswith(".py") and not name.startswith("_sysconfig")]
    return sorted(found)
