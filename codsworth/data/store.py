"""Reading a token store. docs/data.md describes the format."""

import mmap
import operator
import os
import threading
from collections.abc import Iterator, Sequence
from functools import cached_property
from pathlib import Path
from typing import SupportsIndex, overload

import numpy as np
from numpy.typing import NDArray

from codsworth.data.manifest import MANIFEST, SPLITS, read_manifest, shard_name
from codsworth.data.tokenizer import Tokenizer, load_tokenizer
from codsworth.errors import UserError
from codsworth.files import digest, sha256

AT_ONCE_BYTES = 1 << 29  # to check against the checksums before the first read: about a second of work
OPEN_FILES = 128
CHUNK = 1 << 20  # numbers to hold at once on a pass over a file
Ids = NDArray[np.int64]
Span = tuple[int, int]  # [start, stop) in a split's stream of tokens
Spans = list[Span]  # those that make up one sequence, end to end


class TokenStore(Sequence[Ids]):
    """One split of a store: a sequence of documents, each a 1-D array of ids that ends in the end-of-text id."""

    def __init__(self, path: str | os.PathLike[str], split: str = "train") -> None:
        self._store = Store(path, split)
        self._store.check(self._store.own_files(), then_the_rest=False)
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
        self.manifest = read_manifest(self.path)
        self.fingerprint: str = self.manifest["fingerprint"]
        self.tokens: int = self.manifest["splits"][split]["tokens"]
        self.documents: int = self.manifest["splits"][split]["documents"]
        self.has_masks: bool = f"{split}.mask" in self.manifest["files"]
        self._maps: dict[str, np.ndarray] = {}
        self._weights: dict[int, int] = {}  # of the documents that text_bytes has had to cut
        self._damaged: mmap.mmap | None = None  # the name of a file that the background check has found damaged

    def __getstate__(self) -> dict[str, object]:
        state = {name: value for name, value in vars(self).items() if name != "tokenizer"}
        return state | {"_maps": {}, "_damaged": None}

    @property
    def offsets(self) -> np.ndarray:
        """Where each document starts in the split's stream of tokens, and then where the stream ends."""
        return self._map(f"{self.split}.offsets", "<i8")

    @property
    def content(self) -> str:
        """Names this split's tokens and bounds. Unlike the fingerprint, it stays when a vocabulary gains tokens."""
        own = (f"{self.split}-", f"{self.split}.offsets")
        return digest({name: entry["sha256"] for name, entry in self.manifest["files"].items() if name.startswith(own)})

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

    def read(self, start: int, stop: int) -> Ids:
        """A stretch of the stream, whatever documents and shards it spans."""
        if self._damaged is not None and self._damaged[0]:
            raise self._failure(self._damaged[:].rstrip(b"\0").decode())
        size, dtype, stop = self.manifest["shard_tokens"], self.manifest["dtype"], min(stop, self.tokens)
        pieces = [
            self._map(shard_name(self.split, shard), dtype)[max(start - shard * size, 0) : stop - shard * size]
            for shard in range(start // size, (stop - 1) // size + 1)
        ]
        return np.concatenate(pieces, dtype=np.int64)

    def trained(self, start: int, stop: int) -> NDArray[np.bool_] | None:
        """For each token of read(start, stop), whether it is a target to train on. None if all of the store's are."""
        if not self.has_masks:
            return None
        # The file lists where the trained stretches start and stop, so an odd count of entries lies before a target.
        edges = self._map(f"{self.split}.mask", "<i8")
        before, last = np.searchsorted(edges, [start, stop], "right").tolist()
        passed = np.searchsorted(edges[before:last], np.arange(start, min(stop, self.tokens)), "right")
        return (before + passed) % 2 == 1

    def ends_document(self, start: int, stop: int) -> NDArray[np.bool_]:
        """For each token of read(start, stop), whether it is its document's last."""
        stop = min(stop, self.tokens)
        first, last = np.searchsorted(self.offsets, [start, stop], "right").tolist()
        return np.isin(np.arange(start, stop), self.offsets[first:last] - 1)

    def span_of(self, document: int) -> tuple[int, int]:
        start, stop = self.offsets[document : document + 2].tolist()
        return start, stop

    def spans_of(self, documents: Sequence[int]) -> Ids:
        """(n, 2): span_of for scattered documents. Unlike `offsets`, this leaves none of the file in memory."""
        with (self.path / f"{self.split}.offsets").open("rb", buffering=0) as file:
            pairs = b"".join(os.pread(file.fileno(), 16, 8 * document) for document in documents)
        return np.frombuffer(pairs, "<i8").reshape(-1, 2)

    def lengths(self) -> Iterator[Ids]:
        """Of all documents, CHUNK at a time. Unlike a pass over `offsets`, this leaves none of the file in memory."""
        for first in range(0, self.documents, CHUNK):
            yield np.diff(np.fromfile(self.path / f"{self.split}.offsets", "<i8", CHUNK + 1, offset=8 * first))

    def text_bytes(self, spans: Sequence[tuple[int, int]]) -> float:
        """The UTF-8 bytes of source text that the tokens in these [start, stop) stretches stand for.

        A tokenizer may drop or rewrite text, so what its tokens spell is not what it read. The store records the size
        of each document, and a stretch that cuts a document gets its share of that. In a store with masks, only the
        text that is trained on counts.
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
        total = 0
        for at in range(start, stop, CHUNK):
            ids, trained = self.read(at, min(at + CHUNK, stop)), self.trained(at, min(at + CHUNK, stop))
            total += self.tokenizer.weight(ids if trained is None else ids[trained])
        return total

    def own_files(self) -> list[str]:
        return [name for name in self.manifest["files"] if name.startswith((self.split, "tokenizer", "chat"))]

    def damaged_files(self) -> list[str]:
        return [name for name in self.manifest["files"] if not self._is_sound(name)]

    def check(self, names: Sequence[str], then_the_rest: bool) -> None:
        """Refuses a file that fails its checksum, but makes nobody wait for more than AT_ONCE_BYTES.

        The files that changed last go first. With `then_the_rest`, a thread goes on with the others, and once it finds
        damage, `read` fails: also in loader processes that were forked meanwhile, which share the memory it writes to.
        """
        left = sorted(names, key=lambda name: (self.path / name).stat().st_ctime_ns)
        checked = 0
        while left and checked < AT_ONCE_BYTES:
            if not self._is_sound(name := left.pop()):
                raise self._failure(name)
            checked += self.manifest["files"][name]["size"]
        if left and then_the_rest:
            damaged = self._damaged = mmap.mmap(-1, 256)

            def go_on() -> None:
                damaged.write(next((name for name in left if not self._is_sound(name)), "").encode())

            threading.Thread(target=go_on, name="checksums", daemon=True).start()

    def _is_sound(self, name: str) -> bool:
        return sha256(self.path / name) == self.manifest["files"][name]["sha256"]

    def _failure(self, name: str) -> UserError:
        return UserError(
            f"{self.path / name} fails its checksum. Restore it, or delete {self.path} and prepare it again."
        )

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
