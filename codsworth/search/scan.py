"""Finding texts in a store, with no index. Tokens are spelt out as bytes, so where they were cut does not matter."""

import shutil
import tempfile
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from functools import cache, partial
from pathlib import Path
from unicodedata import normalize

import numpy as np

from codsworth.data.store import Store
from codsworth.data.tokenizer import SPECIAL_SPELLING, Tokenizer
from codsworth.distributed.world import World
from codsworth.errors import UserError, require
from codsworth.prepare.pool import run_jobs

JOB, CHUNK = 1 << 25, 1 << 17  # tokens for a worker at a time, and for its cache
FEW = 16  # So many patterns are each looked for by themselves. More go by a hash of their first bytes.
HASH_BITS = 25
MOST_MATCHES = 10_000  # of an exact text, which is refused beyond that
MOST_IN_A_JOB = 200  # of a phrase of a task. The others are passed over.
Match = tuple[int, int, int]  # the index of a text, and where its tokens start and stop


def scan(
    stores: list[Store], tokenizer: Tokenizer, texts: Sequence[str], world: World, letters_only: bool
) -> list[list[Match]]:
    """Each store's matches, in its order. On all cores of all ranks, which must all call this."""
    scanner = _Scanner(tokenizer, texts, letters_only, stores[0].read_once(0, CHUNK))
    parts = [(store, start) for store in stores for start in range(0, store.tokens, JOB)]
    jobs = {str(index): partial(scanner.scan, *part) for index, part in enumerate(parts)}
    work = Path(world.on_main(tempfile.mkdtemp, "", ".scan-", "." if world.world_size > 1 else None))
    try:
        found = list(zip(parts, run_jobs("Scanning", jobs, work, world)))
    finally:
        shutil.rmtree(work, ignore_errors=True)
    by_store = ([match for (one, _), matches in found if one is store for match in matches] for store in stores)
    return [scanner.checked(sorted(matches, key=lambda match: match[1])) for matches in by_store]


def letters_of(text: str) -> np.ndarray:
    """For each character a byte that ignores its case and any accent, or 0 if it is no letter or digit."""
    return _folding().take(np.frombuffer(text.encode("utf-32-le"), "<u4"), mode="clip")


@cache
def _folding() -> np.ndarray:
    # Without its accent, which may as well be a character of its own. Hangul would lose more than that.
    characters = (normalize("NFD", chr(code))[0] if code < 0xAC00 else chr(code) for code in range(0x20001))
    table = np.array([ord(one.upper().lower()[0]) % 251 + 1 if one.isalnum() else 0 for one in characters], np.uint8)
    table[ord(SPECIAL_SPELLING)] = 255  # No match reaches across the end of a document.
    return table


