"""Reading a token store. docs/data.md describes the format."""

import mmap
import operator
import os
from collections.abc import Sequence
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np

from codsworth.data.tokenizer import Tokenizer, load_tokenizer
from codsworth.errors import UserError
from codsworth.files import check_format, read_json, sha256

FORMAT = 1
MANIFEST = "store.json"
SPLITS = ("train", "val")
OPEN_FILES = 128


def id_type(vocab_size: int) -> str:
    return "<u2" if vocab_size <= 2**16 else "<u4"


def shard_name(split: str, index: int) -> str:
    return f"{split}-{index:05d}.bin"


class TokenStore(Sequence[np.ndarray]):
    """One split of a store: a sequence of documents, each a 1-D array of ids that ends in the end-of-text id."""

    def __init__(self, path: str | os.PathLike[str], split: str = "train") -> None:
        self._store = Store(path, split)
        self.fingerprint = self._store.fingerprint

    def __len__(self) -> int:
        return self._store.documents

    def __getitem__(self, index: Any) -> Any:
        if isinstance(index, slice):
            return [self[one] for one in range(len(self))[index]]
        index = range(len(self))[operator.index(index)]
        return self._store.read(*self._store.offsets[index : index + 2].tolist())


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

    def read(self, start: int, stop: int) -> np.ndarray:
        """A stretch of the stream, whatever documents and shards it spans."""
        size, dtype, stop = self.manifest["shard_tokens"], self.manifest["dtype"], min(stop, self.tokens)
        pieces = [
            self._map(shard_name(self.split, shard), dtype)[max(start - shard * size, 0) : stop - shard * size]
            for shard in range(start // size, (stop - 1) // size + 1)
        ]
        return np.concatenate(pieces, dtype=np.int64)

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
