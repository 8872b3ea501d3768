"""Preparation against datasets.map, and how its time and memory grow with the input."""

import itertools
import json
import os
import shutil
import sys
from pathlib import Path

from bench.common import CODSWORTH, Measured, measure, ratio, scratch, stdlib_texts

TOKENIZER = "openai-community/gpt2"
PEER = f"""
import datasets, transformers
tokenizer = transformers.AutoTokenizer.from_pretrained({TOKENIZER!r})
rows = datasets.load_dataset("json", data_files="corpus.jsonl", cache_dir="cache")["train"]
rows.map(
    lambda batch: tokenizer(batch["text"], return_attention_mask=False),
    batched=True, num_proc={len(os.sched_getaffinity(0))}, remove_columns="text",
)
"""


def write(name: str, megabytes: int) -> None:
    pieces = [text[start : start + 4000] for text in stdlib_texts() for start in range(0, len(text), 4000)]
    with open(name, "wb") as file:
        for piece in itertools.takewhile(lambda _: file.tell() < megabytes * 1e6, itertools.cycle(pieces)):
            file.write((json.dumps({"text": piece}) + "\n" if name.endswith("jsonl") else piece).encode())


def ours(name: str, tokenizer: str) -> Measured:
    shutil.rmtree("store", ignore_errors=True)
    return measure(*CODSWORTH, "prepare", f"data.source={name}", f"data.tokenizer={tokenizer}", "data.dir=store")


def theirs() -> Measured:
    shutil.rmtree("cache", ignore_errors=True)
    return measure(sys.executable, "-c", PEER)


if __name__ == "__main__":
    with scratch():
        write("corpus.jsonl", 40)
        runs, peer = zip(*((ours("corpus.jsonl", TOKENIZER), theirs().seconds) for _ in range(3)))
        own = [run.seconds for run in runs]
        print(f"Largest process with {TOKENIZER}: {max(run.peak for run in runs) / 2**20:.0f} MiB")
        print(f"40 MB of JSONL, our speed / datasets.map's: {ratio(peer, own)}", flush=True)
        sizes = () if "--peer-only" in sys.argv else (100, 1000)
        for name, megabytes in itertools.product(("corpus.jsonl", "corpus.txt"), sizes):
            write(name, megabytes)
            measured = ours(name, "bytes")  # the most tokens for a byte, and so the most to hold and to write
            print(
                f"{megabytes} MB {name}: {megabytes / measured.seconds:.1f} MB/s, "
                f"largest process {measured.peak / 2**20:.0f} MiB",
                flush=True,
            )
            Path(name).unlink()
