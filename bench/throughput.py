"""Tokens per second, peak memory and start-up time against the transformers Trainer."""

import argparse
import itertools
import json
import os
import statistics
import sys
from collections import defaultdict

import torch

from bench.common import CODSWORTH, Measured, measure, ratio, scratch, speed, spread, train
from codsworth.config.compose import compose, to_dict
from codsworth.model.flops import flops_per_token
from codsworth.model.transformer import Transformer

CPU = [
    "model=30m",
    "model.vocab_size=50304",
    "train.seq_len=512",
    "train.global_batch=4",
    "optim=adamw",
    "train.precision=fp32",
]


def peer(
    overrides: list[str], micro_batch: int, steps: int, compiled: bool, warmup: int = 1
) -> tuple[float, float, Measured]:
    """Tokens per second, and the seconds until its first step began."""
    config = compose(overrides)
    measured = measure(sys.executable, "-m", "bench.peer", json.dumps([to_dict(config), micro_batch, steps, compiled]))
    times = json.loads(measured.output.rpartition("\ntimes ")[2].splitlines()[0])
    step = statistics.median(after - before for before, after in itertools.pairwise(times[warmup:]))
    return config.train.global_batch * config.train.seq_len / step, times[0] - measured.began, measured


def matmul_rate() -> float:
    code = "from codsworth.cluster.chips import *; print(matmul_rate(torch.device('cpu'), torch.float32, 2048))"
    return float(measure(sys.executable, "-c", code).output)


def on_cpu(rounds: int) -> None:
    with torch.device("meta"):
        flops = flops_per_token(Transformer(compose(CPU).model, 50304), 512)
    best = {
        compiled: max((1, 4) if compiled else (1, 2, 4), key=lambda size: peer(CPU, size, 2, compiled)[0])
        for compiled in (False, True)
    }
    print(f"The Trainer's best micro-batch: {best[False]} eager, {best[True]} compiled")
    rates = defaultdict(list)
    for _ in range(rounds):
        for name, compiled in (("eager", False), ("compiled", True)):
            rates[f"ours {name}"].append(speed(train(3, *CPU, f"train.compile={compiled}")[0]))
            rates[f"Trainer {name}"].append(peer(CPU, best[compiled], 3, compiled)[0])
        rates["matmul"].append(matmul_rate() / flops)
    for name, values in rates.items():
        print(f"{name}: {spread(values, '.0f')} tokens/s")
    for ours, theirs in itertools.product(
        ("ours eager", "ours compiled"), ("Trainer eager", "Trainer compiled", "matmul")
    ):
        print(f"{ours} / {theirs}: {ratio(rates[ours], rates[theirs])}")
    for size in (4, 8):
        shape = [*CPU, f"train.global_batch={size}", f"train.micro_batch={size}"]
        ours, theirs = train(2, *shape)[2].peak, peer(shape, size, 2, False)[2].peak
        print(f"Peak memory at micro-batch {size}: {ours / 2**30:.2f} / {theirs / 2**30:.2f} GiB = {ours / theirs:.2f}")


def on_gpu(rounds: int) -> None:
    """The full recipes' shapes, on a smaller global batch, so that it ends within minutes."""
    for size, seq_len in (("124m", 1024), ("350m", 2048)):
        shape = [
            f"model={size}",
            "model.vocab_size=50304",
            f"train.seq_len={seq_len}",
            "train.global_batch=64",
            "train.precision=bf16",
        ]
        tried = {}
        for micro_batch in (32, 16, 8, 4, 2, 1):  # the two largest that fit
            if len(tried) < 2 and micro_batch * seq_len * 50304 * 16 < torch.cuda.mem_get_info()[0]:
                try:
                    tried[micro_batch] = peer(shape, micro_batch, 4, False)[0]
                except RuntimeError as error:
                    if "out of memory" not in str(error):
                        raise
        best = max(tried, key=tried.__getitem__)
        runs = [(train(10, *shape)[0], peer(shape, best, 8, True, 3)[0]) for _ in range(rounds)]
        ours, compiled = [speed(records, 3) for records, _ in runs], [rate for _, rate in runs]
        print(f"{size}: {spread(ours, ',.0f')} tokens/s with Muon, MFU {runs[-1][0][-1]['mfu']:.1%}")
        print(
            f"  / Trainer eager {ratio(ours, [tried[best]] * rounds)}, "
            f"compiled {ratio(ours, compiled)} (micro-batch {best})",
            flush=True,
        )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--gpu", action="store_true")
    parser.add_argument("--rounds", type=int)
    options = parser.parse_args()
    # One card for both, or the Trainer would spread over all that it sees.
    os.environ["CUDA_VISIBLE_DEVICES"] = os.environ.get("CUDA_VISIBLE_DEVICES", "0").split(",")[0] * options.gpu
    if options.gpu and not torch.cuda.is_available():
        sys.exit("torch sees no CUDA device. Use `make bench` on a CPU.")
    with scratch():
        measure(*CODSWORTH, "prepare", "data.dir=store", "data.tokenizer=bytes")
        on_gpu(options.rounds or 1) if options.gpu else on_cpu(options.rounds or 5)
