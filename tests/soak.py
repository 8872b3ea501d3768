"""Kills a random rank, or the whole job, at random moments. The run must end as if nothing had happened."""

import argparse
import os
import random
import signal
import tempfile
import time
from pathlib import Path

from harness import SMALL, Job, column, run, same_weights, stories, until, write_jsonl


def soak(folder, kills, seed):
    """Returns how many kills hit a live job."""
    os.chdir(folder)
    draw, steps, hits = random.Random(seed), 12 * kills, 0
    write_jsonl("stories.jsonl", stories(600))
    # Saving every step and keeping one puts most moments inside a save or a pruning.
    recipe = ["train", *SMALL, "data.source=stories.jsonl", "data.tokenizer=bytes", f"train.steps={steps}"]
    recipe += ["train.bitwise=true", "train.micro_batch=4", "checkpoint.every=1", "checkpoint.keep=1"]
    run([*recipe, "run.dir=whole", "data.dir=whole-store", "checkpoint.every=0"]).ok()
    recipe += ["run.dir=soaked", "data.dir=soaked-store"]
    for _ in range(kills):
        ranks = draw.randint(1, 3)
        job = Job([*recipe, "dist.timeout=10"], ranks)
        in_start_up = draw.random() < 0.4
        until(
            lambda job=job, early=in_start_up: (
                ("Run folder" if early else "tokens/s") in job.output() or not job.processes[0].is_alive()
            )
        )
        time.sleep(draw.uniform(0, 0.6 if in_start_up else 0.2))
        job.signal(signal.SIGKILL, draw.choice([None, *range(ranks)]))
        done = job.wait()
        assert set(done.codes) <= {0, 1, -signal.SIGKILL} and "damaged" not in done.output, done.output
        hits += -signal.SIGKILL in done.codes
    run(recipe, 2).ok()
    assert same_weights("whole", "soaked") and column("soaked", "step") == list(range(1, steps + 1))
    assert column("soaked", "loss") == column("whole", "loss") and not list(Path("soaked/checkpoints").glob(".*"))
    return hits


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--kills", type=int, default=100)
    parser.add_argument("--seed", type=int, default=0)
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        print(f"Survived {soak(scratch, options.kills, options.seed)} kills with the same weights and metrics.")
