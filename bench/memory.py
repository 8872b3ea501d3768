"""The tuner: predicted against measured peak memory, its choice against other plans, and training under real caps."""

import statistics
import sys
import time
from collections import defaultdict
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from loguru import logger

from bench.common import CODSWORTH, measure, ratio, scratch, spread, torchrun, train
from codsworth import connect
from codsworth.cluster.memory import steady_allocator
from codsworth.config.compose import compose
from codsworth.data.batches import Batch
from codsworth.model.loss import Objective
from codsworth.model.transformer import Transformer
from codsworth.training.execution import Execution
from codsworth.training.optimizers import create_optimizers
from codsworth.training.step import Trainer
from codsworth.tuning.tuner import describe, tune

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
    """A step of eight rows under the chosen plan and its neighbours, in one process."""
    steady_allocator()
    config = compose([*SMALL, "optim=adamw", "train.global_batch=8"])
    rows = torch.randint(50304, (2 * 8 * 512,))
    with connect(device="cpu") as world:
        execution = Execution(world.device, torch.float32)

        def fresh() -> tuple[Objective, list[Any]]:
            objective = Objective(Transformer(config.model, 50304), 1)
            return objective, create_optimizers(objective.model, config, execution.dtype, world)

        logger.remove()
        probed, began = fresh(), time.perf_counter()
        chosen = tune(*probed, execution, config, world, Path("plan.json")).plan
        tuning = time.perf_counter() - began
        others = [replace(chosen, micro_batch=size, accumulation=8 // size) for size in (1, 4, 8)]
        others += [replace(chosen, loss_chunk=size) for size in (128, 1024)]
        others += [replace(chosen, activation_checkpointing=3)]
        trainers = {plan: Trainer(*fresh(), execution, plan, config, world) for plan in (chosen, *others)}
        rates = defaultdict(list)
        for step in range(6):
            for plan, trainer in trainers.items():
                batch = Batch(rows, [[[plan.micro_batch, 512]] * 2] * plan.accumulation, 8 * 512, 0)
                rates[plan].append(trainer.step(step, iter([batch]), 0.01)["tokens_per_s"])
    ours = rates[chosen][1:]
    print(f"Chosen: {describe(chosen)}: {spread(ours, '.0f')} tokens/s")
    print(f"Tuning took {tuning:.2f} s, or {tuning * statistics.median(ours) / (8 * 512):.2f} steps")
    for plan in others:
        print(f"Relative speed of {describe(plan)}: {ratio(rates[plan][1:], ours)}", flush=True)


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
