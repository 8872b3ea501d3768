"""Scoring against lm-eval, with the model already loaded on both sides.

Usage: python -m bench.evaluation [FOLDER of TASK.jsonl]. Without one, the items are cut from the standard library.
"""

import sys
import time
from collections.abc import Callable

from lm_eval.api.instance import Instance
from lm_eval.models.huggingface import HFLM

from bench.common import ratio, stdlib_texts
from codsworth import connect
from codsworth.config.schema import EvalConfig
from codsworth.data.tokenizer import load_tokenizer
from codsworth.evaluation.items import Item
from codsworth.evaluation.scoring import Scorer
from codsworth.evaluation.tasks import TASKS, Task, load_tasks
from codsworth.model import storage
from codsworth.model.loss import ModelWithLoss

MODEL = "distilbert/distilgpt2"


def seconds(work: Callable[[], object]) -> float:
    began = time.perf_counter()
    work()
    return time.perf_counter() - began


if __name__ == "__main__":
    if sys.argv[1:]:
        tasks = load_tasks(EvalConfig(tasks=tuple(TASKS), data_dir=sys.argv[1], limit=25))
    else:
        words = [text.split() for text in stdlib_texts() if len(text) > 5000][:40]
        made = [Item(" ".join(w[:40]), [" ".join(w[n : n + 10]) for n in (40, 50, 60, 70)], 0) for w in words]
        tasks = {"made": Task(made, [[]] * len(made))}
    pairs = [(item.context, f" {choice}") for task in tasks.values() for item in task.items for choice in item.choices]
    requests = [Instance("loglikelihood", {}, pair, index) for index, pair in enumerate(pairs)]
    loaded, peer = storage.load(MODEL, False), HFLM(MODEL, device="cpu")
    scorer = Scorer(loaded, ModelWithLoss(loaded.model), load_tokenizer(MODEL), 1024)

    def theirs(batch_size: int) -> float:
        peer.batch_size_per_gpu = batch_size
        return seconds(lambda: peer.loglikelihood(requests, disable_tqdm=True))

    best = min((1, 4, 16), key=theirs)
    with connect(device="cpu") as world:
        own, other = zip(*((seconds(lambda: scorer.run(tasks, world, EvalConfig())), theirs(best)) for _ in range(3)))
    print(f"{len(pairs)} choices, our speed / lm-eval's at its best batch size of {best}: {ratio(other, own)}")
