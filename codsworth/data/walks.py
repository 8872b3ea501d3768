"""One corpus's rows from a cursor on: each token once, and then each again in a new order, whatever the contexts.

What is shuffled must not depend on the context. So it is either blocks that every context can cut into rows, or
documents.
"""

from array import array
from bisect import bisect_right
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from functools import cached_property

import numpy as np

from codsworth.data.order import permute
from codsworth.data.packing import Rows, Span, Spans, cut_rows, padded_rows, rejoined, whole_rows
from codsworth.data.store import Store

# These two decide the batches of existing runs, and so must never change.
WINDOW = 8192  # documents that are made into rows together. Each window leaves half a row empty, on average.
LONGEST_RUN = 16  # rows of one document that stay together


@dataclass(frozen=True)
class Cursor:
    """How one corpus is shuffled, and how far it has been read."""

    content: str  # of the store
    shuffle: tuple[int, int]  # the key: a seed, and the corpus's place in the mixture in which it was first read
    packing: str
    block: int  # tokens that are shuffled as one; 0 if documents are
    rows: int = 0  # that it has given, at any context
    at: int = 0  # over all epochs: tokens along the shuffled blocks, or else windows of documents
    spare: tuple[Span, ...] = ()  # stretches before `at` that were passed over
    in_window: tuple[tuple[int, int], ...] = ()  # each context at which the window at `at` was read, with the rows


