"""Reading a token store: a folder of memory-mapped ids, described by store.json. docs/data.md has the format."""

import mmap
import os
import threading
from collections.abc import Iterator, Mapping, Sequence
from functools import cache, cached_property
from pathlib import Path
from typing import NotRequired, SupportsIndex, TypedDict, overload

import numpy as np
from numpy.typing import NDArray

from codsworth import bucket
from codsworth.data.tokenizer import Tokenizer, load_tokenizer
from codsworth.errors import UserError
from codsworth.files import digest, read_json, read_versioned, sha256

MANIFEST = "store.json"
ORIGIN = "origin.json"
PLAIN_FORMAT, CHAT_FORMAT = 1, 2  # The second adds the masks and the chat template.
SPLITS = ("train", "val")
AT_ONCE_BYTES = 1 << 29  # to check against the checksums before the first read: about a second of work
OPEN_FILES = 128
CHUNK = 1 << 20  # numbers to hold at once on a pass over a file
LINE_BITS = 40  # A document's source is one number: the index of its file, and in these bits its line.

Ids = NDArray[np.int64]
Span = tuple[int, int]  # [start, stop) in a split's stream of tokens
Spans = list[Span]  # those that make up one sequence, end to end


class FileEntry(TypedDict):
    size: int
    sha256: str


class Manifest(TypedDict):
    """store.json"""

    format: int
    fingerprint: str
    dtype: str
    shard_tokens: int
    tokenizer: str  # its fingerprint
    vocab_size: int
    start_id: NotRequired[int | None]
    end_id: int
    splits: dict[str, dict[str, int]]  # counts of documents, tokens, bytes and, in chat data, trained tokens
    files: dict[str, FileEntry]


class Origin(TypedDict, total=False):
    """origin.json: what a store was made from, and the report. None of this is part of the fingerprint."""

    version: int  # of the preparation
    time: float  # at which it ended, since a copy's files may not tell
    settings: dict[str, object]  # the data keys that differed from their defaults
    inputs: dict[str, list[tuple[str, int, int]]]  # each file's name, size and time
    digests: dict[str, str]
    skipped: dict[str, int]
    skipped_files: list[str]
    notes: list[str]
    warnings: list[str]


