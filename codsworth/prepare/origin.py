"""What a store was made from, so that a stale one is never trained on. None of this is part of its fingerprint."""

import os
import re
import sys
from dataclasses import replace
from pathlib import Path
from typing import TypedDict

from codsworth.config.schema import DataConfig
from codsworth.config.validation import KEYS
from codsworth.data.chat import wanted_template
from codsworth.data.manifest import MANIFEST
from codsworth.data.store import Store
from codsworth.data.templates import TEMPLATE_FILE, read_template_file
from codsworth.data.tokenizer import Tokenizer, load_tokenizer
from codsworth.errors import UserError
from codsworth.files import digest, read_json, sha256
from codsworth.prepare import sources
from codsworth.prepare.streams import Input

ORIGIN = "origin.json"
_CHECKED_APART = {"source", "val_source", "dir", "mixture", "tokenizer", "vocab_size"}
Entry = tuple[str, int, int]  # a file's name, size and time


class Origin(TypedDict, total=False):
    """origin.json"""

    settings: dict[str, object]
    inputs: dict[str, list[Entry]]
    digests: dict[str, str]
    skipped: dict[str, int]
    skipped_files: list[str]
    notes: list[str]
    warnings: list[str]  # The first release had no health report, and its stores lack this.


def read_origin(folder: Path) -> Origin:
    return read_json(folder / ORIGIN) if (folder / ORIGIN).exists() else {"settings": {}, "inputs": {}}


def is_of_first_release(origin: Origin) -> bool:
    return "warnings" not in origin


def find_inputs(data: DataConfig) -> dict[str, sources.Found]:
    val = sources.find(data.val_source, data, "data.val_source") if data.val_source else sources.Found([])
    train = sources.find(data.source, data)
    # data.source=corpus/ data.val_source=corpus/val.txt must not train on val.txt.
    held_out = {_identity(one) for one in val.inputs}
    others = [one for one in train.inputs if _identity(one) not in held_out] if held_out else []
    found = {"train": replace(train, inputs=others or train.inputs), "val": val}
    if data.mixture:
        found["mixture"] = sources.Found([one for peer in peers(data) for one in find_inputs(peer)["train"].inputs])
    return found


def learning_from(data: DataConfig, others: list[DataConfig]) -> DataConfig:
    """A corpus whose tokenizer is to learn from others too. They are then part of what its store is made from."""
    return replace(data, mixture=tuple(describe(other, {})["settings"] for other in others))


def peers(data: DataConfig) -> list[DataConfig]:
    """The others of `learning_from`."""
    return [DataConfig(**settings) for settings in data.mixture]


def is_gone(data: DataConfig) -> bool:
    try:
        sources.find(data.source, data)
    except sources.Missing:
        return True
    return False


def _identity(source: Input) -> object:
    return sources.identity(source.name) if os.path.exists(source.name) else source.name


def describe(data: DataConfig, found: dict[str, sources.Found]) -> Origin:
    names = [key[5:] for key, field in KEYS.items() if field.metadata["kind"] == "corpus"]
    # Defaults are left out, so that a key added later makes no store stale.
    settings = {name: value for name in names if (value := getattr(data, name)) != KEYS[f"data.{name}"].default}
    settings.pop("dir", None)
    settings.pop("chat_template", None)  # A store holds its template, which is compared by its text.
    inputs = {split: [(one.name, one.size, one.modified) for one in found[split].inputs] for split in found}
    return {"settings": settings, "inputs": inputs}


def store_path(data: DataConfig) -> Path:
    """By default a store is named after what goes into it, so that changed input gets a store of its own."""
    if data.dir:
        return Path(data.dir).expanduser()
    stem = Path(data.source).stem if data.source else "stdlib{}{}".format(*sys.version_info)
    name = re.sub(r"\W+", "-", stem).strip("-") or "corpus"
    named, marked = data, None
    if data.tokenizer not in ("auto", "bpe", "bytes") and Path(data.tokenizer).exists():
        # By its vocabulary, as every checkpoint of a run has the same tokenizer.
        tokenizer = load_tokenizer(data.tokenizer, data.end_token)
        named = replace(data, tokenizer=tokenizer.without_chat().fingerprint)
        marked = tokenizer.with_marks(data.start_token, data.end_token)
    folder, number = _path_by_input(name, named), 1
    while (folder / MANIFEST).exists() and not (_made_with(folder, marked) and has_template(Store(folder), data)):
        number += 1  # Unlike stores that share a name get a number.
        folder = _path_by_input(f"{name}-{number}", named)
    return folder


def has_template(store: Store, data: DataConfig) -> bool:
    """Whether it has the chat template that `data` wants, or needs none."""
    return not store.has_masks or read_template_file(store.path / TEMPLATE_FILE) == wanted_template(data)[0].text


def _made_with(folder: Path, tokenizer: Tokenizer | None) -> bool:
    """A store of the first release passes, since runs resume on it. Opening it gives a warning."""
    if not tokenizer or is_of_first_release(read_origin(folder)):
        return True
    store = Store(folder)
    marks = store.manifest.get("start_id"), store.manifest["end_id"]
    return marks == (tokenizer.start_id, tokenizer.end_id) and store.tokenizer.cuts_text_like(tokenizer)


