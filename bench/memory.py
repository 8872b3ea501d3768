"""The tuner: predicted against measured peak memory, its choice against other plans, and training under real caps."""

import json
import sys
import tempfile
from pathlib import Path
from typing import Any

from bench.common import CODSWORTH, bench, measure, scratch, torchrun
from bench.steps import compare

COMMON = ["model.vocab_size=50304", "train.precision=fp32", "train.compile=false"]
SMALL = [*COMMON, "model=30m", "train.seq_len=512"]


def predictions(compiled: bool) -> None:
    for size in ("tiny", "30m", "124m"):
        found = []
        for seq_len in (128, 512, 1024):
            shape = [
                f"model={size}",
                f"train.seq_len={seq_len}",
                "train.global_batch=2",
                "optim=adamw",
                f"train.compile={compiled}",
            ]
            figures = bench(*COMMON, *shape, "bench.steps=1")
            share = figures["predicted_bytes"] / figures["peak_bytes"]
            found.append(f"context {seq_len}: {share:.2f} of {figures['peak_bytes'] / 2**30:.2f} GiB")
        print(f"Predicted / measured, {size} {'compiled' if compiled else 'eager'}: {', '.join(found)}", flush=True)


def plans() -> None:
    """A step of eight rows under the chosen plan and its neighbours, in one process."""
    keys = [f"train.micro_batch={size}" for size in (1, 4, 8)] + [f"train.loss_chunk={size}" for size in (128, 1024)]
    keys.append("train.activation_checkpointing=3")
    print("Speed relative to the chosen plan")
    compare([*SMALL, "optim=adamw", "train.global_batch=8"], {key: [key] for key in keys}, 5)


def train(*overrides: str, launcher: list[str]) -> tuple[list[dict[str, Any]], dict[str, Any], int]:
    """The metrics, plan and peak memory of the first two steps of a real run."""
    with tempfile.TemporaryDirectory(dir=".") as folder:
        keys = ["data.dir=store", "eval.every=0", "train.stop_at=2", f"run.dir={folder}"]
        peak = measure(*launcher, "-m", "codsworth", "train", *keys, *overrides).peak
        records = [json.loads(line) for line in Path(folder, "metrics.jsonl").read_text().splitlines()]
        return records, json.loads(Path(folder, "plan.json").read_text()), peak


def caps() -> None:
    """Each cap both as a real limit and as train.memory_limit."""
    first = None
    for ranks in (1, 2):
        for gib in (1.5, 2, 3, 6):
            launcher = ["prlimit", f"--data={int(gib * 2**30)}", *(torchrun(2) if ranks > 1 else [sys.executable])]
            records, plan, peak = train(
                *SMALL, "train.global_batch=32", f"train.memory_limit={gib}GiB", launcher=launcher
            )
            first = first or records
            same = all(one["batch_hash"] == other["batch_hash"] for one, other in zip(first, records))
            gap = max(abs(one["loss"] - other["loss"]) for one, other in zip(first, records))
            print(
                f"{gib} GiB, {ranks} ranks: micro-batch {plan['micro_batch']}, peak {peak / 2**30:.2f} GiB, "
                f"same batches {same}, loss gap {gap:.1e}",
                flush=True,
            )


def large() -> None:
    shape = [*COMMON, "model=350m", "train.seq_len=2048", "train.global_batch=2"]
    records, plan, peak = train(*shape, launcher=["prlimit", f"--data={10 * 2**30}", sys.executable])
    print(
        f"350m under 10 GiB: {len(records)} steps, {plan['activation_checkpointing']} blocks checkpointed, "
        f"peak {peak / 2**30:.2f} GiB"
    )


if __name__ == "__main__":
    parts = {
        "eager": lambda: predictions(False),
        "compiled": lambda: predictions(True),
        "plans": plans,
        "caps": caps,
        "large": large,
    }
    with scratch():
        measure(*CODSWORTH, "prepare", "data.dir=store", "data.tokenizer=bytes")
        for name in sys.argv[1:] or parts:
            parts[name]()
