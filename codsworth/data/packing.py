"""How a store is cut into rows. A row holds one token more than the context: its inputs, and its targets one later."""

import numpy as np

from codsworth.data.store import Store

GROUP = 256  # documents to an entry of the padded rows' index; it divides store.CHUNK


class PackedRows:
    """The stream, cut at every seq_len tokens. Training drops the short last row, and validation keeps it."""

    def __init__(self, store: Store, seq_len: int) -> None:
        self.store, self.seq_len = store, seq_len

    def __len__(self) -> int:
        return (self.store.tokens - 1 + (self.seq_len - 1 if self.store.split == "val" else 0)) // self.seq_len

    def span(self, row: int) -> tuple[int, int]:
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

    def span(self, row: int) -> tuple[int, int]:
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


Rows = PackedRows | PaddedRows


def cut_rows(store: Store, seq_len: int, packing: str) -> Rows:
    return PackedRows(store, seq_len) if packing == "packed" else PaddedRows(store, seq_len)
