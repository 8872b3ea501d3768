"""The faults of a store that the first release made. It had no health report, and it misread some input in silence.

Such a store is still used as it is, since runs resume on it. This finds what to warn of, in its record and tokens.
"""

import os
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import fields
from pathlib import Path

import numpy as np

from codsworth.config.schema import DataConfig
from codsworth.data.store import Store
from codsworth.errors import UserError
from codsworth.prepare import health, origin, sources
from codsworth.prepare.records import Bad, Broken
from codsworth.prepare.tables import read_table

SAMPLES, SAMPLE_TOKENS = 16, 4096
TABLE_BYTES = 1 << 20  # Tables up to this size in all are read again.


def warnings_about(folder: Path) -> list[str]:
    made_from = origin.read_origin(folder)
    if not origin.is_of_first_release(made_from):
        return made_from["warnings"]
    known = {field.name for field in fields(DataConfig)}
    data = DataConfig(**{name: value for name, value in made_from["settings"].items() if name in known})  # type: ignore[arg-type]
    store, entries = Store(folder), made_from["inputs"].get("train", [])
    names = [name for name, _, _ in entries]
    faults = [*_wrong_files(names, data), *_misread_ids(store, names, data), *_misread_tables(store, entries, data)]
    advice = "It is used as it is, so that its runs resume; for a sound store, choose a new data.dir."
    return [f"{fault} {advice}" for fault in faults] + (_in_a_sample(store) if data.source else [])


def _wrong_files(names: list[str], data: DataConfig) -> Iterator[str]:
    if not data.source or data.source.startswith("hf://"):
        return
    if others := sources.other_splits(map(Path, names), data, data.hub_split):
        yield f"Its training data includes test or validation files: {health.some(list(map(str, others)))}."
    present = [name for name in names if os.path.isfile(name)]
    if repeats := len(present) - len(set(map(sources.identity, present))):
        yield f"It holds {repeats:,} files more than once, through links."
    try:
        wanted = {one.name for one in sources.find(data.source, data).inputs}
    except UserError:
        return
    if present and wanted.isdisjoint(present):
        yield f"It was made from {health.some(present)}, and data.source={data.source} means other files."


def _misread_ids(store: Store, names: list[str], data: DataConfig) -> Iterator[str]:
    if files := [name for name in names if sources.format_of(name, data) == "bin"]:
        ids = store.read(0, SAMPLE_TOKENS)
        is_too_narrow = store.manifest["vocab_size"] > 2**16 and ids.max() < 2**16
        if is_too_narrow or np.count_nonzero(ids == 0) > len(ids) / 3:  # The upper half of a small 32-bit id is 0.
            yield f"The ids in {health.some(files)} were read as 16-bit, and seem to be wider."


def _misread_tables(store: Store, entries: list[origin.Entry], data: DataConfig) -> Iterator[str]:
    """Small ones are read again, if they are still there and are all that the store holds."""
    names = [name for name, _, _ in entries]
    if not entries or data.max_tokens or sum(size for _, size, _ in entries) > TABLE_BYTES:
        return
    for name, size, _ in entries:
        if sources.format_of(name, data) != "csv" or not os.path.isfile(name) or os.path.getsize(name) != size:
            return
    splits = [store.manifest["splits"][split] for split in (["train"] if data.val_source else ["train", "val"])]
    stored = sum(split["tokens"] - split["documents"] for split in splits)
    with suppress(UnicodeError):  # Plain UTF-8 only, since a finished store must open without the readers' packages.
        if _tokens_in_tables(names, store, data) != stored:
            yield f"Rows of {health.some(names)} were misread, or read two ways."


def _tokens_in_tables(names: list[str], store: Store, data: DataConfig) -> int | None:
    """None if they would be refused."""
    cells = []
    for name in names:
        with open(name, encoding="utf-8-sig") as stream:
            try:
                cells += [record.content for record in read_table(stream, data)]
            except Broken:
                return None
    if not data.skip_bad and any(isinstance(cell, Bad) for cell in cells):
        return None
    return sum(map(len, store.tokenizer.encode([cell for cell in cells if isinstance(cell, str) and cell.strip()])))


def _in_a_sample(store: Store) -> list[str]:
    signs = health.Signs(store.tokenizer)
    for start in range(0, store.tokens, max(SAMPLE_TOKENS, store.tokens // SAMPLES)):
        ids = store.read(start, start + SAMPLE_TOKENS)
        signs.in_ids(ids, 0)
        for document in np.split(ids, np.flatnonzero(ids == store.manifest["end_id"])):
            signs.in_text(store.tokenizer.decode(document[document != store.manifest["end_id"]]))
    return health.text_warnings(signs.counts, "a sample of the text")