def _path_by_input(name: str, data: DataConfig) -> Path:
    try:
        found = find_inputs(data)
    except sources.Missing:  # Text is often deleted, or left behind, once it is tokenized.
        if earlier := _made_with_these_settings(name, data):
            return earlier[-1]
        raise
    folder = _default_path(name, describe(data, found))
    if not (folder / MANIFEST).exists():
        for other in _made_with_these_settings(name, data):
            if _only_the_rules_changed(read_origin(other), found):
                return other
    return folder


def _default_path(name: str, origin: Origin) -> Path:
    return Path("data", f"{name}-{digest(origin)[:8]}")


def _made_with_these_settings(name: str, data: DataConfig) -> list[Path]:
    """The finished stores, oldest first, that would have their names if their input were still as it was."""
    settings = describe(data, {})["settings"]
    finished = sorted(Path("data").glob(f"{name}-*/{MANIFEST}"), key=os.path.getmtime)
    return [
        folder
        for folder in (manifest.parent for manifest in finished)
        if folder == _default_path(name, {"settings": settings, "inputs": read_origin(folder)["inputs"]})
    ]


def _only_the_rules_changed(origin: Origin, found: dict[str, sources.Found]) -> bool:
    """Whether the first release made the store from this same source, of which it chose other files than we would."""
    if not is_of_first_release(origin):
        return False
    for split in found:
        recorded = origin["inputs"].get(split, [])
        names = {entry[0] for entry in recorded}
        wanted = {one.name for one in found[split].inputs if not one.name.endswith(".ds")}  # which it could not read
        if not (wanted <= names or (names and wanted.isdisjoint(names))):
            return False  # Files have been added since.
        if not all(os.path.isfile(entry[0]) and _same_content(entry, Path(entry[0]), origin) for entry in recorded):
            return False
    return True


def check_fresh(folder: Path, data: DataConfig) -> None:
    store, origin = Store(folder), read_origin(folder)
    made_with = str(origin["settings"].get("tokenizer", "auto")).replace("auto", "bpe", 1)
    if data.tokenizer == "bpe":
        made_size = origin["settings"].get("vocab_size", DataConfig.vocab_size)
        matches = made_with == "bpe" and made_size == data.vocab_size
    elif data.tokenizer == "auto" or (data.tokenizer == made_with and not Path(made_with).exists()):
        matches = True
    else:
        matches = store.has_vocabulary_of(load_tokenizer(data.tokenizer, data.end_token))
    if not matches:
        raise UserError(
            f"The store {folder} was made with another tokenizer ({made_with}, {store.manifest['vocab_size']} ids) "
            f"than {data.tokenizer}. Use that one, or choose another data.dir."
        )
    if data.chat_template != "auto" and not has_template(store, data):
        raise UserError(
            f"The store {folder} was made with another chat template than that of {data.chat_template}. Choose "
            f"another data.dir, or keep its own with data.chat_template={folder}."
        )
    if data.source and (change := _change(origin, replace(data, mixture=()))):
        raise UserError(
            f"The store {folder} is stale: {change}. Choose another data.dir, or delete it to prepare again."
        )


def _change(origin: Origin, data: DataConfig) -> str | None:
    before, now = origin["settings"], describe(data, {})["settings"]
    for name in sorted((before.keys() | now.keys()) - _CHECKED_APART):
        if before.get(name) != now.get(name):
            default = KEYS[f"data.{name}"].default if f"data.{name}" in KEYS else None
            return f"it was made with data.{name}={before.get(name, default)}"
    same_names = all(before.get(name) == now.get(name) for name in ("source", "val_source"))
    if same_names and str(data.source).startswith("hf://") and not data.val_source:
        return None  # The store itself pins the revision.
    try:
        found = find_inputs(data)
    except sources.Missing:
        if same_names:
            return None
        raise
    change = next(filter(None, (_changed_file(origin, split, found[split]) for split in found)), None)
    return None if change and same_names and _only_the_rules_changed(origin, found) else change


def _changed_file(origin: Origin, split: str, found: sources.Found) -> str | None:
    """The files may have moved, so they are compared in order and not by name."""
    recorded, inputs = origin["inputs"].get(split, []), found.inputs
    if len(recorded) > len(inputs) and is_of_first_release(origin):  # It read these too.
        names = [*(one.name for one in inputs), *found.other_splits, *found.repeats]
        inputs = [Input.local(path, "auto") for path in sorted(map(Path, names)) if path.is_file()]
    if len(recorded) != len(inputs):
        return f"it was made from {len(recorded)} {split} files, and now there are {len(found.inputs)}"
    for entry, one in zip(recorded, inputs):
        is_as_recorded = tuple(entry) == (one.name, one.size, one.modified)
        if not is_as_recorded and not (one.modified and _same_content(entry, Path(one.name), origin)):
            return f"{one.name} is not what it was made from"
    return None


def _same_content(entry: Entry, path: Path, origin: Origin) -> bool:
    name, size, modified = entry
    status = path.stat()
    if (str(path), status.st_size, status.st_mtime_ns) == (name, size, modified):
        return True
    return status.st_size == size and name in origin["digests"] and origin["digests"][name] == sha256(path)
