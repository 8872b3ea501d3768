"""The report that ends a preparation: what went into the store, what stayed out, and what looks wrong."""

import os
import shlex
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path

import numpy as np

from codsworth.config.schema import DataConfig
from codsworth.data.manifest import read_manifest
from codsworth.data.templates import TEMPLATE_FILE
from codsworth.data.tokenizer import END, Tokenizer
from codsworth.prepare import splits
from codsworth.prepare.origin import ORIGIN, read_origin
from codsworth.prepare.sources import Found
from codsworth.prepare.streams import COMPRESSED, POINTERS

MOST_NAMED = 20
_MARKER = "marker "  # begins the key under which an end marker is counted
_LFS_POINTER = next(iter(POINTERS))
BOTH_SPLITS = "Both splits hold"


class Signs:
    """Counts, as the text goes by, whatever would make a store something else than its maker thinks."""

    def __init__(self, tokenizer: Tokenizer) -> None:
        self.counts: Counter[str] = Counter()
        self._markers = {END, "<|end_of_text|>", tokenizer.spelling(tokenizer.end_id)}
        self._unknown_id = None if tokenizer.unknown_id == tokenizer.end_id else tokenizer.unknown_id
        self._tokenizer = tokenizer

    def in_text(self, text: str) -> None:
        for marker in self._markers:
            if marker in text:
                self.counts[_MARKER + marker] += text.count(marker)
        if text.startswith(_LFS_POINTER):
            self.counts["pointers"] += 1

    def in_ids(self, ids: np.ndarray, text_bytes: int) -> None:
        """Many documents at once, with the size of the text that they came from."""
        self.counts.update(tokens=len(ids), bytes=text_bytes, spelt=self._tokenizer.weight(ids))
        if self._unknown_id is not None:
            self.counts["unknown"] += int(np.count_nonzero(ids == self._unknown_id))


def text_warnings(counts: Mapping[str, int], where: str = "the text") -> list[str]:
    """What the counts of Signs mean."""
    found = []
    if unknown := counts.get("unknown"):
        found.append(
            f"{unknown:,} tokens in {where} ({unknown / counts['tokens']:.2%}) are the unknown token, so what they "
            "stand for is lost. A byte-level tokenizer, such as data.tokenizer=bpe, loses nothing."
        )
    elif counts.get("spelt", 0) < counts.get("bytes", 0) / 2:
        found.append(
            f"The tokens spell only {counts['spelt']:,} of the {counts['bytes']:,} bytes in {where}, and the tokenizer "
            "drops the rest. A byte-level tokenizer, such as data.tokenizer=bpe, loses nothing."
        )
    for marker, count in ((key.removeprefix(_MARKER), n) for key, n in counts.items() if key.startswith(_MARKER)):
        found.append(
            f"The end marker {marker} stands {count:,} times in {where}, and is spelt out as ordinary text. If it "
            f"divides a plain-text file into documents, set {shlex.quote(f'data.separator={marker}')}; else remove it."
        )
    if pointers := counts.get("pointers"):
        found.append(
            f"{pointers:,} documents in {where} are Git LFS pointers. Run `git lfs pull` where they came from."
        )
    if uncut := counts.get("files without ends"):
        found.append(
            f"This tokenizer's end-of-text id divides no documents in {uncut:,} of the token files. Unless each is one "
            "text, set data.tokenizer to the one that made them, or data.end_token to the token between documents."
        )
    return found


def choices(found: Mapping[str, Found], data: DataConfig, tokenizer: Tokenizer) -> list[str]:
    """What was decided for the user: the marks around a document, and which files stay out although they hold data."""
    used = {os.path.abspath(one.name) for split in found for one in found[split].inputs}
    others = found["val"].other_splits | found["train"].other_splits
    others = {name: split for name, split in others.items() if os.path.abspath(name) not in used}
    marks = describe_marks(tokenizer, tokenizer.start_id, tokenizer.end_id)
    notes = [f"documents have {marks} (data.start_token, data.end_token)"]
    if tokenizer.template:
        notes = [f"conversations follow {TEMPLATE_FILE} (data.chat_template), and only the assistant is trained on"]
    if others:
        by_split = {split: [name for name in others if others[name] == split] for split in sorted(set(others.values()))}
        note = "left out " + " and ".join(f"the {split} split ({some(names)})" for split, names in by_split.items())
        if (offered := by_split.get(splits.VALIDATION)) and not data.val_source:
            val_source = offered[0] if len(offered) == 1 else data.source
            note += f"; to validate on it, set {shlex.quote(f'data.val_source={val_source}')}"
        notes.append(f"{note}; data.splits=false reads all files")
    if repeats := found["train"].repeats + found["val"].repeats:
        notes.append(f"left out, as links to files that were read: {some(repeats)}")
    return notes


def file_warnings(found: Mapping[str, Found], digests: Mapping[str, str]) -> list[str]:
    train, val = ({one.name: one.size for one in found[split].inputs} for split in ("train", "val"))
    warnings = []
    if broken := [name for name in found["train"].skipped if os.path.islink(name) and not os.path.exists(name)]:
        warnings.append(f"These links lead nowhere, and were skipped: {some(broken)}. Fetch what they point to.")
    copies = [name for name in train if name.lower().endswith(COMPRESSED) and name.rpartition(".")[0] in train]
    first_with: dict[str, str] = {}
    # Tiny files, such as a package's __init__.py, are often alike, and weigh nothing.
    hashed = [name for name in train if name in digests and train[name] > sum(train.values()) / 1000]
    copies += [name for name in hashed if first_with.setdefault(digests[name], name) != name]
    if copies:
        warnings.append(f"These files repeat others, and were read too: {some(copies)}. Remove them, or use a glob.")
    if shared := [name for name in val if name in train or digests.get(name) in first_with]:
        warnings.append(f"{BOTH_SPLITS} {some(shared)}, so a run on this store would have no held-out score.")
    return warnings


def some(names: Sequence[str], most: int = 3) -> str:
    return ", ".join(names[:most]) + (f" and {len(names) - most:,} more" if len(names) > most else "")


def describe_marks(tokenizer: Tokenizer, start_id: int | None, end_id: int) -> str:
    start = "no start token" if start_id is None else f"the start token {tokenizer.spelling(start_id)}"
    return f"{start} and the end token {tokenizer.spelling(end_id)}"


def report(folder: Path) -> Iterable[str]:
    manifest, origin = read_manifest(folder), read_origin(folder)
    yield f"Store {folder}: {manifest['vocab_size']:,} ids, fingerprint {manifest['fingerprint'][:16]}"
    for split, figures in manifest["splits"].items():
        targets = figures.get("trained", figures["tokens"])
        per_token = f"{figures['bytes'] / targets:.2f} bytes per token"
        if "trained" in figures:
            per_token = f"{targets:,} of them the assistant's, at {per_token}"
        yield f"  {split}: {figures['documents']:,} documents, {figures['tokens']:,} tokens, {per_token}"
    yield from (f"  {note}" for note in origin.get("notes", ()))
    counted = [f"  skipped {count:,} {what}" for what, count in origin.get("skipped", {}).items()]
    yield from counted[:MOST_NAMED]
    if len(counted) > MOST_NAMED:
        yield f"  and more, listed in {ORIGIN}"
    if stray := origin.get("skipped_files"):
        where = f", listed in {ORIGIN}" if len(stray) > MOST_NAMED else ""
        yield f"  skipped, by name or extension: {some(stray, MOST_NAMED)}{where}"