@dataclass
class BlockWalk:
    """Lays the shuffled blocks end to end, and cuts a row at every seq_len tokens.

    When the context grows, what is left of the block in hand may be too short for a row. It is passed over, and makes
    a short row of its own at the end of the epoch.
    """

    store: Store
    cursor: Cursor
    seq_len: int
    blocks: Rows

    def __post_init__(self) -> None:
        at, seq_len = self.cursor.at, self.seq_len
        self._epoch = max(1, len(self.blocks) * self.cursor.block)  # in tokens
        self._first = -(-at // seq_len) * seq_len
        self._spare = self.cursor.spare + ((at, self._first),) * (at < self._first)
        self._late = [(x, min(x + seq_len, stop)) for start, stop in self._spare for x in range(start, stop, seq_len)]
        end_of_epoch = (self._spare[0][0] // self._epoch + 1) * self._epoch if self._spare else self._first
        self._before_late = (end_of_epoch - self._first) // seq_len

    @property
    def is_always_full(self) -> bool:
        return self.cursor.packing == "packed" and not self._spare

    def epochs(self, rows: int = 0) -> float:
        """That have been read after so many more rows."""
        return (self.cursor.at + rows * self.seq_len) / self._epoch

    def rows(self, numbers: list[int]) -> list[Spans]:
        stretches = [self._stretch(number) for number in numbers]
        places = [divmod(start // self.cursor.block, len(self.blocks)) for start, _ in stretches]
        epoch, block = np.array(places, np.int64).reshape(-1, 2).T
        for one in set(epoch.tolist()):
            block[epoch == one] = permute(block[epoch == one], len(self.blocks), (*self.cursor.shuffle, one))
        rows = []
        for (start, stop), (first, last) in zip(stretches, map(self.blocks.span, block.tolist())):
            first += start % self.cursor.block
            rows.append([(first, min(first + stop - start + 1, last))])
        return rows

    def after(self, rows: int) -> Cursor:
        if not rows:
            return self.cursor
        late = self._late_among(rows)
        at, spare = self._first + (rows - late) * self.seq_len, tuple(self._late[late:]) if late else self._spare
        return replace(self.cursor, rows=self.cursor.rows + rows, at=at, spare=spare)

    def _stretch(self, number: int) -> Span:
        """A row's inputs, along the shuffled blocks."""
        late = self._late_among(number)
        if number >= self._before_late and late < len(self._late):
            return self._late[late]
        start = self._first + (number - late) * self.seq_len
        return start, start + self.seq_len

    def _late_among(self, rows: int) -> int:
        return min(max(rows - self._before_late, 0), len(self._late))


@dataclass
class DocumentWalk:
    """Takes the shuffled documents a window at a time, makes those into rows, and shuffles the rows.

    When the context changes, what is left of the window in hand is made into rows anew. Only making a window's rows
    tells how many it has, so this walk is quick only for rows that lie near those that it was last asked for.
    """

    store: Store
    cursor: Cursor
    seq_len: int
    is_always_full: bool = field(default=False, init=False)

    def __post_init__(self) -> None:
        self._windows = -(-self.store.documents // WINDOW)  # in an epoch
        self._earlier, self._skip = self.cursor.in_window, 0
        if self._earlier and self._earlier[-1][0] == self.seq_len:  # The context has not changed.
            self._earlier, self._skip = self._earlier[:-1], self._earlier[-1][1]
        self._first_rows = array("q", [0])  # of each window from the cursor's on
        self._made: dict[int, list[Spans]] = {}

    def epochs(self, rows: int = 0) -> float:
        """That have been read after so many more rows, if all windows are like the one at the cursor."""
        left = len(self._window(0)) - self._skip
        return (self.cursor.at + 1 + (rows - left) / self._rows_in_a_window) / self._windows

    def rows(self, numbers: list[int]) -> list[Spans]:
        return [self._window(window)[row] for window, row in map(self._locate, numbers)]

    def after(self, rows: int) -> Cursor:
        if not rows:
            return self.cursor
        window, row = self._locate(rows)
        in_window = (self._earlier if window == 0 else ()) + ((self.seq_len, row),) * bool(row)
        return replace(self.cursor, rows=self.cursor.rows + rows, at=self.cursor.at + window, in_window=in_window)

    def first_epoch(self) -> Iterator[list[Spans]]:
        """The rows of each of its windows."""
        return (self._make(window, ()) for window in range(self._windows))

    @cached_property
    def _rows_in_a_window(self) -> int:
        return max(1, len(self._make(self.cursor.at, ()) if self._earlier else self._window(0)))

    def _locate(self, number: int) -> tuple[int, int]:
        """A row's window, counted from the cursor's, and its place in that."""
        number, firsts = number + self._skip, self._first_rows
        while firsts[-1] <= number:
            firsts.append(firsts[-1] + len(self._window(len(firsts) - 1)))
        window = bisect_right(firsts, number) - 1
        return window, number - firsts[window]

    def _window(self, window: int) -> list[Spans]:
        if window not in self._made:
            self._made = dict(list(self._made.items())[-1:])  # A batch may lie across two.
            self._made[window] = self._make(self.cursor.at + window, self._earlier if window == 0 else ())
        return self._made[window]

    def _make(self, window: int, earlier: tuple[tuple[int, int], ...]) -> list[Spans]:
        """The rows of a window, without what was read of it at `earlier` contexts."""
        (epoch, part), count = divmod(window, self._windows), self.store.documents
        places = np.arange(part * count // self._windows, (part + 1) * count // self._windows)
        spans = self.store.spans_of(permute(places, count, (*self.cursor.shuffle, epoch)).tolist())
        starts, stops = (set(bounds) for bounds in spans.T.tolist())
        texts = [(start, stop) for start, stop in spans.tolist() if stop - start > 1]  # One token has no target.

        def rows_of(texts: list[Span], seq_len: int) -> list[Spans]:
            whole = self.cursor.packing == "whole"
            rows = whole_rows(texts, seq_len, starts, stops) if whole else padded_rows(texts, seq_len)
            # A long document's rows stay together for a while, so that a new context finds few of them half read.
            runs: list[list[Spans]] = []
            for row in rows:
                if not runs or row[0][0] in starts or len(runs[-1]) == LONGEST_RUN:
                    runs.append([])
                runs[-1].append(row)
            order = permute(np.arange(len(runs)), len(runs), (*self.cursor.shuffle, epoch, part))
            return [row for run in order.tolist() for row in runs[run]]

        for seq_len, taken in earlier:
            texts = rejoined(rows_of(texts, seq_len)[taken:])
        return rows_of(texts, self.seq_len)


Walk = BlockWalk | DocumentWalk


def open_walk(store: Store, cursor: Cursor, seq_len: int) -> Walk:
    if not cursor.block:
        return DocumentWalk(store, cursor, seq_len)
    return BlockWalk(store, cursor, seq_len, cut_rows(store, cursor.block, cursor.packing))


def has_rows(walk: Walk) -> bool:
    return len(walk.blocks) > 0 if isinstance(walk, BlockWalk) else walk.store.tokens > walk.store.documents
