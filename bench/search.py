"""`find` and eval.contamination on a large store, against its checksums and its tokenizing, and at a tenth of the size.

Usage: python -m bench.search [TOKENS]

The corpus is made of the standard library's words, drawn by their frequency, so that it does not repeat itself.
"""

import json
import re
import shutil
import sys
from pathlib import Path

import numpy as np

from bench.common import CODSWORTH, measure, ratio, scratch, stdlib_texts

TOKENIZED = 30_000_000  # So many are really tokenized, and timed. A larger store repeats them.
ITEMS, PLANTED = 10_000, 50
TIMED = """
import sys, time
from pathlib import Path
from codsworth import connect
from codsworth.checkpoint.run_dir import RunDir
from codsworth.config.schema import EvalConfig
from codsworth.data.store import Store
from codsworth.evaluation.tasks import load_tasks
from codsworth.search.contamination import note_first_steps
from codsworth.tools.find import find

began = time.perf_counter()
{}
print(time.perf_counter() - began)
"""
CHECKSUMS = "assert not Store('store').damaged_files()"
CONTAMINATION = """
with connect(device="cpu") as world:
    note_first_steps(tasks := load_tasks(EvalConfig(tasks=("quiz.jsonl",))), RunDir(Path("run")), world)
print(sum(step is not None for step in tasks["quiz"].first_steps), "seen")
"""


def write_corpus() -> str:
    """Returns a planted question."""
    words = np.array(re.findall(r"\b[A-Za-z]{1,14}\b[.,]?", " ".join(stdlib_texts())[:20_000_000]), object)
    draw = np.random.default_rng(0)
    items = [
        {"context": " ".join(draw.choice(words, 25)), "choices": [" ".join(draw.choice(words, 5))] * 2, "answer": 0}
        for _ in range(ITEMS)
    ]
    Path("quiz.jsonl").write_text("".join(json.dumps(item) + "\n" for item in items))
    with open("corpus.jsonl", "w") as file:
        for line in range(TOKENIZED // 800):
            planted = items[line]["context"] if line < PLANTED else ""
            file.write(json.dumps({"text": f"{' '.join(draw.choice(words, 600))} {planted}"}) + "\n")
    return str(items[0]["context"])


def grow_store(tokens: int) -> int:
    """Makes `store` from `small`, and a run that reads it once. Returns its tokens."""
    for folder in "store", "run":
        shutil.rmtree(folder, ignore_errors=True)
    ids = np.concatenate([np.fromfile(path, "<u2") for path in sorted(Path("small").glob("train-*.bin"))])
    with open("ids.bin", "wb") as file:
        for start in range(0, tokens, len(ids)):
            ids[: tokens - start].tofile(file)
    measure(*CODSWORTH, "prepare", "data.source=ids.bin", "data.tokenizer=small", "data.dir=store")
    Path("ids.bin").unlink()
    keys = ["model.layers=1", "model.width=16", "train.seq_len=1024", "train.global_batch=2", "eval.every=0"]
    measure(*CODSWORTH, "train", "data.dir=store", *keys, f"train.tokens={tokens}", "train.stop_at=1", "run.dir=run")
    return tokens


def timed(code: str) -> tuple[float, int, str]:
    """Without Python's start: the seconds, the largest process's MiB, and the last line that it printed."""
    done = measure(sys.executable, "-c", TIMED.format(code))
    *_, said, seconds = ["", *done.output.splitlines()]
    return float(seconds), done.peak >> 20, said


def main(most: str = "1e9") -> None:
    text = write_corpus()
    prepare = [*CODSWORTH, "prepare", "data.tokenizer=openai-community/gpt2"]
    Path("empty.txt").write_text("word " * 1000)
    start_up = measure(*prepare, "data.source=empty.txt", "data.dir=empty").seconds
    seconds = measure(*prepare, "data.source=corpus.jsonl", "data.dir=small").seconds - start_up
    rate = json.loads(Path("small/store.json").read_text())["splits"]["train"]["tokens"] / seconds
    print(f"Tokenizing: {rate:,.0f} tokens a second")
    for tokens in map(grow_store, (int(float(most)) // 10, int(float(most)))):
        print(f"{tokens:,} tokens", flush=True)
        for target in "store", "run":
            rounds = [(timed(f"find(Path({target!r}), {text!r}, None, None)"), timed(CHECKSUMS)) for _ in range(3)]
            ours, theirs = ([one[0] for one in side] for side in zip(*rounds))
            print(f"  find in the {target}, over the checksums ({min(theirs):.2f} s): {ratio(ours, theirs)}", end="")
            print(f", {rounds[0][0][1]} MiB", flush=True)
        seconds, peak, said = timed(CONTAMINATION)
        print(
            f"  {ITEMS:,} items ({seconds:.0f} s), over tokenizing: {seconds * rate / tokens:.3f}, {peak} MiB, {said}"
        )


if __name__ == "__main__":
    with scratch():
        main(*sys.argv[1:])
