"""Padding, cuts and speed of each way to make rows: `python -m bench.packing [STORE]`.

Without a store, the documents' lengths are drawn to be like web text's: log-normal, with a mean of 1,000 tokens.
"""

import sys
import time
import tracemalloc
from pathlib import Path

import numpy as np

from bench.common import CODSWORTH, measure, scratch
from bench.configs import compose
from bench.growth_data import padded_start
from codsworth.data.corpus import Corpus
from codsworth.data.dataset import TrainData
from codsworth.data.shuffle import Cursor, DocumentShuffle, cut_blocks
from codsworth.data.store import Spans, Store


def like_web_text(documents: int = 20_000) -> Store:
    lengths = np.random.default_rng(0).lognormal(6.4, 1.0, documents).astype(int) + 1
    Path("web.jsonl").write_text("".join(f'{{"text": "{"a" * length}"}}\n' for length in lengths))
    measure(*CODSWORTH, "prepare", "data.source=web.jsonl", "data.dir=store", "data.tokenizer=bytes")
    return Store("store")


def all_rows(store: Store, seq_len: int, packing: str) -> list[Spans]:
    if packing == "whole":
        windows = DocumentShuffle(store, Cursor(store.content, (0, 0), packing, 0), seq_len).first_epoch()
        return [row for window in windows for row in window]
    rows = cut_blocks(store, seq_len, packing)
    return [[rows.span(row)] for row in range(len(rows))]


def report(store: Store) -> None:
    lengths = np.diff(store.offsets)
    print("| Context | Packing | Padding | Documents cut, of those that fit a row | Tokens/s |\n|---|---|---|---|---|")
    for seq_len in (256, 1024, 8192):
        for packing in ("packed", "whole", "padded"):
            began = time.process_time()
            rows = all_rows(store, seq_len, packing)
            speed = store.tokens / (time.process_time() - began)
            filled = sum(sum(stop - start for start, stop in row) - 1 for row in rows)
            stops = np.array([row[-1][1] for row in rows])
            inside = np.unique(store.offsets.searchsorted(stops[~np.isin(stops, store.offsets)]) - 1)
            cut = (lengths[inside] <= seq_len + 1).sum() / max(1, (lengths <= seq_len + 1).sum())
            padding = 1 - filled / len(rows) / seq_len
            print(f"| {seq_len:,} | {packing} | {padding:.2%} | {cut:.0%} | {speed / 1e6:,.0f}M |")


def memory_of_first_batch(scale: int) -> None:
    """Allocated, and not resident: the system counts the store's pages that a process has read as resident too."""
    padded_start(scale)
    corpus = Corpus.open([Path("store")], [1])
    tracemalloc.start()
    began = time.process_time()
    samples = TrainData(corpus, compose({"data": {"packing": "whole"}})).dataset(1)
    samples.__getitems__(range(samples.stage.global_batch))
    seconds, peak = time.process_time() - began, tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    print(f"First batch of {corpus.train[0].documents:,} documents: {seconds:.2f} s, {peak / 2**20:.1f} MiB")


if __name__ == "__main__":
    given = [Store(Path(path).resolve()) for path in sys.argv[1:]]
    with scratch():
        report(given[0] if given else like_web_text())
    for scale in () if given else (1, 10):
        with scratch():
            memory_of_first_batch(scale)
