"""The report that ends a preparation: what went into the store, what stayed out, and what looks wrong."""

import codecs
import os
import shlex
from collections import Counter
from collections.abc import Iterator, Mapping
from contextlib import suppress

import numpy as np

from codsworth import bucket
from codsworth.config.schema import DataConfig
from codsworth.data.store import Store, read_origin
from codsworth.data.templates import TEMPLATE_FILE
from codsworth.data.tokenizer import END, Tokenizer
from codsworth.errors import some
from codsworth.prepare.sources import Found
from codsworth.prepare.splits import VALIDATION
from codsworth.prepare.streams import unpacked_name

MOST_NAMED = 20
_END_MARKERS = END, "<|end_of_text|>"
_MARKER, _SPECIAL, _FIELD = "marker ", "special ", "field "  # These begin the keys of the counts.


class Signs:
    """Counts, as the text goes by, whatever would make a store something else than its maker thinks."""

    def __init__(self, tokenizer: Tokenizer, encoding: str) -> None:
        self.counts = Counter[str]()
        self._encoding = codecs.lookup(encoding).name
        self._tokenizer = tokenizer

    def in_text(self, text: str) -> None:
        found = self._tokenizer.special_strings.findall(text)
        self.counts.update(_SPECIAL + one for one in found if not self._tokenizer.parses_documents)
        self.counts.update(_MARKER + one for one in _END_MARKERS if one not in found for _ in range(text.count(one)))
        if not self._encoding.startswith("utf") and not text.isascii():
            with suppress(UnicodeError):
                text.encode(self._encoding).decode()
                self.counts["garbled"] += 1

    def in_fields(self, unread: list[str]) -> None:
        self.counts.update(_FIELD + name for name in unread)

    def in_ids(self, ids: np.ndarray, text_bytes: int) -> None:
        """Many documents at once, with the size of the text that they came from."""
        tokenizer = self._tokenizer
        self.counts.update(
            tokens=len(ids), bytes=text_bytes, spelt=tokenizer.weight(ids), unknown=tokenizer.unknowns(ids)
        )


def text_warnings(counts: Counter[str]) -> Iterator[str]:
    """What the counts of Signs mean."""
    if unknown := counts["unknown"]:
        yield (
            f"{unknown:,} tokens in the text ({unknown / counts['tokens']:.2%}) are the unknown token, so what they "
            "stand for is lost. A byte-level tokenizer, such as data.tokenizer=bpe, loses nothing."
        )
    elif counts["spelt"] < counts["bytes"] / 2:
        yield (
            f"The tokens spell only {counts['spelt']:,} of the {counts['bytes']:,} bytes in the text, and the "
            "tokenizer drops the rest. A byte-level tokenizer, such as data.tokenizer=bpe, loses nothing."
        )
    for key, count in (+counts).items():  # those above zero
        if (marker := key.removeprefix(_MARKER)) != key:
            yield (
                f"The end marker {marker} stands {count:,} times in the text, and is spelt out as ordinary text. If it "
                f"divides a text file into documents, set {shlex.quote(f'data.separator={marker}')}; else remove it."
            )
    if special := _counted(counts, _SPECIAL):
        yield (
            f"Special tokens' strings are spelt out as ordinary text: {special}. To read them as those tokens, set "
            "data.special_tokens=parse. If one divides a text file into documents, make it the data.separator."
        )
    if garbled := counts["garbled"]:
        yield (
            f"{garbled:,} texts look like UTF-8 that data.encoding has garbled. Convert the other files to UTF-8, or "
            "give each encoding an entry of data.mixture."
        )
    if uncut := counts["files without ends"]:
        yield (
            f"This tokenizer's end-of-text id divides no documents in {uncut:,} of the token files. Unless each is one "
            "text, set data.tokenizer to the one that made them, or data.end_token to the token between documents."
        )


def _counted(counts: Counter[str], kind: str) -> str:
    found = [f"{key.removeprefix(kind)[:40]} ({n:,} times)" for key, n in counts.most_common() if key.startswith(kind)]
    return some(found, MOST_NAMED)


def file_warnings(found: Mapping[str, Found], digests: Mapping[str, str]) -> Iterator[str]:
    # The built-in corpora, which alone are `plain`, are not the user's to mend.
    train = {one.name: one.size for one in found["train"].inputs if not one.plain}
    copies = [name for name in train if (plain := unpacked_name(name)) != name and plain in train]
    # Tiny files, such as a package's __init__.py, are often alike, and weigh nothing.
    first_with = dict[str, str]()
    tiny = sum(train.values()) / 1000
    hashed = [name for name in train if name in digests and train[name] > tiny]
    copies += [name for name in hashed if first_with.setdefault(digests[name], name) != name]
    if copies:
        yield f"These files repeat others, and were read too: {some(copies)}. Remove them, or use a glob."


def notes(found: Mapping[str, Found], data: DataConfig, tokenizer: Tokenizer, counts: Counter[str]) -> Iterator[str]:
    """What was decided for the user: the marks around a document, and which files stay out although they hold data."""
    if tokenizer.template:
        yield f"conversations follow {TEMPLATE_FILE} (data.chat_template), and only the assistant is trained on"
    else:
        yield f"documents have {tokenizer.describe_marks(*tokenizer.marks)} (data.start_token, data.end_token)"
    if fields := _counted(counts, _FIELD):
        yield f"fields that were not read: {fields}"
    used = {os.path.abspath(one.name) for split in found.values() for one in split.inputs}
    by_split: dict[str, list[str]] = {}
    for path, split in (found["val"].other_splits | found["train"].other_splits).items():
        if os.path.abspath(path) not in used:
            by_split.setdefault(split, []).append(path)
    if by_split:
        note = " and ".join(f"the {split} split ({some(by_split[split])})" for split in sorted(by_split))
        if (offered := by_split.get(VALIDATION)) and not data.val_source:
            val_source = offered[0] if len(offered) == 1 else data.source
            note += f"; to validate on it, set {shlex.quote(f'data.val_source={val_source}')}"
        yield f"left out {note}; data.splits=false reads all files"
    if repeats := found["train"].repeats + found["val"].repeats:
        yield f"left out, as links to files that were read: {some(repeats)}"


def report(store: Store) -> str:
    origin = read_origin(store.path)
    lines = [f"Store {store.path}: {store.manifest['vocab_size']:,} ids, fingerprint {store.fingerprint[:16]}"]
    for split, counts in store.manifest["splits"].items():
        targets = counts.get("trained", counts["tokens"])
        trained = f"{targets:,} of them the assistant's, at " if store.has_masks else ""
        lines.append(
            f"{split}: {counts['documents']:,} documents, {counts['tokens']:,} tokens, "
            f"{trained}{counts['bytes'] / targets:.2f} bytes per token"
        )
    lines += origin.get("notes", ())
    if counted := [f"{count:,} {what}" for what, count in origin.get("skipped", {}).items()]:
        lines.append(f"skipped {some(counted, MOST_NAMED)}")
    if stray := origin.get("skipped_files"):
        lines.append(f"skipped, by name or extension: {some(stray, MOST_NAMED)}")
    return bucket.to_url("\n  ".join(lines))
