"""How a store is cut into rows. A row holds one token more than the context: its inputs, and its targets one later."""

import numpy as np

from codsworth.data.store import Store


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
        self._first_row = np.concatenate([[0], np.cumsum((np.diff(store.offsets) + seq_len - 2) // seq_len)])

    def __len__(self) -> int:
        return int(self._first_row[-1])

    def span(self, row: int) -> tuple[int, int]:
        document = int(np.searchsorted(self._first_row, row, "right")) - 1
        start, stop = self.store.offsets[document : document + 2].tolist()
        start += (row - int(self._first_row[document])) * self.seq_len
        return start, min(start + self.seq_len + 1, stop)


Rows = PackedRows | PaddedRows


def cut_rows(store: Store, seq_len: int, packing: str) -> Rows:
    return PackedRows(store, seq_len) if packing == "packed" else PaddedRows(store, seq_len)
