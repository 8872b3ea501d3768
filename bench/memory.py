"""The tuner: predicted against measured peak memory, its choice against other plans, and training under real caps."""

import sys
from collections import defaultdict

from bench.common import CODSWORTH, measure, ratio, scratch, speed, torchrun, train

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
            _, plan, measured = train(2, *COMMON, *shape)
            found.append(
                f"context {seq_len}: {plan['predicted_peak_bytes'] / measured.peak:.2f} of "
                f"{measured.peak / 2**30:.2f} GiB"
            )
        print(f"Predicted / measured, {size} {'compiled' if compiled else 'eager'}: {', '.join(found)}", flush=True)


def plans() -> None:
    others = [
        "train.micro_batch=1",
        "train.micro_batch=2",
        "train.micro_batch=8",
        "train.loss_chunk=128",
        "train.loss_chunk=2048",
    ]
    others.append("train.activation_checkpointing=true")
    rates = defaultdict(list)
    for _ in range(5):
        for choice in ("train.micro_batch=auto", *others):
            rates[choice].append(speed(train(2, *SMALL, "optim=adamw", "train.global_batch=8", choice)[0]))
    for choice in others:
        print(
            f"Speed of {choice} / the chosen plan: {ratio(rates[choice], rates['train.micro_batch=auto'])}", flush=True
        )


def caps() -> None:
    """Each cap both as a real limit and as train.memory_limit."""
    first = None
    for ranks in (1, 2):
        for gib in (1.5, 2, 3, 6):
            launcher = ["prlimit", f"--data={int(gib * 2**30)}", *(torchrun(2) if ranks > 1 else [sys.executable])]
            records, plan, measured = train(
                2, *SMALL, "train.global_batch=32", f"train.memory_limit={gib}GiB", launcher=launcher
            )
            first = first or records
            same = all(one["batch_hash"] == other["batch_hash"] for one, other in zip(first, records))
            gap = max(abs(one["loss"] - other["loss"]) for one, other in zip(first, records))
            print(
                f"{gib} GiB, {ranks} ranks: micro-batch {plan['micro_batch']}, peak {measured.peak / 2**30:.2f} GiB, "
                f"same batches {same}, loss gap {gap:.1e}",
                flush=True,
            )


def large() -> None:
    shape = [*COMMON, "model=350m", "train.seq_len=2048", "train.global_batch=2"]
    records, plan, measured = train(2, *shape, launcher=["prlimit", f"--data={10 * 2**30}", sys.executable])
    print(
        f"350m under 10 GiB: {len(records)} steps, {plan['activation_checkpointing']} blocks recomputed, "
        f"peak {measured.peak / 2**30:.2f} GiB"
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
