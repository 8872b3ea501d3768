"""Are the default init and learning rates near their best? Scales each in turn, and prints the change in bits per byte.

Usage: python -m bench.sweep [--keys KEY,...] [--factor 3] [OVERRIDES], such as model=30m data.source=corpus/
"""

import argparse
import json
import os
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

from loguru import logger

from bench.configs import compose
from codsworth import train
from codsworth.config.keys import value
from codsworth.training.optim import auto_settings

SHORT = [
    "run.name=sweep",
    "train.steps=150",
    "train.global_batch=8",
    "eval.every=0",
    "eval.max_tokens=20000",
    "train.threads=1",
]


def score(overrides: list[str]) -> float:
    logger.remove()
    return json.loads(Path(train(overrides), "summary.json").read_text())["val_bpb"]


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("overrides", nargs="*")
    parser.add_argument("--keys", default="optim.lr,optim.head_lr,model.init_scale,model.embed_scale")
    parser.add_argument("--factor", type=float, default=3)
    options = parser.parse_intermixed_args()
    base, keys = [*SHORT, *options.overrides], options.keys.split(",")
    config = compose(base)
    auto = auto_settings(config, config.model.width, config.model.layers)
    now = {
        key: auto[key.removeprefix("optim.")] if value(config, key) == "auto" else value(config, key) for key in keys
    }
    trials = [
        [],
        [f"seed={config.seed + 1}"],
        *([f"{key}={now[key] * options.factor**power:.3g}"] for key in keys for power in (-1, 1)),
    ]
    with ProcessPoolExecutor(len(os.sched_getaffinity(0))) as pool:
        scores = pool.map(score, [base + trial for trial in trials])
        print(f"{' '.join(options.overrides) or 'demo'}: {(default := next(scores)):.3f} bits per byte")
        for trial, found in zip(trials[1:], scores):
            print(f"  {trial[0]:<28}{found - default:+.3f}", flush=True)
