"""How the work on data grows: CPU seconds and peak memory at a usual size and at ten times that."""

import gzip
import json
import os
import random
import subprocess
import sys
from collections.abc import Callable
from pathlib import Path

import numpy as np

from bench.common import CODSWORTH, scratch
from codsworth.data.store import fingerprint
from codsworth.files import read_json, sha256, write_json

PREPARE = [*CODSWORTH, "prepare", "data.dir=store"]
# A child's peak counts its parent's memory at the fork, so whatever is large is written by a process of its own.
WRITE_PARQUET = """
import random, sys, pyarrow, pyarrow.parquet
draw = random.Random(0)
words = [draw.randbytes(4).hex() for _ in range(50_000)]
texts = [" ".join(draw.choices(words, k=100_000)) for _ in range(int(sys.argv[1]))]
pyarrow.parquet.write_table(pyarrow.table({"text": texts}), "corpus.parquet", write_batch_size=int(sys.argv[2]))
"""


def cost(*argv: str) -> tuple[float, float]:
    """CPU seconds of a process and its children, and the peak MB of the largest of them."""
    with open("log", "w+") as log:
        _, status, usage = os.wait4(subprocess.Popen(argv, stdout=log, stderr=log).pid, 0)
    if status:
        raise RuntimeError(Path("log").read_text())
    return usage.ru_utime + usage.ru_stime, usage.ru_maxrss * 1024 / 1e6


def padded_start(scale: int) -> list[str]:
    """Preparing 50M documents would take many minutes, so a small store's training split is written anew."""
    cost(*PREPARE, "data.tokenizer=bytes", "data.max_tokens=100000")
    store, documents, chunk = Path("store"), 5_000_000 * scale, 500_000
    with (store / "train-00000.bin").open("wb") as shard, (store / "train.offsets").open("wb") as offsets:
        offsets.write(bytes(8))
        for first in range(0, documents, chunk):
            np.tile(np.array([ord("a"), 256], "<u2"), chunk).tofile(shard)
            (2 * np.arange(first + 1, first + chunk + 1, dtype="<i8")).tofile(offsets)
    manifest = read_json(store / "store.json")
    del manifest["files"]["train.bytes"], manifest["files"]["train.hashes"]
    checksums = {name: sha256(store / name) for name in manifest["files"]}
    manifest["files"] = {name: {"size": (store / name).stat().st_size, "sha256": checksums[name]} for name in checksums}
    manifest["splits"]["train"] = {"documents": documents, "tokens": 2 * documents, "bytes": documents}
    write_json(store / "store.json", manifest | {"fingerprint": fingerprint(checksums, manifest["tokenizer"])})
    keys = ["data.dir=store", "data.packing=padded", "train.stop_at=1", "eval.every=0", "run.dir=run"]
    return [*CODSWORTH, "train", *keys]


def parquet(scale: int, rows_in_a_page: int = 8) -> list[str]:
    cost(sys.executable, "-c", WRITE_PARQUET, str(22 * scale), str(rows_in_a_page))
    return [*PREPARE, "data.source=corpus.parquet", "data.tokenizer=bytes"]


def parquet_in_one_page(scale: int) -> list[str]:
    """pyarrow's default ends no page before 1,024 rows, however long they are, and a page is compressed as a whole."""
    return parquet(scale, 1024)


def unspaced(scale: int) -> list[str]:
    Path("corpus.txt").write_text("".join(random.Random(0).choices("ACGT", k=200_000 * scale)))
    return [*PREPARE, "data.source=corpus.txt", "data.tokenizer=bpe"]


def capped(scale: int) -> list[str]:
    with gzip.open("corpus.txt.gz", "wb", compresslevel=1) as file:
        for _ in range(30 * scale):
            file.write(b"The otter found a kite.\n" * 41_667)
    return [*PREPARE, "data.source=corpus.txt.gz", "data.tokenizer=bytes", "data.max_tokens=1000"]


def small_files(scale: int) -> list[str]:
    for number in range(10_000 * scale):
        (folder := Path("corpus", str(number % 100))).mkdir(parents=True, exist_ok=True)
        (folder / f"{number}.txt").write_text(f"The otter found {number} kites.")
    return [*PREPARE, "data.source=corpus", "data.tokenizer=bytes"]


def small_files_again(scale: int) -> list[str]:
    cost(*(command := small_files(scale)))
    return command


def resumed_mixture(scale: int) -> list[str]:
    names = [f"{corpus}.jsonl" for corpus in range(20 * scale)]
    for name in names:
        Path(name).write_text("".join(f'{{"text": "Kite {number} of {name}."}}\n' for number in range(100)))
    mixture = "data.mixture=[" + ",".join(f"{{source:{name}}}" for name in names) + "]"
    command = [*CODSWORTH, "train", mixture, "data.tokenizer=bytes", "model.layers=1", "eval.every=0", "run.dir=run"]
    cost(*command, "train.stop_at=1")
    return [*command, "train.stop_at=2"]


def conversations(scale: int, as_text: bool = False) -> list[str]:
    draw = random.Random(0)
    words = [draw.randbytes(3).hex() for _ in range(1000)]
    with open("corpus.jsonl", "w") as file:
        for _ in range(10_000 * scale):
            question, answer = (" ".join(draw.choices(words, k=40)) for _ in range(2))
            print(
                json.dumps({"text": f"{question} {answer}"} if as_text else {"q": question, "text": answer}), file=file
            )
    return [*PREPARE, "data.source=corpus.jsonl", *([] if as_text else ["data.prompt_field=q"])]


def conversations_as_text(scale: int) -> list[str]:
    return conversations(scale, as_text=True)


ROWS: dict[str, Callable[[int], list[str]]] = {
    "Start with padded packing, 5M documents": padded_start,
    "Parquet of 900 kB documents, 20 MB, 8 to a page": parquet,
    "The same in one page": parquet_in_one_page,
    "BPE from 0.2 MB of text without spaces": unspaced,
    "1,000 tokens of a 30 MB .txt.gz": capped,
    "10,000 small files": small_files,
    "Opening their finished store": small_files_again,
    "Resuming a mixture of 20 corpora": resumed_mixture,
    "10,000 conversations": conversations,
    "The same words as text": conversations_as_text,
}

if __name__ == "__main__":
    print("| Work | Usual | Ten times | Time | Memory |\n|---|---|---|---|---|")
    for title, set_up in ROWS.items():
        if sys.argv[1:] and set_up.__name__ not in sys.argv[1:]:
            continue
        costs = []
        for scale in (1, 10):
            with scratch():
                costs.append(cost(*set_up(scale)))
        (seconds, peak), (more_seconds, more_peak) = costs
        figures = " | ".join(f"{time:.1f} s, {memory:,.0f} MB" for time, memory in costs)
        print(f"| {title} | {figures} | {more_seconds / seconds:.1f}x | {more_peak / peak:.2f}x |", flush=True)
