"""Which files their names mark as a split that is not the wanted one."""

import os
import re
from collections import defaultdict
from collections.abc import Iterable
from itertools import chain
from pathlib import Path
from typing import NamedTuple

from codsworth.config.schema import DataConfig
from codsworth.errors import UserError
from codsworth.prepare.readers import NOTES, format_by_extension
from codsworth.prepare.streams import unpacked_name

TRAIN = "train"
VALIDATION = "validation"
_WORDS = {
    TRAIN: "train training",
    VALIDATION: "val valid validation dev eval evaluation newsdev",
    "test": "test testing holdout heldout tst testa testb devtest newstest",
}
_SPLIT_OF = {word: split for split in _WORDS for word in _WORDS[split].split()}
_FILLERS = {"of", "part", "shard", "chunk", "split", "set", "data", "v"}
_HUB_SHARD = re.compile(r"(\w+)-\d{5}-of-\d{5}")


def other_splits(paths: Iterable[Path], data: DataConfig, wanted: str) -> dict[Path, str]:
    """The files to leave out, each with the split that its name gives."""
    if not data.splits:
        return {}
    paths = list(paths)
    if not 0 < sum(TRAIN in path.with_suffix("").parts for path in paths) < len(paths):
        paths = [path for path in paths if path.suffix.lower() not in NOTES]  # A manual may have a page on testing.
    named, unclear = name_splits(paths, wanted)
    wanted = canonical(wanted)
    if wanted not in (named | unclear).values() and len(named | unclear) == len(paths):
        # Someone who names only held-out files means them. Beside training files, they are still held out.
        wanted = TRAIN
        if wanted not in (named | unclear).values():
            return {}
    for path, split in unclear.items():
        if split not in (wanted, TRAIN):
            raise UserError(
                f"By its name, {path} may be a {split} split, or only about such a thing. To leave it out, move it "
                f"into a folder called {split}, or use a glob. To read all files, set data.splits=false."
            )
    return {path: split for path, split in named.items() if split != wanted}


def canonical(split: str) -> str:
    return _SPLIT_OF.get(split.lower(), split)


class _Mention(NamedTuple):
    """Of a split, in the name of a file or a folder, with the other words of that name."""

    split: str
    before: tuple[str, ...]
    after: tuple[str, ...]


def name_splits(paths: list[Path], wanted: str) -> tuple[dict[Path, str], dict[Path, str]]:
    """The split of each file that plainly is one, and of each where that cannot be told.

    Plain are test.txt, wiki.test.txt, and a_test.txt beside a.txt or a_train.txt. Alone, a_test.txt is unclear, and
    driving-test-forum.txt is no split, unless a train.txt casts doubt on that. A program may be called test.py, so an
    unknown extension counts only if every file names a split.
    """
    # In the hub's layout a split may have any name, such as train_sft.
    shards = {path: found[1] for path in paths if (found := _HUB_SHARD.match(path.name))}
    if wanted not in shards.values():
        shards = {}
    for path, name in shards.items():
        if name == wanted or canonical(name) != canonical(wanted):
            shards[path] = canonical(name)
    # What lies above all of the files, such as /home/test, tells none of them apart.
    whole = [os.path.abspath(path) for path in paths]
    shared = len(os.path.commonpath(list(map(os.path.dirname, whole)))) if paths else 0
    names = {path: _names_in(name[shared:]) for path, name in zip(paths, whole)}
    mentions = {path: list(filter(None, map(_mention, names[path]))) for path in paths}
    splits_of = defaultdict(set)  # by the words that a family of files has in common
    for mention in chain.from_iterable(mentions.values()):
        splits_of[mention.before or mention.after].add(mention.split)
    all_names = set(chain.from_iterable(names.values()))
    all_mention = all(mentions.values())
    has_train = any(name[-1:] == (TRAIN,) for name in all_names)
    named = {}
    unclear = {}
    for path in paths:
        for split, before, after in mentions[path] if all_mention or format_by_extension(path.name) else ():
            if not (before or after):
                named[path] = split
            elif len(splits_of[before or after]) > 1 or before + after in all_names:
                named.setdefault(path, split)
            elif has_train or not after or len(before + after) == 1:
                unclear[path] = split
    named |= shards
    return named, {path: split for path, split in unclear.items() if path not in named}


def _names_in(path: str) -> list[tuple[str, ...]]:
    """The words of each folder, and of each part of the file's name between dots: wiki.test.txt.gz is wiki and test."""
    stem, extension = os.path.splitext(unpacked_name(path))
    stem = re.sub(r"(?i)(h[oe]ld)[-_ ](out)", lambda found: (found[1] + found[2]).lower(), stem)
    stem = re.sub(r"(?i)(train|test|val|valid|dev)(set|split)", r"\1_\2", stem)
    parts = re.split(r"[/.]", stem + extension if extension[1:].lower() in _SPLIT_OF else stem)
    words = (map(str.lower, re.findall(r"[A-Z]+(?![a-z])|[A-Z]?[a-z]+|[^\W\d_]+", part)) for part in parts)
    return [tuple(word for word in name if word not in _FILLERS) for name in words]


def _mention(words: tuple[str, ...]) -> _Mention | None:
    places = [index for index, word in enumerate(words) if word in _SPLIT_OF]
    splits = {_SPLIT_OF[words[index]] for index in places}
    if not splits or {TRAIN} < splits:  # as in train_val
        return None
    return _Mention(_SPLIT_OF[words[places[0]]], words[: places[0]], words[places[-1] + 1 :])
