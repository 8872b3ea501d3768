"""Shuffling documents and packing them into sequences: data.packing=whole, and padded with several sequence lengths."""

from array import array
from bisect import bisect_right
from collections.abc import Container, Iterable, Iterator
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from codsworth.data.shuffle import Cursor, permute
from codsworth.data.store import Span, Spans, Store

# These decide the batches of saved runs, and so must never change.
WINDOW = 8192  # documents that are packed together. Each window leaves half a sequence empty, on average.
LONGEST_RUN = 16  # sequences of one document that stay together
TOLERATED_GAP = 1 / 64  # of a sequence. A wider one is worth the beginning of a long document.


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
        self._earlier, self._skip = self.cursor.in_window, 0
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
        index, firsts = index + self._skip, self._firsts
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
        (epoch, part), count = divmod(window, self._windows), self.store.documents
        indices = np.arange(part * count // self._windows, (part + 1) * count // self._windows)
        spans = self.store.spans_of(permute(indices, count, (*self.cursor.shuffle, epoch)).tolist())
        starts, stops = map(set, spans.T.tolist())
        texts = [(start, stop) for start, stop in spans.tolist() if stop - start > 1]  # One token has no target.

        def shuffled(texts: list[Span], seq_len: int) -> list[Spans]:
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
    short, long, rests = Spans(), Spans(), Spans()
    for start, stop in texts:
        fits = stop - start <= size and stop in stops
        (rests if start not in starts else short if fits else long).append((start, stop))
    short.sort(key=lambda text: text[1] - text[0])
    lengths = [stop - start for start, stop in short]

    sequences = []
    while short or long or rests:
        sequence, room = Spans(), size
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