class Store:
    """One split, as a stream of tokens."""

    excluded = np.zeros(0, np.int64)  # where each document of data.exclude starts and stops

    def __init__(self, path: str | os.PathLike[str], split: str = "train") -> None:
        self.path = bucket.local(path)
        self.split = split
        if split not in SPLITS:
            raise UserError(f"A store has no split {split!r}. Choose train or val.")
        self.manifest = manifest = _read_manifest(self.path)
        self.fingerprint = manifest["fingerprint"]
        self.files = manifest["files"]
        self.tokens = manifest["splits"][split]["tokens"]
        self.documents = manifest["splits"][split]["documents"]
        self.marks = manifest.get("start_id"), manifest["end_id"]  # the ids around each document
        self.has_masks = manifest["format"] == CHAT_FORMAT
        self._maps: dict[str, np.ndarray] = {}
        self._damaged: mmap.mmap | None = None  # the name of a file that the background check has found damaged

    def __getstate__(self) -> dict[str, object]:
        state = {name: value for name, value in vars(self).items() if name != "tokenizer"}
        return state | {"_maps": {}, "_damaged": None}

    def read(self, start: int, stop: int) -> Ids:
        """A span of the stream, whatever documents and shards it crosses."""
        if self._damaged is not None and self._damaged[0]:
            raise self.damage(self._damaged[:].rstrip(b"\0").decode())
        size = self.manifest["shard_tokens"]
        dtype = self.manifest["dtype"]
        stop = min(stop, self.tokens)
        pieces = [
            self._map(shard_name(self.split, shard), dtype)[max(start - shard * size, 0) : stop - shard * size]
            for shard in range(start // size, (stop - 1) // size + 1)
        ]
        return np.concatenate(pieces, dtype=np.int64)

    def read_once(self, start: int, stop: int) -> np.ndarray:
        """For a pass over the stream. Unlike `read`, this lets the system read ahead, and leaves nothing in memory."""
        size = self.manifest["shard_tokens"]
        dtype = np.dtype(self.manifest["dtype"])
        pieces = []
        while start < min(stop, self.tokens):
            file = self.file(shard_name(self.split, start // size))
            pieces.append(np.fromfile(file, dtype, stop - start, offset=start % size * dtype.itemsize))
            start += len(pieces[-1])
        return np.concatenate(pieces)

    def is_excluded(self, start: int, stop: int) -> np.ndarray:
        return self.excluded.searchsorted(np.arange(start, min(stop, self.tokens)), "right") % 2 == 1

    def trained(self, start: int, stop: int) -> np.ndarray | None:
        """The loss mask of read(start, stop). None in plain text, where every token is a target."""
        if not self.has_masks:
            return None
        # The file lists where the trained spans start and stop, so an odd count of entries lies before a target.
        edges = self._map(f"{self.split}.mask")
        before, last = edges.searchsorted([start, stop], "right")
        return (before + edges[before:last].searchsorted(np.arange(start, min(stop, self.tokens)), "right")) % 2 == 1

    def ends_document(self, start: int, stop: int) -> np.ndarray:
        """For each token of read(start, stop), whether it is its document's last, or the last that is read."""
        first, last = self.offsets.searchsorted([start, stop], "right")
        return np.isin(np.arange(start + 1, stop + 1), [*self.offsets[first:last], stop])

    @property
    def offsets(self) -> np.ndarray:
        """Where each document starts in the stream, and then where the stream ends."""
        return self._map(f"{self.split}.offsets")

    def span_of(self, document: int) -> Span:
        return tuple(self.offsets[document : document + 2].tolist())

    def document_at(self, token: int) -> int:
        return int(self.offsets.searchsorted(token, "right")) - 1

    @cached_property
    def inputs(self) -> list[str]:
        """The files that its documents came from. The format makes that optional."""
        inputs = read_origin(self.path)["inputs"] if "train.sources" in self.files else {}
        return [name for split in SPLITS for name, *_ in inputs.get(split, ())]

    def source_of(self, document: int) -> tuple[str | None, int | None]:
        """The file and the line, or the row, at which it begins."""
        if not self.inputs:
            return None, None
        file, line = divmod(int(self._map(f"{self.split}.sources")[document]), 1 << LINE_BITS)
        return self.inputs[file], line

    def spans_of(self, documents: Sequence[int]) -> Ids:
        """(n, 2): span_of for scattered documents. Unlike `offsets`, this leaves none of the file in memory."""
        with self.file(f"{self.split}.offsets").open("rb") as file:
            pairs = b"".join(os.pread(file.fileno(), 16, 8 * document) for document in documents)
        return np.frombuffer(pairs, "<i8").reshape(-1, 2)

    def lengths(self) -> Iterator[Ids]:
        """Of all documents, CHUNK at a time. Unlike a pass over `offsets`, this leaves none of the file in memory."""
        return self._differences(f"{self.split}.offsets")

    def hashes(self) -> Iterator[Ids]:
        """Of all documents' text, CHUNK at a time. The format makes them optional."""
        return self._differences(f"{self.split}.hashes")

    def _differences(self, name: str) -> Iterator[Ids]:
        for first in range(0, self.documents if name in self.files else 0, CHUNK):
            yield np.diff(np.fromfile(self.file(name), "<i8", CHUNK + 1, offset=8 * first))

    def whole_turns(self, spans: Ids, seq_len: int) -> Ids:
        """(n, 2) conversations, each up to the end of its last answer that fits a sequence. Empty if none does."""
        starts, stops = spans.T
        edges = self._map(f"{self.split}.mask")  # Every second one ends an answer.
        last = edges.searchsorted(np.minimum(stops, starts + seq_len + 1), "right") // 2 * 2 - 1
        return np.stack([starts, np.where(last > 0, np.maximum(edges[last], starts), starts)], 1)

    def file(self, name: str) -> Path:
        """From a bucket, each is fetched when it is first read."""
        if not (path := self.path / name).exists() and self._is_damaged(name):
            raise self.damage(name)
        return path

    def _map(self, name: str, dtype: str = "<i8") -> np.ndarray:
        if name not in self._maps:
            if len(self._maps) >= OPEN_FILES:
                del self._maps[next(iter(self._maps))]
            with self.file(name).open("rb") as file:
                mapped = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)
            if name.endswith(".bin"):
                mapped.madvise(mmap.MADV_RANDOM)  # Reading ahead would fetch megabytes for each sequence.
            self._maps[name] = np.frombuffer(mapped, dtype)
        return self._maps[name]

    # What it holds

    @cached_property
    def content(self) -> str:
        """A hash of this split's tokens and bounds. Unlike the fingerprint, it stays when a vocabulary gains tokens."""
        own = (f"{self.split}-", f"{self.split}.offsets")
        return digest({name: entry["sha256"] for name, entry in self.files.items() if name.startswith(own)})

    @property
    def name(self) -> str:
        """What a list of documents knows it by."""
        return self.content[:12]

    @property
    def text(self) -> str:
        """A hash of this split's text, which is the same under any tokenizer: by its documents' sizes and hashes."""
        names = f"{self.split}.bytes", f"{self.split}.hashes"
        return digest([self.files[name]["sha256"] for name in names if name in self.files] or self.content)

    @cached_property
    def tokenizer(self) -> Tokenizer:
        tokenizer = load_tokenizer(self.path)
        described = self.manifest["tokenizer"], self.manifest["end_id"], self.manifest["vocab_size"]
        if (tokenizer.fingerprint, tokenizer.end_id, tokenizer.size) != described:
            raise UserError(
                f"The tokenizer in {self.path} is not the one that {MANIFEST} describes. Restore the store from a "
                "copy, or delete it and prepare it again."
            )
        return tokenizer

    @cached_property
    def plain_fingerprint(self) -> str:
        """Of its tokenizer without the tokens that were added for chat."""
        return self.tokenizer.without_chat().fingerprint if self.has_masks else self.manifest["tokenizer"]

    def has_vocabulary_of(self, tokenizer: Tokenizer) -> bool:
        """Apart from any tokens that were added for chat."""
        return tokenizer.without_chat().fingerprint_with(self.manifest["end_id"]) == self.plain_fingerprint

    def was_cut_by(self, tokenizer: Tokenizer) -> bool:
        """Or by one that would have given the same tokens."""
        return self.marks == tokenizer.marks and self.tokenizer.cuts_text_like(tokenizer)

    def text_bytes(self, spans: Sequence[Span]) -> float:
        """The UTF-8 bytes of source text that these spans' targets stand for: what bits per byte divide by.

        A tokenizer may drop or rewrite text, so what its tokens spell is not what it read. The store records the size
        of each document, and a span that cuts a document gets its fraction of that.
        """
        spans = [(start, min(stop, self.tokens)) for start, stop in spans if start < min(stop, self.tokens)]
        if f"{self.split}.bytes" not in self.files:  # The format makes it optional.
            return float(sum(self.tokenizer.byte_lengths[self.read(*span)].sum() for span in spans))
        before, total = self._map(f"{self.split}.bytes"), 0.0  # the bytes before each document
        weight = cache(self._weight)
        for start, stop in spans:
            first, last = map(self.document_at, (start, stop - 1))
            total += max(0, int(before[last] - before[first + 1]))  # the documents in between, which are whole
            for document in {first, last}:
                begin, end = self.span_of(document)
                size = int(before[document + 1] - before[document])
                if whole := weight(begin, end):
                    total += size * weight(max(start, begin), min(stop, end)) / whole
                elif stop >= end:  # The tokenizer dropped all of its text, so the end-of-text id stands for it.
                    total += size
        return total

    def _weight(self, start: int, stop: int) -> int:
        total = 0
        for at in range(start, stop, CHUNK):
            ids = self.read(at, min(at + CHUNK, stop))
            trained = self.trained(at, min(at + CHUNK, stop))
            total += self.tokenizer.weight(ids if trained is None else ids[trained])
        return total

    # Checksums

    def check(self, in_background: bool = False, part: slice = slice(None)) -> None:
        """Refuses a file of this split that fails its checksum, but makes nobody wait for more than AT_ONCE_BYTES.

        The files that changed last go first. A thread may go on with the others, and once it finds damage, `read`
        fails: also in loader workers that were forked meanwhile, which share the memory that it writes to.
        """
        names = [name for name in self.files if name.startswith((self.split, "tokenizer", "chat"))][part]
        times = {name: file.stat().st_ctime_ns for name in names if (file := self.path / name).exists()}
        left = sorted(times, key=times.__getitem__)
        checked = 0
        while left and checked < AT_ONCE_BYTES:
            if self._is_damaged(name := left.pop()):
                raise self.damage(name)
            checked += self.files[name]["size"]
        if left and in_background:
            damaged = self._damaged = mmap.mmap(-1, 256)
            found = filter(self._is_damaged, left)
            threading.Thread(target=lambda: damaged.write(next(found, "").encode()), daemon=True).start()

    def damaged_files(self) -> list[str]:
        return list(filter(self._is_damaged, self.files))

    def damage(self, name: str) -> UserError:
        return UserError(f"{self.path / name} fails its checksum. Restore it, or delete {self.path} and prepare again.")

    def _is_damaged(self, name: str) -> bool:
        return sha256(bucket.fetch(self.path / name)) != self.files[name]["sha256"]


class TokenStore(Sequence[Ids]):
    """One split of a store: a sequence of documents, each a 1-D array of ids that ends in the end-of-text id."""

    def __init__(self, path: str | os.PathLike[str], split: str = "train") -> None:
        self._store = Store(path, split)
        self._store.check()
        self.fingerprint = self._store.fingerprint

    def __len__(self) -> int:
        return self._store.documents

    @overload
    def __getitem__(self, index: SupportsIndex) -> Ids: ...

    @overload
    def __getitem__(self, index: slice) -> list[Ids]: ...

    def __getitem__(self, index: SupportsIndex | slice) -> Ids | list[Ids]:
        found = range(len(self))[index]
        if isinstance(found, range):
            return [self[one] for one in found]
        return self._store.read(*self._store.span_of(found))


def is_finished(folder: str | Path | None) -> bool:
    """The manifest is written last."""
    return bool(folder and (bucket.local(folder) / MANIFEST).exists())


def read_origin(folder: Path) -> Origin:
    return read_json(folder / ORIGIN, {"settings": {}, "inputs": {}})


def id_type(vocab_size: int) -> str:
    return "<u2" if vocab_size <= 2**16 else "<u4"


def shard_name(split: str, index: int) -> str:
    return f"{split}-{index:05d}.bin"


def fingerprint(checksums: Mapping[str, str], tokenizer: str) -> str:
    """Of the tokens, the documents' bounds, the masks and the vocabulary, and of nothing else in a store."""
    counted = {name: value for name, value in checksums.items() if name.endswith((".bin", ".offsets", ".mask"))}
    return digest([counted, tokenizer])


def _read_manifest(folder: Path) -> Manifest:
    if not is_finished(folder):
        raise UserError(f"{folder} is not a finished token store. Make or finish it with `codsworth prepare`.")
    manifest: Manifest = read_versioned(folder / MANIFEST, CHAT_FORMAT)
    try:
        is_sound = all(_figures_agree(manifest))
    except (KeyError, TypeError, AttributeError):
        is_sound = False
    if not is_sound:
        raise UserError(f"{folder / MANIFEST} does not add up. Restore it, or delete {folder} and prepare again.")
    for name, entry in manifest["files"].items():
        if bucket.size(folder / name) != entry["size"]:
            raise UserError(f"{folder / name} is missing or cut short. Delete {folder} and prepare it again.")
    return manifest


def _figures_agree(manifest: Manifest) -> Iterator[bool]:
    """The manifest has no checksum of its own, but its figures follow from each other, so a changed one shows."""
    files = manifest["files"]
    yield manifest["dtype"] == id_type(manifest["vocab_size"])
    yield 0 <= manifest["end_id"] < manifest["vocab_size"]
    yield manifest["fingerprint"] == fingerprint({name: files[name]["sha256"] for name in files}, manifest["tokenizer"])
    for split in SPLITS:
        counts = manifest["splits"][split]
        id_bytes = int(manifest["dtype"][-1])
        *full, last = [files[name]["size"] / id_bytes for name in sorted(files) if name.startswith(f"{split}-")] or [0]
        yield sum(full) + last == counts["tokens"]
        yield set(full) <= {manifest["shard_tokens"]} and last <= manifest["shard_tokens"]
        yield files[f"{split}.offsets"]["size"] == 8 * (counts["documents"] + 1)
        yield (f"{split}.mask" in files) == (manifest["format"] == CHAT_FORMAT)
