"""The tuner: predicted against measured peak memory, its choice against other plans, and training under real caps."""

import sys
import time
from collections import defaultdict
from dataclasses import replace

import torch

from bench.common import CODSWORTH, measure, ratio, scratch, spread, torchrun, train
from codsworth.cluster.memory import steady_allocator
from codsworth.config.compose import compose
from codsworth.model.loss import Objective
from codsworth.model.transformer import Transformer
from codsworth.training.execution import Execution, accelerate
from codsworth.training.plan import Plan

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
    """Eight rows forward and backward under each plan, in one process."""
    chosen = Plan(
        **{
            key: value
            for key, value in train(1, *SMALL, "optim=adamw", "train.global_batch=8")[1].items()
            if key in Plan.__annotations__
        }
    )
    others = [replace(chosen, micro_batch=size) for size in (1, 8)] + [
        replace(chosen, loss_chunk=size) for size in (128, 2048)
    ]
    steady_allocator()
    rows, rates = torch.randint(50304, (8, 512)), defaultdict(list)
    for _ in range(5):
        for plan in (chosen, *others):
            objective = Objective(Transformer(compose(SMALL).model, 50304), plan.loss_chunk)
            accelerate(objective, Execution(torch.device("cpu"), torch.float32), plan.activation_checkpointing)
            began = time.perf_counter()
            for micro_batch in rows.split(plan.micro_batch):
                objective(micro_batch, micro_batch).backward()
            rates[plan].append(rows.numel() / (time.perf_counter() - began))
    print(f"Chosen: {chosen}, {spread(rates[chosen], '.0f')} tokens/s")
    for plan in others:
        print(f"Speed of {plan} / the chosen plan: {ratio(rates[plan], rates[chosen])}", flush=True)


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
