"""The shakespeare experiment: its loss over three seeds, and its step and start-up against the Trainer's.

Usage: python -m bench.learning [TRAIN.txt VAL.txt]. Without the files, only the times are measured.
"""

import json
import statistics
import sys
from pathlib import Path

from bench.common import CODSWORTH, bench, measure, ratio, scratch, spread
from bench.throughput import CPU, peer

RECIPE = ["+experiment=shakespeare", "model.vocab_size=320", "train.precision=fp32"]
# Runs the real command, and leaves at the moment its first step would begin.
UNTIL_FIRST_STEP = (
    "import os, sys; from codsworth import cli; trainer = cli.import_function('training.trainer:Trainer')\n"
    "trainer.train_step = lambda *_: os._exit(0); cli.main(sys.argv[1:])"
)

if __name__ == "__main__":
    files = [Path(name).resolve() for name in sys.argv[1:]]
    with scratch():
        measure(*CODSWORTH, "prepare", "data.dir=store", "data.tokenizer=bytes")
        rounds = [
            (bench(*RECIPE, "bench.warmup=10", "bench.steps=50")["tokens_per_s"], peer(RECIPE, 12, 60, False, 10)[0])
            for _ in range(5)
        ]
        ours, theirs = ([768_000 / rate for rate in rates] for rates in zip(*rounds))
        print(
            f"ms a step: ours with Muon {spread(ours, '.0f')}, Trainer with AdamW {spread(theirs, '.0f')}, "
            f"ratio {ratio(ours, theirs)}"
        )
        start = [*CPU, "train.global_batch=1", "train.micro_batch=1", "train.compile=false", "data.dir=store"]
        rounds = [
            (
                measure(sys.executable, "-c", UNTIL_FIRST_STEP, "train", *start, f"seed={n}").seconds,
                peer(start, 1, 2, False)[1],
            )
            for n in range(5)
        ]
        ours, theirs = map(list, zip(*rounds))
        print(
            f"Seconds to the first step at 30m: ours {spread(ours)}, Trainer {spread(theirs)}, "
            f"ratio {ratio(ours, theirs)}"
        )
        if files:
            keys = [f"data.source={files[0]}", f"data.val_source={files[1]}", "seed=0,1,2", "run.dir=seeds"]
            measure(*CODSWORTH, "train", "--multirun", RECIPE[0], *keys)
            ends = [json.loads(path.read_text()) for path in Path("seeds").glob("*/summary.json")]
            losses = [end["val_loss"] for end in ends]
            print(
                f"Validation loss after {ends[0]['tokens']:,} tokens: "
                f"mean {statistics.fmean(losses):.4f} of {spread(losses, '.4f')}"
            )
