"""What a store is made from: which gives it its default name, and tells whether it is stale."""

import re
import sys
from dataclasses import fields, replace
from pathlib import Path

from loguru import logger

from codsworth import bucket
from codsworth.config.schema import DataConfig
from codsworth.data.lineage import check_tokenizer, has_template
from codsworth.data.store import MANIFEST, Origin, Store, is_finished, read_origin
from codsworth.data.tokenizer import Tokenizer, load_tokenizer
from codsworth.errors import UserError
from codsworth.files import Json, digest, sha256
from codsworth.prepare import sources
from codsworth.prepare.sources import Found, Missing

VERSION = 5  # Raise it when the same input gives another store, which then gets another name.
_CHECKED_APART = {"source", "val_source", "mixture", "tokenizer", "vocab_size"}


def find_inputs(data: DataConfig) -> dict[str, Found]:
    """The files of each split, and under "mixture" those of other corpora that the tokenizer learns from."""
    val = sources.find(data.val_source, data, "data.val_source") if data.val_source else Found([])
    train = sources.find(data.source, data)
    # data.source=corpus/ data.val_source=corpus/val.txt must not train on val.txt.
    if held_out := {sources.identity(one.name) for one in val.inputs}:
        train = replace(
            train, inputs=[one for one in train.inputs if sources.identity(one.name) not in held_out] or train.inputs
        )
    found = {"train": train, "val": val}
    if data.mixture:
        found["mixture"] = Found([one for peer in peers(data) for one in find_inputs(peer)["train"].inputs])
    return found


def peers(data: DataConfig) -> list[DataConfig]:
    """Within one corpus's keys, `mixture` holds the settings of the others that its tokenizer learns from."""
    return [DataConfig(**settings) for settings in data.mixture]


def settings_of(data: DataConfig) -> dict[str, object]:
    """The keys that decide the tokens. Defaults are left out, so that a key added later makes no store stale."""
    keys = [key for key in fields(data) if key.metadata["kind"] == "corpus" and getattr(data, key.name) != key.default]
    # A store holds its template, which is compared by its text.
    return {key.name: getattr(data, key.name) for key in keys if key.name not in ("dir", "chat_template")}


def describe(data: DataConfig, found: dict[str, Found]) -> Origin:
    inputs = {split: [(one.name, one.size, one.modified) for one in found[split].inputs] for split in found}
    return {"version": VERSION, "settings": settings_of(data), "inputs": inputs}


def store_path(data: DataConfig, run_dir: str | None) -> Path:
    """By default a store is named after what goes into it, so that changed input gets a store of its own."""
    if data.dir:
        return bucket.local(data.dir)
    root = Path("data")
    if run_dir and bucket.is_url(run_dir):  # beside the run, unless that takes up a whole bucket
        root = bucket.local(re.sub(r"(?<!/)/[^/]+$", "", run_dir.rstrip("/")) + "/stores")
    stem = Path(data.source).stem if data.source else "stdlib{}{}".format(*sys.version_info)
    name = re.sub(r"\W+", "-", stem).strip("-") or "corpus"
    named = data
    if tokenizer := _local_tokenizer(data):  # By its vocabulary, as every checkpoint of a run has the same tokenizer.
        named = replace(data, tokenizer=tokenizer.without_chat().fingerprint)
    folder = _path_by_input(root, name, named)
    number = 1
    while is_finished(folder) and not suits(folder, data):
        number += 1  # Unlike stores that would have one name get a number.
        folder = _path_by_input(root, f"{name}-{number}", named)
    return folder


def suits(folder: Path, data: DataConfig) -> bool:
    """Whether a store agrees with `data` in what its name leaves out."""
    store = Store(folder)
    tokenizer = _local_tokenizer(data)
    return (not tokenizer or store.was_cut_by(tokenizer.with_marks(data))) and has_template(store, data)


def _local_tokenizer(data: DataConfig) -> Tokenizer | None:
    is_local = data.tokenizer not in ("auto", "bpe", "bytes") and Path(data.tokenizer).exists()
    return load_tokenizer(data.tokenizer, data.end_token) if is_local else None


def _path_by_input(root: Path, name: str, data: DataConfig) -> Path:
    def path(origin: object) -> Path:
        return root / f"{name}-{digest(origin)[:8]}"

    earlier = []  # stores with these settings, newest first
    manifests = root.glob(f"{name}-*/{MANIFEST}")
    for manifest in sorted(manifests, key=lambda file: -read_origin(file.parent).get("time", file.stat().st_mtime)):
        made_from: Json = {key: x for key, x in read_origin(manifest.parent).items() if key in ("version", "inputs")}
        if manifest.parent == path(made_from | {"settings": settings_of(data)}):
            is_from_hub = all(file[0].startswith("hf://") for files in made_from["inputs"].values() for file in files)
            if is_from_hub and made_from.get("version") == VERSION:
                return manifest.parent  # It pins its revision, whatever becomes of HF_HOME.
            earlier.append(manifest.parent)
    try:
        named = path(describe(data, find_inputs(data)))
        # On each fresh machine, the same files have other times.
        for folder in earlier if bucket.url_of(root) and named not in earlier else ():
            if (origin := read_origin(folder))["version"] == VERSION and not _change(origin, data):
                return folder
        return named
    except Missing:  # Text is often deleted once it is tokenized.
        if not earlier:
            raise
    logger.warning(f"Nothing is left of data.source={data.source}, so its newest store is used.")
    return earlier[0]


def check_fresh(folder: Path, data: DataConfig) -> None:
    """One that is named after its input is fresh by its name."""
    check_tokenizer(Store(folder), data)
    if data.source and data.dir and (change := _change(read_origin(folder), replace(data, mixture=()))):
        raise UserError(
            f"The store {folder} is stale: {change}. Choose another data.dir, or delete it to prepare again."
        )


def check_same(folder: Path, data: DataConfig) -> None:
    """That a store which was not found by its name is made from what `data` names."""
    check_fresh(folder, data if data.dir else replace(data, dir=str(folder), source=data.source or "builtin:stdlib"))


def _change(origin: Origin, data: DataConfig) -> str | None:
    before = origin["settings"]
    now = settings_of(data)
    changed = {name for name in before | now if before.get(name) != now.get(name)}
    if name := min(changed - _CHECKED_APART, default=None):
        return f"it was made with data.{name}={before.get(name, getattr(DataConfig, name, None))}"
    same_names = changed.isdisjoint({"source", "val_source"})
    if same_names and str(data.source).startswith("hf://") and not data.val_source:
        return None  # The store itself pins the revision.
    try:
        found = find_inputs(data)
    except Missing:
        if not same_names:
            raise
        return None
    for split in found:  # The files may have moved, so they are compared in order and not by name.
        recorded = origin["inputs"].get(split, [])
        inputs = found[split].inputs
        if len(recorded) != len(inputs):
            return f"it was made from {len(recorded)} {split} files, and now there are {len(inputs)}"
        for (name, size, modified), one in zip(recorded, inputs):
            if (name, size, modified) != (one.name, one.size, one.modified):
                known = "://" not in one.name and size == one.size and origin["digests"].get(name)
                if not known or known != sha256(Path(one.name)):
                    return f"{one.name} is not what it was made from"
    return None
