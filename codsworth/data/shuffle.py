"""The order of one corpus: each token once an epoch, in a new order each epoch, computed by index in constant memory.

What is shuffled must not depend on the sequence length, which a stage may change. So it is blocks that every stage can
cut into whole sequences (BlockShuffle), or documents, which are then packed (DocumentShuffle).
"""

from array import array
from bisect import bisect_right
from collections.abc import Container, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from codsworth.config.schema import DataConfig
from codsworth.data.store import Span, Spans, Store

GROUP = 256  # documents to an entry of PaddedBlocks' index; it divides store.CHUNK

# These decide the batches of saved runs, and so must never change.
WINDOW = 8192  # documents that are packed together. Each window leaves half a sequence empty, on average.
LONGEST_RUN = 16  # sequences of one document that stay together
TOLERATED_GAP = 1 / 64  # of a sequence. A wider one is worth the beginning of a long document.


def permute(indices: np.ndarray, size: int, key: Sequence[int]) -> np.ndarray:
    """`randperm(size)[indices]` for a seed, without ever holding the permutation.

    A Feistel network permutes the next power of four. Applying it again until the result is in range keeps that
    one-to-one.
    """
    half = max(1, ((size - 1).bit_length() + 1) // 2)
    seed = np.zeros(1, np.uint64)
    for number in key:
        seed = _mix(seed + np.uint64(number))
    values = indices.astype(np.uint64)
    outside = np.ones(len(values), bool)
    while outside.any():
        left = values[outside] >> half
        right = values[outside] & (2**half - 1)
        for round_key in _mix(seed + np.arange(6, dtype=np.uint64)):
            left, right = right, left ^ (_mix(right + round_key) >> (64 - half))
        values[outside] = left << half | right
        outside = values >= size
    return values.astype(np.int64)


def _mix(x: np.ndarray) -> np.ndarray:
    """SplitMix64. Unlike a library's generator, it can never change under a saved run."""
    x = x + 0x9E3779B97F4A7C15
    x = (x ^ (x >> 30)) * 0xBF58476D1CE4E5B9
    x = (x ^ (x >> 27)) * 0x94D049BB133111EB
    return x ^ (x >> 31)


@dataclass(frozen=True)
class Cursor:
    """How one corpus is shuffled, and how far it has been read. Checkpoints hold these fields by name."""

    content: str  # the store's hash
    shuffle: tuple[int, int]  # the key: the seed, and the corpus's index in the mixture in which it was first read
    packing: str
    block: int  # tokens that are shuffled as one; 0 if documents are
    rows: int = 0  # sequences read, of any length
    at: int = 0  # over all epochs: tokens along the shuffled blocks, or else windows of documents
    spare: tuple[Span, ...] = ()  # spans before `at` that were passed over
    in_window: tuple[tuple[int, int], ...] = ()  # (seq_len, sequences read) so far in the window at `at`
    whole_turns: bool = False  # A document is a conversation, and is never continued in another sequence.

    @staticmethod
    def first(store: Store, key: tuple[int, int], data: DataConfig, block: int) -> "Cursor":
        """Conversations must not see each other, so without a mask each gets a sequence of its own."""
        if not store.has_masks:
            return Cursor(store.content, key, data.packing, block)
        packing = "whole" if data.mask_documents and data.packing != "padded" else "padded"
        return Cursor(store.content, key, packing, 0, whole_turns=True)


@dataclass
class PackedBlocks:
    """data.packing=packed: the token stream, cut every `length` tokens.

    A block has one token more than that, since the targets are the inputs shifted by one. Training drops the short
    last block, and validation keeps it.
    """

    store: Store
    length: int

    def __len__(self) -> int:
        return (self.store.tokens - 1 + (self.length - 1 if self.store.split == "val" else 0)) // self.length

    def span(self, index: int) -> Span:
        return index * self.length, min((index + 1) * self.length + 1, self.store.tokens)


class PaddedBlocks:
    """data.packing=padded: a block for each document, and further blocks for a long one."""

    def __init__(self, store: Store, length: int) -> None:
        self.store = store
        self.length = length
        # An entry for each document would take gigabytes on every rank. `span` works out the rest from the offsets.
        groups = [np.add.reduceat(self._count(chunk), np.arange(0, len(chunk), GROUP)) for chunk in store.lengths()]
        self._first_of_group = np.cumsum(np.concatenate([[0], *groups]))

    def __len__(self) -> int:
        return int(self._first_of_group[-1])

    def span(self, index: int) -> Span:
        group = int(self._first_of_group.searchsorted(index, "right")) - 1
        index -= int(self._first_of_group[group])
        offsets = self.store.offsets[group * GROUP : (group + 1) * GROUP + 1]
        so_far = self._count(np.diff(offsets)).cumsum()
        document = int(so_far.searchsorted(index, "right"))
        start, stop = offsets[document : document + 2].tolist()
        start += (index - (int(so_far[document - 1]) if document else 0)) * self.length
        return start, min(start + self.length + 1, stop)

    def _count(self, lengths: np.ndarray) -> np.ndarray:
        """A document of n tokens has n - 1 targets, and a block takes `length` of them."""
        return (lengths + self.length - 2) // self.length


def cut_blocks(store: Store, length: int, packing: str) -> PackedBlocks | PaddedBlocks:
    return PackedBlocks(store, length) if packing == "packed" else PaddedBlocks(store, length)


@dataclass
class BlockShuffle:
    """Lays the shuffled blocks end to end, and cuts a sequence every seq_len tokens, from the cursor on.

    In a run with one sequence length a block is a sequence, and sequence n is simply block `permute(n)`.

    When a stage raises the length, the rest of the block in hand may be too short for a sequence. It is passed over
    ("spare"), and comes as a short sequence of its own at the end of the epoch ("late").
    """

    store: Store
    cursor: Cursor
    seq_len: int
    blocks: PackedBlocks | PaddedBlocks

    def __post_init__(self) -> None:
        at = self.cursor.at
        seq_len = self.seq_len
        self._epoch = max(1, len(self.blocks) * self.cursor.block)  # in tokens
        self._first = -(-at // seq_len) * seq_len
        self._spare = (*self.cursor.spare, (at, self._first)) if at < self._first else self.cursor.spare
        self._late = [(x, min(x + seq_len, stop)) for start, stop in self._spare for x in range(start, stop, seq_len)]
        end_of_epoch = (self._spare[0][0] // self._epoch + 1) * self._epoch if self._spare else self._first
        self._before_late = (end_of_epoch - self._first) // seq_len
        self.is_empty = not self.blocks
        self.is_always_full = self.cursor.packing == "packed" and not self._spare

    def spans(self, indices: list[int]) -> list[Spans]:
        """Where in the store each of these sequences lies. They count from the cursor."""
        unshuffled = [self._along_blocks(index) for index in indices]
        epochs, blocks = np.array([divmod(start // self.cursor.block, len(self.blocks)) for start, _ in unshuffled]).T
        blocks = self._shuffled(epochs, blocks)
        sequences = []
        for (start, stop), (first, last) in zip(unshuffled, map(self.blocks.span, blocks.tolist())):
            first += start % self.cursor.block
            sequences.append([(first, min(first + stop - start + 1, last))])
        return sequences

    def starts(self, indices: np.ndarray) -> np.ndarray:
        """Those of `spans`, for millions of sequences, if they are always full."""
        blocks, within = np.divmod(self._first + indices * self.seq_len, self.cursor.block)
        return self._shuffled(*np.divmod(blocks, len(self.blocks))) * self.cursor.block + within

    def advance(self, count: int) -> Cursor:
        """The cursor after that many sequences."""
        late = self._late_among(count)
        at = self._first + (count - late) * self.seq_len
        spare = tuple(self._late[late:]) if late else self._spare
        return replace(self.cursor, rows=self.cursor.rows + count, at=at, spare=spare)

    def epochs(self, count: int = 0) -> float:
        """That have been read after that many more sequences."""
        return (self.cursor.at + count * self.seq_len) / self._epoch

    def _shuffled(self, epochs: np.ndarray, blocks: np.ndarray) -> np.ndarray:
        for epoch in set(epochs.tolist()):
            blocks[epochs == epoch] = permute(blocks[epochs == epoch], len(self.blocks), (*self.cursor.shuffle, epoch))
        return blocks

    def _along_blocks(self, index: int) -> Span:
        """A sequence's inputs, counted in tokens along the shuffled blocks."""
        late = self._late_among(index)
        if index >= self._before_late and late < len(self._late):
            return self._late[late]
        start = self._first + (index - late) * self.seq_len
        return start, start + self.seq_len

    def _late_among(self, count: int) -> int:
        return min(max(count - self._before_late, 0), len(self._late))


@dataclass
class DocumentShuffle:
    """Takes the shuffled documents a window at a time, packs them, and shuffles the sequences. See BlockShuffle.

    When the sequence length changes, the rest of the window in hand is packed anew. Only packing a window tells how
    many sequences it has, so this is quick only for those near the last that it was asked for.
    """

    store: Store
    cursor: Cursor
    seq_len: int
    is_always_full = False

    def __post_init__(self) -> None:
        self.is_empty = self.store.tokens <= self.store.documents
        self._windows = -(-self.store.documents // WINDOW)  # in an epoch
        self._earlier = self.cursor.in_window
        self._skip = 0
        if self._earlier and self._earlier[-1][0] == self.seq_len:
            self._earlier, self._skip = self._earlier[:-1], self._earlier[-1][1]
        self._firsts = array("q", [0])  # the first sequence of each window, from the cursor's on
        self._packed: dict[int, list[Spans]] = {}

    def spans(self, indices: list[int]) -> list[Spans]:
        return [self._window(window)[index] for window, index in map(self._locate, indices)]

    def advance(self, count: int) -> Cursor:
        window, index = self._locate(count)
        in_window = self._earlier if window == 0 else ()
        if index:
            in_window += ((self.seq_len, index),)
        return replace(self.cursor, rows=self.cursor.rows + count, at=self.cursor.at + window, in_window=in_window)

    def epochs(self, count: int = 0) -> float:
        """An estimate, which takes all windows to be like the one at the cursor."""
        left = len(self._window(0)) - self._skip
        return (self.cursor.at + 1 + (count - left) / self._window_size) / self._windows

    def first_epoch(self) -> Iterator[list[Spans]]:
        """The sequences of each of its windows."""
        return (self._pack(window, ()) for window in range(self._windows))

    @cached_property
    def _window_size(self) -> int:
        return max(1, len(self._pack(self.cursor.at, ()) if self._earlier else self._window(0)))

    def _locate(self, index: int) -> tuple[int, int]:
        """A sequence's window, counted from the cursor's, and its index in that."""
        index += self._skip
        firsts = self._firsts
        while firsts[-1] <= index:
            firsts.append(firsts[-1] + len(self._window(len(firsts) - 1)))
        window = bisect_right(firsts, index) - 1
        return window, index - firsts[window]

    def _window(self, window: int) -> list[Spans]:
        if window not in self._packed:
            self._packed = dict(list(self._packed.items())[-1:])  # A batch may lie across two.
            self._packed[window] = self._pack(self.cursor.at + window, self._earlier if window == 0 else ())
        return self._packed[window]

    def _pack(self, window: int, earlier: tuple[tuple[int, int], ...]) -> list[Spans]:
        """The sequences of a window, without what was read of it at `earlier` lengths."""
        epoch, part = divmod(window, self._windows)
        count = self.store.documents
        indices = np.arange(part * count // self._windows, (part + 1) * count // self._windows)
        spans = self.store.spans_of(permute(indices, count, (*self.cursor.shuffle, epoch)).tolist())
        starts, stops = map(set, spans.T.tolist())
        texts = [(start, stop) for start, stop in spans.tolist() if stop - start > 1]  # One token has no target.

        def shuffled(texts: list[Span], seq_len: int) -> list[Spans]:
            if self.cursor.whole_turns:
                fitted = self.store.whole_turns(np.array(texts).reshape(-1, 2), seq_len).tolist()
                texts = [(start, stop) for start, stop in fitted if stop > start]
                stops.update(stop for _, stop in texts)
            if self.cursor.packing == "whole":
                sequences = pack_whole(texts, seq_len, starts, stops)
            else:
                sequences = [[(at, min(at + seq_len + 1, b))] for a, b in texts for at in range(a, b - 1, seq_len)]
            # A long document's sequences stay together for a while, so that a new length finds few documents half read.
            runs: list[list[Spans]] = []
            for sequence in sequences:
                if not runs or sequence[0][0] in starts or len(runs[-1]) == LONGEST_RUN:
                    runs.append([])
                runs[-1].append(sequence)
            order = permute(np.arange(len(runs)), len(runs), (*self.cursor.shuffle, epoch, part))
            return [sequence for run in order.tolist() for sequence in runs[run]]

        for seq_len, taken in earlier:
            texts = _unpack(shuffled(texts, seq_len)[taken:])
        return shuffled(texts, self.seq_len)


def pack_whole(texts: Iterable[Span], seq_len: int, starts: Container[int], stops: Container[int]) -> list[Spans]:
    """Best-fit packing: fills one sequence after another with the longest documents that still fit.

    A document that is longer than a sequence must be cut anyway, so it may begin in a gap that nothing else fills. The
    next sequence then opens with its rest. `starts` and `stops` are the bounds of whole documents.
    """
    size = seq_len + 1
    short = Spans()
    long = Spans()
    rests = Spans()
    for start, stop in texts:
        fits = stop - start <= size and stop in stops
        (rests if start not in starts else short if fits else long).append((start, stop))
    short.sort(key=lambda text: text[1] - text[0])
    lengths = [stop - start for start, stop in short]

    sequences = []
    while short or long or rests:
        sequence = Spans()
        room = size
        while room:
            if rests and not sequence:
                start, stop = rests.pop()
            elif fitting := bisect_right(lengths, room):
                del lengths[fitting - 1]
                start, stop = short.pop(fitting - 1)
            elif long and room > max(1, size * TOLERATED_GAP):
                start, stop = long.pop()
            else:
                break
            if stop - start > room:
                rests.append((start + room - 1, stop))  # This sequence's last target is the next one's first input.
                stop = start + room
            sequence.append((start, stop))
            room = room - (stop - start) if stop in stops else 0  # Only an end-of-text id parts two documents.
        sequences.append(sequence)
    return sequences


def _unpack(sequences: Iterable[Spans]) -> list[Span]:
    """The documents, and the parts of documents, that these sequences were cut from."""
    texts: list[Span] = []
    for start, stop in sorted(span for sequence in sequences for span in sequence):
        if texts and texts[-1][1] == start + 1:
            start = texts.pop()[0]
        texts.append((start, stop))
    return texts
