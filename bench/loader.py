"""One loader process's speed, and the first batch far into a trillion-token store of sparse files."""

import json
import shutil
import time
import tracemalloc
from pathlib import Path

from bench.common import CODSWORTH, measure, scratch
from codsworth.config.compose import compose
from codsworth.data.batches import Batches, Layout, Samples, share
from codsworth.data.corpus import Corpus
from codsworth.data.store import shard_name


def batches(folder: str) -> Batches:
    samples = Samples(Corpus.open([Path(folder)], [1]), compose(["train.seq_len=2048", "train.global_batch=256"]))
    return Batches(samples, share(256, 16, 0, 1, False), Layout(256))


def enlarge(folder: Path, tokens: int) -> None:
    manifest = json.loads((folder / "store.json").read_text())
    size = manifest["shard_tokens"]
    for index in range(tokens // size + 1):
        with (folder / shard_name("train", index)).open("wb") as file:
            file.truncate(2 * size)
        manifest["files"][shard_name("train", index)] = {"size": 2 * size}
    manifest["splits"]["train"]["tokens"] = tokens
    (folder / "store.json").write_text(json.dumps(manifest))


if __name__ == "__main__":
    with scratch():
        measure(*CODSWORTH, "prepare", "data.dir=store", "data.tokenizer=bytes")
        loader, began = batches("store"), time.perf_counter()
        tokens = sum(loader[step].targets for step in range(1, 101))
        print(f"Context 2048: {tokens / (time.perf_counter() - began) / 1e6:.0f}M tokens/s")
        enlarge(Path(shutil.copytree("store", "huge")), 10**12)
        for step in (1, 1_000_000, 2, 1_000_001):
            loader = batches("huge")
            tracemalloc.start()
            began = time.perf_counter()
            loader[step]
            seconds, peak = time.perf_counter() - began, tracemalloc.get_traced_memory()[1]
            tracemalloc.stop()
            print(f"First batch at step {step:,} of a trillion tokens: {seconds * 1e3:.0f} ms, {peak / 2**20:.1f} MiB")
