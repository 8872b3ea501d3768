"""What a store was made from, so that a stale one is never trained on. None of this is part of its fingerprint."""

import os
import re
import sys
from dataclasses import replace
from pathlib import Path
from typing import Any

from codsworth.config.schema import DataConfig
from codsworth.config.validation import KEYS
from codsworth.data.prepare import sources
from codsworth.data.prepare.streams import Input
from codsworth.data.store import Store
from codsworth.data.tokenizer import load_tokenizer
from codsworth.errors import UserError
from codsworth.files import digest, read_json, sha256

ORIGIN = "origin.json"
_CHECKED_APART = {"source", "val_source", "dir", "mixture", "tokenizer", "vocab_size"}


def find_inputs(data: DataConfig) -> dict[str, sources.Found]:
    val = sources.find(data.val_source, data, "data.val_source") if data.val_source else sources.Found([])
    train, held_out = sources.find(data.source, data), {os.path.realpath(one.name) for one in val.inputs}
    # data.source=corpus/ data.val_source=corpus/val.txt must not train on val.txt.
    others = [one for one in train.inputs if os.path.realpath(one.name) not in held_out] if held_out else []
    return {"train": sources.Found(others or train.inputs, train.skipped), "val": val}


def describe(data: DataConfig, found: dict[str, sources.Found]) -> dict[str, Any]:
    names = [key[5:] for key, field in KEYS.items() if field.metadata["kind"] == "corpus"]
    # Defaults are left out, so that a key added later makes no store stale.
    settings = {name: value for name in names if (value := getattr(data, name)) != KEYS[f"data.{name}"].default}
    settings.pop("dir", None)
    inputs = {split: [[one.name, one.size, one.modified] for one in found[split].inputs] for split in found}
    return {"settings": settings, "inputs": inputs}


def store_path(data: DataConfig) -> Path:
    """By default a store is named after what goes into it, so that changed input gets a store of its own."""
    if data.dir:
        return Path(data.dir).expanduser()
    name = (
        re.sub(r"\W+", "-", Path(data.source).stem).strip("-")
        if data.source
        else "stdlib{}{}".format(*sys.version_info)
    )
    if data.tokenizer not in ("auto", "bpe", "bytes") and Path(data.tokenizer).exists():
        data = replace(data, tokenizer=load_tokenizer(data.tokenizer).fingerprint)  # as every checkpoint of a run has
    return Path("data", f"{name or 'corpus'}-{digest(describe(data, find_inputs(data)))[:8]}")


def check_fresh(folder: Path, data: DataConfig) -> None:
    store = Store(folder)
    origin = read_json(folder / ORIGIN) if (folder / ORIGIN).exists() else {"settings": {}}
    made_with = origin["settings"].get("tokenizer", "auto").replace("auto", "bpe", 1)
    if data.tokenizer == "bpe":
        made_size = origin["settings"].get("vocab_size", DataConfig.vocab_size)
        matches = made_with == "bpe" and made_size == data.vocab_size
    elif data.tokenizer == "auto" or (data.tokenizer == made_with and not Path(made_with).exists()):
        matches = True
    else:
        matches = load_tokenizer(data.tokenizer).fingerprint == store.manifest["tokenizer"]
    if not matches:
        raise UserError(
            f"The store {folder} was made with another tokenizer ({made_with}, {store.manifest['vocab_size']} ids) "
            f"than {data.tokenizer}. Use that one, or choose another data.dir."
        )
    if data.source and (change := _change(origin, data)):
        raise UserError(
            f"The store {folder} is stale: {change}. Choose another data.dir, or delete it to prepare again."
        )


def _change(origin: dict[str, Any], data: DataConfig) -> str | None:
    before, now = origin["settings"], describe(data, {})["settings"]
    for name in sorted((before.keys() | now.keys()) - _CHECKED_APART):
        if before.get(name) != now.get(name):
            return f"it was made with data.{name}={before.get(name, KEYS[f'data.{name}'].default)}"
    same_names = all(before.get(name) == now.get(name) for name in ("source", "val_source"))
    if same_names and str(data.source).startswith("hf://") and not data.val_source:
        return None  # The store itself pins the revision.
    try:
        found = find_inputs(data)
    except sources.Missing:
        if same_names:
            return None  # Text is often deleted, or left behind, once it is tokenized.
        raise
    for split in found:
        recorded, inputs = origin.get("inputs", {}).get(split, []), found[split].inputs
        if len(recorded) != len(inputs):
            return f"it was made from {len(recorded)} {split} files, and now there are {len(inputs)}"
        for entry, one in zip(recorded, inputs):
            if not _same_content(entry, one, origin["digests"]):
                return f"{one.name} is not what it was made from"
    return None


def _same_content(entry: list[Any], source: Input, digests: dict[str, str]) -> bool:
    if entry == [source.name, source.size, source.modified]:
        return True
    return bool(source.modified) and entry[1] == source.size and digests.get(entry[0]) == sha256(Path(source.name))
