"""Telling a dataset's splits apart by the names of its files and folders, so that test data is not trained on."""

import os
import re
from collections.abc import Mapping
from pathlib import Path

from codsworth.prepare.streams import unpacked_name

TRAIN, VALIDATION = "train", "validation"
_WORDS = {
    TRAIN: "train training",
    VALIDATION: "val valid validation dev eval evaluation",
    "test": "test testing holdout heldout",
}
_SPLIT_OF = {word: split for split in _WORDS for word in _WORDS[split].split()}
_FILLERS = {"of", "part", "shard", "chunk", "split", "set", "data"}
_HUB_SHARD = re.compile(r"(\w+)-\d{5}-of-\d{5}")


def canonical(split: str) -> str:
    return _SPLIT_OF.get(split.lower(), split)


def name_splits(kinds: Mapping[Path, str | None], wanted: str) -> dict[Path, str]:
    """The split of each file that names one. `kinds` has each file's format, where its extension is that of data.

    A book may be called acid-test.txt and a program train.py. So a word within the name of plain text, and any name of
    a file of another kind, only counts if every file names a split.
    """
    # In the hub's layout a split may have any name, such as train_sft.
    shards = {path: found[1] for path in kinds if (found := _HUB_SHARD.match(path.name))}
    if wanted not in shards.values():
        shards = {}
    for path, name in shards.items():
        if name == wanted or canonical(name) != canonical(wanted):
            shards[path] = canonical(name)
    # What lies above all of the files, such as /home/test, tells none of them apart.
    shared = len(Path(os.path.commonpath([path.absolute().parent for path in kinds])).parts) if kinds else 0
    named = {path: split for path in kinds if (split := _split_in(path.absolute().parts[shared:]))}
    if len(named) < len(kinds):
        named = {path: found for path, found in named.items() if kinds[path] and (found[1] or kinds[path] != "text")}
    return {path: split for path, (split, _) in named.items()} | shards


def _split_in(parts: tuple[str, ...]) -> tuple[str, bool] | None:
    """The split that a path names, and whether a folder or the file is called that and nothing else."""
    outright, within = None, None
    name = Path(unpacked_name(parts[-1]))  # wiki.test.txt.gz is wiki.test, and so is wiki.test itself.
    for part in (*parts[:-1], name.name if name.suffix[1:].lower() in _SPLIT_OF else name.stem):
        words = {word.lower() for word in re.findall(r"[A-Z]+(?![a-z])|[A-Z]?[a-z]+|[^\W\d_]+", part)} - _FILLERS
        splits = {_SPLIT_OF[word] for word in words if word in _SPLIT_OF}
        if len(splits) == 1 and len(words) == 1:
            outright = splits.pop()
        elif len(splits) == 1:
            within = within or splits.pop()
    return (outright, True) if outright else (within, False) if within else None
