"""How a store is cut into rows. A row holds one token more than the context: its inputs, and its targets one later."""

from bisect import bisect_right
from collections.abc import Container, Iterable

import numpy as np

from codsworth.data.store import Store

GROUP = 256  # documents to an entry of the padded rows' index; it divides store.CHUNK
TOLERATED_GAP = 1 / 64  # of a row of whole documents. A wider one is worth the beginning of a long document.

Span = tuple[int, int]  # where a stretch of a store's stream of tokens starts and stops
Spans = list[Span]  # the stretches that make up one row, end to end


class PackedRows:
    """The stream, cut at every seq_len tokens. Training drops the short last row, and validation keeps it."""

    def __init__(self, store: Store, seq_len: int) -> None:
        self.store, self.seq_len = store, seq_len

    def __len__(self) -> int:
        return (self.store.tokens - 1 + (self.seq_len - 1 if self.store.split == "val" else 0)) // self.seq_len

    def span(self, row: int) -> Span:
        return row * self.seq_len, min((row + 1) * self.seq_len + 1, self.store.tokens)


class PaddedRows:
    """A row for each document, and further rows for a long one."""

    def __init__(self, store: Store, seq_len: int) -> None:
        self.store, self.seq_len = store, seq_len
        # An entry for each document would take gigabytes on every rank. `span` works out the rest from the offsets.
        in_groups = [np.add.reduceat(self._rows(chunk), np.arange(0, len(chunk), GROUP)) for chunk in store.lengths()]
        self._first_row = np.cumsum(np.concatenate([[0], *in_groups]))

    def __len__(self) -> int:
        return int(self._first_row[-1])

    def span(self, row: int) -> Span:
        group = int(self._first_row.searchsorted(row, "right")) - 1
        row -= int(self._first_row[group])
        offsets = self.store.offsets[group * GROUP : (group + 1) * GROUP + 1]
        rows_so_far = self._rows(offsets[1:] - offsets[:-1]).cumsum()
        document = int(rows_so_far.searchsorted(row, "right"))
        start, stop = offsets[document : document + 2].tolist()
        start += (row - (int(rows_so_far[document - 1]) if document else 0)) * self.seq_len
        return start, min(start + self.seq_len + 1, stop)

    def _rows(self, lengths: np.ndarray) -> np.ndarray:
        """A document of n tokens has n - 1 targets, and a row takes seq_len of them."""
        return (lengths + self.seq_len - 2) // self.seq_len


Rows = PackedRows | PaddedRows  # These can say where row n lies without looking at any other.


def cut_rows(store: Store, seq_len: int, packing: str) -> Rows:
    return PackedRows(store, seq_len) if packing == "packed" else PaddedRows(store, seq_len)


def padded_rows(texts: Iterable[Span], seq_len: int) -> list[Spans]:
    """As PaddedRows cuts them, for some documents or parts of documents."""
    return [[(at, min(at + seq_len + 1, stop))] for start, stop in texts for at in range(start, stop - 1, seq_len)]


def whole_rows(texts: Iterable[Span], seq_len: int, starts: Container[int], stops: Container[int]) -> list[Spans]:
    """Fills one row after another with the longest documents that still fit.

    A document that is longer than a row must be cut anyway, so it may begin in a gap that nothing else fills. The
    next row then opens with its rest. `starts` and `stops` are the bounds of documents, and tell a part from a whole.
    """
    size = seq_len + 1
    short, long, rests = list[Span](), list[Span](), list[Span]()
    for start, stop in texts:
        fits = stop - start <= size and stop in stops
        (rests if start not in starts else short if fits else long).append((start, stop))
    short.sort(key=_length)
    lengths = [_length(text) for text in short]

    rows: list[Spans] = []
    while short or long or rests:
        row, room = Spans(), size
        while room:
            if rests and not row:
                start, stop = rests.pop()
            elif fitting := bisect_right(lengths, room):
                del lengths[fitting - 1]
                start, stop = short.pop(fitting - 1)
            elif long and room > max(1, size * TOLERATED_GAP):
                start, stop = long.pop()
            else:
                break
            if stop - start > room:
                rests.append((start + room - 1, stop))  # This row's last target is the next one's first input.
                stop = start + room
            row.append((start, stop))
            room = room - (stop - start) if stop in stops else 0  # Only an end-of-text id parts two documents.
        rows.append(row)
    return rows


def rejoined(rows: Iterable[Spans]) -> list[Span]:
    """The documents, and the parts of documents, that these rows were cut from."""
    texts: list[Span] = []
    for start, stop in sorted(span for row in rows for span in row):
        if texts and texts[-1][1] == start + 1:
            start = texts.pop()[0]
        texts.append((start, stop))
    return texts


def _length(span: Span) -> int:
    return span[1] - span[0]
