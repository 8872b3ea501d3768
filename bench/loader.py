"""One loader process's speed, and the first batch far into a trillion-token store of sparse files."""

import json
import shutil
import time
import tracemalloc
from collections.abc import Iterator
from pathlib import Path

from bench.common import CODSWORTH, measure, scratch
from bench.configs import compose
from codsworth import create_distributed_dataloader
from codsworth.data.corpus import Corpus
from codsworth.data.dataset import Collator, MicroBatch, TrainData
from codsworth.data.store import fingerprint, shard_name


def batches(folder: str, step: int = 1) -> Iterator[list[MicroBatch]]:
    config = compose(["train.seq_len=2048", "train.global_batch=256", "train.steps=2e6"])
    samples = TrainData(Corpus.open([Path(folder)], [1]), config).dataset(1)
    loader = create_distributed_dataloader(samples, 16, global_batch=256, shuffle=False, collate_fn=Collator(256))
    loader.load_state_dict({"epoch": 0, "batches": step - 1})
    return iter(loader)


def enlarge(folder: Path, tokens: int) -> None:
    manifest = json.loads((folder / "store.json").read_text())
    size = manifest["shard_tokens"]
    for index in range(tokens // size + 1):
        with (folder / shard_name("train", index)).open("wb") as file:
            file.truncate(length := 2 * min(size, tokens - index * size))
        manifest["files"][shard_name("train", index)] = {"size": length, "sha256": ""}
    manifest["splits"]["train"]["tokens"] = tokens
    checksums = {name: entry["sha256"] for name, entry in manifest["files"].items()}
    manifest["fingerprint"] = fingerprint(checksums, manifest["tokenizer"])
    (folder / "store.json").write_text(json.dumps(manifest))


if __name__ == "__main__":
    with scratch():
        measure(*CODSWORTH, "prepare", "data.dir=store", "data.tokenizer=bytes")
        loader, began = batches("store"), time.perf_counter()
        tokens = sum(micro_batch.targets.numel() for _ in range(100) for micro_batch in next(loader))
        print(f"Context 2048: {tokens / (time.perf_counter() - began) / 1e6:.0f}M tokens/s")
        enlarge(Path(shutil.copytree("store", "huge")), 10**12)
        for step in (1, 1_000_000, 2, 1_000_001):
            loader = batches("huge", step)
            tracemalloc.start()
            began = time.perf_counter()
            next(loader)
            seconds, peak = time.perf_counter() - began, tracemalloc.get_traced_memory()[1]
            tracemalloc.stop()
            print(f"First batch at step {step:,} of a trillion tokens: {seconds * 1e3:.0f} ms, {peak / 2**20:.1f} MiB")
