"""Kills a random rank, or the whole job, at random moments. The run must end as if nothing had happened."""

import argparse
import os
import random
import shutil
import signal
import tempfile
import time
from pathlib import Path

from buckets import Server, machine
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


def soak_in_bucket(folder, server, kills, seed):
    """Each kill also takes the disk. Returns how many hit a live job, and how many left half a checkpoint."""
    os.chdir(folder)
    draw, steps, hits, halves = random.Random(seed), 20 * kills, 0, 0
    url = server.new_bucket()
    server.files.put_file(write_jsonl("stories.jsonl", stories(600)), f"{url}/stories.jsonl")
    recipe = ["train", *SMALL, f"data.source={url}/stories.jsonl", "data.tokenizer=bytes", f"train.steps={steps}"]
    recipe += ["train.bitwise=true", "train.micro_batch=4", "checkpoint.every=2", "checkpoint.keep=1"]
    run([*recipe, "run.dir=whole", "checkpoint.every=0"], env={}).ok()
    recipe += [f"run.dir={url}/soaked", "dist.timeout=20"]
    ranks = 0
    for _ in range(kills):
        ranks = draw.choice([count for count in (1, 2, 3) if count != ranks])
        with machine() as disk:
            job = Job(recipe, ranks)
            sign, longest = draw.choice([("", 1.5), ("Run folder", 1), ("Peak disk use", 0.5), ("Saved", 0.2)])
            until(lambda job=job, sign=sign: sign in job.output() or not job.processes[0].is_alive())
            time.sleep(draw.uniform(0, longest))
            job.signal(signal.SIGKILL)
            done = job.wait()
        shutil.rmtree(disk)
        assert set(done.codes) <= {0, 1, -signal.SIGKILL} and "damaged" not in done.output, done.output
        hits += -signal.SIGKILL in done.codes
        files = server.files.find(f"{url}/soaked/checkpoints")
        halves += any(f"{os.path.dirname(name)}/state.json" not in files for name in files)
    with machine():
        run(recipe, 2).ok()
    server.download(f"{url}/soaked", "soaked")
    assert same_weights("whole", "soaked") and column("soaked", "step") == list(range(1, steps + 1))
    assert column("soaked", "loss") == column("whole", "loss")
    assert sorted(os.listdir("soaked/checkpoints")) == sorted(os.listdir("whole/checkpoints"))
    return hits, halves


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--kills", type=int, default=100)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--s3", action="store_true", help="in a bucket, losing the disk at each kill")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        if options.s3:
            with Server(Path(scratch, "server")) as server:
                os.environ.update(server.variables)
                hits, halves = soak_in_bucket(scratch, server, options.kills, options.seed)
            print(f"After {halves} of them, the bucket held half a checkpoint.")
        else:
            hits = soak(scratch, options.kills, options.seed)
        print(f"Survived {hits} kills with the same weights and metrics.")
