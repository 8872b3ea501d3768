"""CORE's tasks against nanochat's scorer: agreement item for item, and speed, with one model on both sides.

Usage: python -m bench.core NANOCHAT_CHECKOUT EVAL_DATA [ITEMS [LABEL ...]]
"""

import json
import random
import runpy
import sys
import time
from pathlib import Path

import torch
from transformers import AutoTokenizer

from codsworth import connect
from codsworth.config.schema import EvalConfig
from codsworth.data.tokenizer import load_tokenizer
from codsworth.evaluation.core import SUITE
from codsworth.evaluation.scoring import Scorer
from codsworth.evaluation.tasks import load_tasks
from codsworth.model import storage
from codsworth.model.loss import ModelWithLoss
from codsworth.tuning import memory

MODEL = "openai-community/gpt2"
TYPES = {"multiple choice": "multiple_choice", "schema": "schema", "completion": "language_modeling"}


class TheirTokenizer:
    def __init__(self) -> None:
        self.inner = AutoTokenizer.from_pretrained(MODEL)

    def get_bos_token_id(self) -> int:
        return self.inner.eos_token_id

    def __call__(self, texts: list[str], prepend: int) -> list[list[int]]:
        return [[prepend, *ids] for ids in self.inner(texts, verbose=False).input_ids]


def main(checkout: str, folder: str, count: str = "12", *labels: str) -> None:
    evaluate_example = runpy.run_path(f"{checkout}/nanochat/core_eval.py")["evaluate_example"]
    names = [f"core/{label}" for label in labels] or [name for name in SUITE if Path(folder, SUITE[name].file).exists()]
    tasks = load_tasks(EvalConfig(tasks=tuple(names), data_dir=folder, limit=int(count)))
    memory.steady_allocator()
    loaded, tokenizer = storage.load(MODEL, False), TheirTokenizer()
    loaded.model.max_seq_len = loaded.context
    scorer = Scorer(loaded, ModelWithLoss(loaded.model).eval(), load_tokenizer(MODEL), 1024)
    with connect(device="cpu") as world, torch.no_grad():
        for name, task in tasks.items():
            rows = [json.loads(line) for line in Path(folder, SUITE[name].file).read_text().split("\n") if line]
            random.Random(1337).shuffle(rows)
            rows = rows[: int(count)]
            about = {"task_type": TYPES[task.items[0].form], "num_fewshot": SUITE[name].shots}
            about["continuation_delimiter"] = task.delimiter
            began = time.perf_counter()
            ours = [bool(result["acc"]) for result in scorer.score(name, task, world)]
            between = time.perf_counter()
            theirs = [evaluate_example(n, loaded.model, tokenizer, rows, "cpu", about) for n in range(len(rows))]
            ratio = (time.perf_counter() - between) / (between - began)
            agreed = sum(map(bool.__eq__, ours, theirs))
            print(
                f"{name}: {sum(ours)} right, {agreed} of {len(rows)} as nanochat, {ratio:.2f} times its speed",
                flush=True,
            )


if __name__ == "__main__":
    main(*sys.argv[1:])
