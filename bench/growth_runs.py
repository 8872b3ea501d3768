"""What it costs to resume, draw, inspect and compare a long run, and one that is ten times as long.

Usage: python -m bench.growth_runs [STEPS]. The runs are made up: one real step, whose record is repeated with noise and
whose checkpoint is renumbered. Fails if a command needs more than twice the memory or twelve times the time.
"""

import json
import random
import resource
import shutil
import sys
from pathlib import Path

from bench.common import CODSWORTH, measure, scratch
from codsworth.files import digest, read_json, write_json

TINY = [
    *("model.layers=1", "model.width=32", "model.ffn=64", "train.seq_len=32", "train.global_batch=4"),
    *("train.compile=false", "train.steps=10000000", "eval.max_tokens=1000", "data.dir=store"),
]


def make_run(folder: Path, steps: int) -> None:
    measure(*CODSWORTH, "train", *TINY, "train.stop_at=1", f"run.dir={folder}")
    scored = json.loads((folder / "metrics.jsonl").read_text())
    plain = {name: value for name, value in scored.items() if not name.startswith("val_")}
    draw = random.Random(0)
    with (folder / "metrics.jsonl").open("w") as file:
        for step in range(1, steps + 1):
            noise = {"step": step, "loss": 2 + draw.random(), "grad_norm": draw.random()}
            file.write(json.dumps((plain if step % 100 else scored) | noise) + "\n")

    checkpoint = (folder / "checkpoints/step_00000001").rename(folder / f"checkpoints/step_{steps:08d}")
    (folder / "checkpoints/latest").unlink()
    state = read_json(checkpoint / "state.json") | {"step": steps}
    del state["checksum"]
    write_json(checkpoint / "state.json", state | {"checksum": digest(state)})


def cost(*argv: object, says: str) -> tuple[float, float]:
    """CPU seconds and peak MB."""
    before = resource.getrusage(resource.RUSAGE_CHILDREN)
    measured = measure(*CODSWORTH, *argv)
    after = resource.getrusage(resource.RUSAGE_CHILDREN)
    assert says in measured.output, measured.output
    return after.ru_utime + after.ru_stime - before.ru_utime - before.ru_stime, measured.peak / 1e6


def costs(steps: int) -> dict[str, tuple[float, float]]:
    run, twin = Path(f"run-{steps}"), Path(f"twin-{steps}")
    make_run(run, steps)
    shutil.copytree(run, twin, symlinks=True)  # The worst case for compare, which then never finds a difference.
    return {
        "report": cost("report", run, says="Wrote"),
        "inspect": cost("inspect", run, says=f"step {steps} of"),
        "compare": cost("compare", run, twin, says="the same at every shared step"),
        "resume": cost("train", *TINY, f"train.stop_at={steps + 1}", f"run.dir={run}", says=f"step {steps + 1}/"),
    }


if __name__ == "__main__":
    steps = int(sys.argv[1]) if sys.argv[1:] else 50_000
    with scratch():
        measure(*CODSWORTH, "prepare", "data.dir=store", "data.tokenizer=bytes", "data.max_tokens=1e6")
        usual, long = costs(steps), costs(10 * steps)
    print(f"CPU seconds and peak MB at {steps:,} and {10 * steps:,} steps:")
    grew_too_fast = []
    for name in usual:
        (seconds, peak), (long_seconds, long_peak) = usual[name], long[name]
        print(
            f"{name:<8} {seconds:5.1f} s {peak:5.0f} MB   {long_seconds:5.1f} s {long_peak:5.0f} MB   "
            f"time x {long_seconds / seconds:.1f}, memory x {long_peak / peak:.2f}"
        )
        if long_seconds > 12 * seconds or long_peak > 2 * peak:
            grew_too_fast.append(name)
    sys.exit(f"These grow too fast: {', '.join(grew_too_fast)}" if grew_too_fast else 0)