class _Scanner:
    def __init__(self, tokenizer: Tokenizer, texts: Sequence[str], letters_only: bool, sample: np.ndarray) -> None:
        self._texts = texts
        self._most = MOST_IN_A_JOB if letters_only else MOST_MATCHES + 1
        self._letters_only = letters_only
        self._arrow = require("pyarrow", "data", "Finding text")
        spellings = tokenizer.spellings
        self._spellings = self._arrow.array(spellings)
        if letters_only:
            patterns = [letters_of(text).tobytes().replace(b"\0", b"") for text in texts]
        else:  # As the tokenizer would have normalized them, but without a space that it puts before a document.
            encoded = tokenizer.encode(texts)
            for text in (text for text, ids in zip(texts, encoded) if tokenizer.unknowns(ids)):
                raise UserError(f"The tokenizer cannot spell all of {text[:60]!r}, so no store holds it. Give a part.")
            spelt = (b"".join(spellings[token] for token in ids) for ids in encoded)
            patterns = [one[one[:1] == b" " != text[:1].encode() :] for one, text in zip(spelt, texts)]
        self._patterns = patterns
        self._reach = max(map(len, patterns)) * (8 if letters_only else 1)  # tokens that a match may take

        self._alone = [index for index, one in enumerate(patterns) if one and (len(patterns) <= FEW or len(one) < 8)]
        hashed = [index for index, one in enumerate(patterns) if len(patterns) > FEW and len(one) >= 8]
        self._head = min([24, *(len(patterns[index]) for index in hashed)])
        self._by_head = defaultdict(list)
        for index in hashed:
            self._by_head[patterns[index][: self._head]].append(index)
        self._is_head = np.zeros(2**HASH_BITS, bool)
        self._is_head[self._hashes(b"".join(self._by_head))[:: self._head]] = True

        self._pairs = None
        if len(patterns) == 1 and len(patterns[0]) > 1 and not letters_only:
            self._pairs = _pair_filter(patterns[0], spellings, self._spell(sample)[0])

    def scan(self, store: Store, start: int) -> list[Match]:
        found = []
        counts = Counter[int]()
        for first in range(start, min(start + JOB, store.tokens), CHUNK):
            ids = store.read_once(first, first + CHUNK + self._reach)
            places = self._worth_spelling(ids)
            text, ends = self._spell(ids[places])
            searched = text
            if self._letters_only:
                letters = letters_of(text.decode(errors="ignore"))
                searched = letters.tobytes().translate(None, b"\0")
            if not len(hits := np.array(list(self._occurrences(searched, counts)))):
                continue
            bounds = hits[:, 1:]  # each one's first and last byte
            if self._letters_only:
                bounds = np.flatnonzero(np.frombuffer(text, np.uint8) >> 6 != 2)[np.flatnonzero(letters)[bounds]]
            tokens = ends.searchsorted(bounds, "right")
            in_chunk = np.arange(len(ids))[places][tokens].tolist()
            for index, size, (begin, last) in zip(hits[:, 0].tolist(), np.diff(tokens)[:, 0], in_chunk):
                # Otherwise it is the next chunk's, or spans what was skipped.
                if begin < CHUNK and last - begin == size:
                    counts[index] += 1
                    found.append((index, first + begin, first + last + 1))
        return self.checked(found)

    def checked(self, matches: list[Match]) -> list[Match]:
        for index, count in Counter(index for index, *_ in matches).most_common(1):
            if count > MOST_MATCHES and not self._letters_only:
                raise UserError(f"{self._texts[index][:60]!r} occurs over {MOST_MATCHES:,} times. Give more of it.")
        return matches

    def _worth_spelling(self, ids: np.ndarray) -> np.ndarray | slice:
        if self._pairs:
            left, right = self._pairs
            near = np.flatnonzero(left.take(ids) & np.append(right.take(ids[1:]), np.uint8(1)))
            if len(near) * self._reach < len(ids) / 16:
                return np.unique((near[:, None] + np.arange(-self._reach, self._reach)).clip(0, len(ids) - 1))
        return slice(None)

    def _spell(self, ids: np.ndarray) -> tuple[bytes, np.ndarray]:
        """Their bytes, and where each token's end."""
        _, offsets, content = self._spellings.take(self._arrow.array(ids)).buffers()
        return content.to_pybytes(), np.frombuffer(offsets, np.int32, len(ids) + 1)[1:]

    def _occurrences(self, text: bytes, counts: Counter[int]) -> Iterator[Match]:
        for index in self._alone:
            at = -1
            while counts[index] < self._most and (at := text.find(self._patterns[index], at + 1)) >= 0:
                yield index, at, at + len(self._patterns[index]) - 1
        for at in np.flatnonzero(self._is_head.take(self._hashes(text))).tolist() if self._by_head else ():
            for index in self._by_head.get(text[at : at + self._head], ()):
                if counts[index] < self._most and text.startswith(self._patterns[index], at):
                    yield index, at, at + len(self._patterns[index]) - 1

    def _hashes(self, text: bytes) -> np.ndarray:
        """Of the head that would begin at each byte: its first, middle and last eight bytes, each read as a number."""
        words = np.ndarray(len(text) + self._head, "<u8", text + bytes(2 * self._head), strides=(1,))
        mixed = np.zeros(len(text), np.uint64)
        for offset in 0, self._head // 2 - 4, self._head - 8:
            mixed += words[offset : offset + len(text)]
            mixed *= 0x9E3779B97F4A7C15
        return (mixed >> 64 - HASH_BITS).view(np.int64)


def _pair_filter(pattern: bytes, spellings: list[bytes], sample: bytes) -> tuple[np.ndarray, np.ndarray]:
    """Two tables of bits by token. Wherever the pattern is, some token's first and the next one's second share a bit.

    A rare piece of the pattern either lies inside a token (bit 0), or is first cut after k of its bytes (bit k).
    """
    start = min(range(max(1, len(pattern) - 7)), key=lambda at: sample.count(pattern[at : at + 2]))
    piece = pattern[start : start + 8]
    left = np.array([piece in one for one in spellings], np.uint8)
    right = np.ones_like(left)
    for k in range(1, len(piece)):
        rest = piece[k:]
        left[[one.endswith(piece[:k]) for one in spellings]] |= 1 << k
        right[[one.startswith(rest) or rest.startswith(one) for one in spellings]] |= 1 << k
    return left, right
