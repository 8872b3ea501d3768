"""Training into a bucket whose uploads last several steps, against training into a local folder.

The server is the tests' SeaweedFS, so run `make test-s3` first. It has one core, and training one thread.
"""

import os
import re
import shutil
import sys
import time
from pathlib import Path

from bench.common import CODSWORTH, ROOT, measure, ratio, scratch, spread

STEPS, EVERY = 26, 12
SHAPE = ["model.vocab_size=2048", "train.seq_len=256", "train.global_batch=4", "train.micro_batch=4", "optim=adamw"]


class Clock:
    def on_step(self, run: object, record: dict[str, float]) -> None:
        print(f"step {record['step']} at {time.time()}", flush=True)


def timed(model: str, folder: str, steps: int = STEPS, every: int = EVERY) -> tuple[float, float, int]:
    """Seconds for a step with its share of the saves, peak MiB, and the steps that the first save lasted."""
    keys = [*SHAPE, "data.dir=store", "train.precision=fp32", "train.threads=1", "eval.every=0", "eval.max_tokens=256"]
    keys += [f"checkpoint.every={every}", f"train.stop_at={steps}", "+callbacks.clock._target_=bench.bucket.Clock"]
    done = measure(*CODSWORTH, "train", *keys, f"model={model}", f"run.dir={folder}")
    for made in "local", ".buckets":
        shutil.rmtree(made, ignore_errors=True)
    times = list(map(float, re.findall(r"step \d+ at ([\d.]+)", done.output)))[every - 1 :]
    lasted = done.output.partition("Saved")[0].count(" at 1") - every
    return (times[-1] - times[0]) / (len(times) - 1), done.peak / 2**20, lasted


if __name__ == "__main__":
    sys.path.append(str(ROOT / "tests"))
    from buckets import Proxy, Server, slowed

    cores = os.sched_getaffinity(0)
    os.sched_setaffinity(0, {max(cores)})  # A real server takes none of this machine's cores, and ours would take all.
    with scratch(), Server(Path("server").resolve()) as server:
        os.environ.update(server.variables | Proxy(server, slowed(1)).variables)
        os.sched_setaffinity(0, cores)
        measure(*CODSWORTH, "prepare", "data.tokenizer=bytes", "data.dir=store")
        rounds = [(timed("30m", "local"), timed("30m", f"{server.new_bucket()}/run")) for _ in range(5)]
        local, remote = (list(zip(*side)) for side in zip(*rounds))
        print(f"A step takes {ratio(remote[0], local[0])} times as long")
        print(f"A save lasts {spread(remote[2], '.0f')} steps")
        print(f"30m: peak memory {spread(remote[1], '.0f')} MiB, and {spread(local[1], '.0f')} with a local folder")
        peaks = [timed("124m", folder, 5, 2)[1] for folder in (f"{server.new_bucket()}/run", "local")]
        print("124m: peak memory {:.0f} MiB, and {:.0f} with a local folder".format(*peaks))
