"""Reading a token store. docs/data.md describes the format."""

import mmap
import operator
import os
from collections.abc import Sequence
from functools import cached_property
from pathlib import Path
from typing import Any, SupportsIndex, overload

import numpy as np
from numpy.typing import NDArray

from codsworth.data.tokenizer import Tokenizer, load_tokenizer
from codsworth.errors import UserError
from codsworth.files import check_format, read_json, sha256

FORMAT = 1
MANIFEST = "store.json"
SPLITS = ("train", "val")
OPEN_FILES = 128
CHUNK = 1 << 20  # numbers to hold at once on a pass over a file
Ids = NDArray[np.int64]


def id_type(vocab_size: int) -> str:
    return "<u2" if vocab_size <= 2**16 else "<u4"


def shard_name(split: str, index: int) -> str:
    return f"{split}-{index:05d}.bin"


class TokenStore(Sequence[Ids]):
    """One split of a store: a sequence of documents, each a 1-D array of ids that ends in the end-of-text id."""

    def __init__(self, path: str | os.PathLike[str], split: str = "train") -> None:
        self._store = Store(path, split)
        self.fingerprint: str = self._store.fingerprint

    def __len__(self) -> int:
        return self._store.documents

    @overload
    def __getitem__(self, index: SupportsIndex) -> Ids: ...

    @overload
    def __getitem__(self, index: slice) -> list[Ids]: ...

    def __getitem__(self, index: SupportsIndex | slice) -> Ids | list[Ids]:
        if isinstance(index, slice):
            return [self[one] for one in range(len(self))[index]]
        return self._store.read(*self._store.span_of(range(len(self))[operator.index(index)]))


class Store:
    """One split as this package reads it: a stream of tokens. TokenStore is its public face."""

    def __init__(self, path: str | os.PathLike[str], split: str = "train") -> None:
        self.path, self.split = Path(path).expanduser(), split
        if split not in SPLITS:
            raise UserError(f"A store has no split {split!r}. Choose train or val.")
        if not (self.path / MANIFEST).exists():
            raise UserError(f"{path} is not a finished token store. Make or finish it with `codsworth prepare`.")
        self.manifest = read_json(self.path / MANIFEST)
        check_format(self.path, self.manifest["format"], FORMAT)
        self.fingerprint: str = self.manifest["fingerprint"]
        self.tokens: int = self.manifest["splits"][split]["tokens"]
        self.documents: int = self.manifest["splits"][split]["documents"]
        self._maps: dict[str, np.ndarray] = {}
        self._weights: dict[int, int] = {}  # of the documents that text_bytes has had to cut
        for name, entry in self.manifest["files"].items():
            if not (self.path / name).exists() or (self.path / name).stat().st_size != entry["size"]:
                raise UserError(f"{self.path / name} is missing or cut short. Delete {path} and prepare it again.")

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name != "tokenizer"} | {"_maps": {}}

    @property
    def offsets(self) -> np.ndarray:
        """Where each document starts in the split's stream of tokens, and then where the stream ends."""
        return self._map(f"{self.split}.offsets", "<i8")

    @cached_property
    def tokenizer(self) -> Tokenizer:
        return load_tokenizer(self.path)

    def read(self, start: int, stop: int) -> Ids:
        """A stretch of the stream, whatever documents and shards it spans."""
        size, dtype, stop = self.manifest["shard_tokens"], self.manifest["dtype"], min(stop, self.tokens)
        pieces = [
            self._map(shard_name(self.split, shard), dtype)[max(start - shard * size, 0) : stop - shard * size]
            for shard in range(start // size, (stop - 1) // size + 1)
        ]
        return np.concatenate(pieces, dtype=np.int64)

    def span_of(self, document: int) -> tuple[int, int]:
        start, stop = self.offsets[document : document + 2].tolist()
        return start, stop

    def text_bytes(self, spans: Sequence[tuple[int, int]]) -> float:
        """The UTF-8 bytes of source text that the tokens in these [start, stop) stretches stand for.

        A tokenizer may drop or rewrite text, so what its tokens spell is not what it read. The store records the size
        of each document, and a stretch that cuts a document gets its share of that.
        """
        spans = [(start, min(stop, self.tokens)) for start, stop in spans if start < min(stop, self.tokens)]
        if f"{self.split}.bytes" not in self.manifest["files"]:  # The store is older than that record.
            return float(sum(self.tokenizer.byte_lengths[self.read(*span)].sum() for span in spans))
        before, total = self._map(f"{self.split}.bytes", "<i8"), 0.0  # the bytes before each document
        for start, stop in spans:
            first, last = (np.searchsorted(self.offsets, [start, stop - 1], "right") - 1).tolist()
            total += max(0, int(before[last] - before[first + 1]))  # the documents in between, which are whole
            for document in {first, last}:
                total += self._share(document, start, stop, int(before[document + 1] - before[document]))
        return total

    def _share(self, document: int, start: int, stop: int, size: int) -> float:
        """How many of a document's `size` bytes lie in the stretch."""
        begin, end = self.span_of(document)
        if document not in self._weights:
            self._weights[document] = self._weight(begin, end)
        if not self._weights[document]:  # The tokenizer dropped all of its text, so the end-of-text id stands for it.
            return size if stop >= end else 0
        return size * self._weight(max(start, begin), min(stop, end)) / self._weights[document]

    def _weight(self, start: int, stop: int) -> int:
        return sum(self.tokenizer.weight(self.read(at, min(at + CHUNK, stop))) for at in range(start, stop, CHUNK))

    def damaged_files(self) -> list[str]:
        return [name for name, entry in self.manifest["files"].items() if sha256(self.path / name) != entry["sha256"]]

    def _map(self, name: str, dtype: str) -> np.ndarray:
        if name not in self._maps:
            if len(self._maps) >= OPEN_FILES:
                del self._maps[next(iter(self._maps))]
            with (self.path / name).open("rb") as file:
                mapped = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)
            if name.endswith(".bin"):
                mapped.madvise(mmap.MADV_RANDOM)  # Reading ahead would fetch megabytes for each row.
            self._maps[name] = np.frombuffer(mapped, dtype)
        return self._maps[name]
