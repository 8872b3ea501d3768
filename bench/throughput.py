"""On CPU: tokens per second in each precision, and speed and memory against the transformers Trainer."""

import argparse
import itertools
import json
import os
import statistics
import sys
from collections import defaultdict

from bench.common import CODSWORTH, Measured, bench, measure, ratio, scratch, spread
from bench.configs import compose
from codsworth.config.keys import to_dict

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
    code = "import torch; from codsworth.tuning import hardware; "
    code += "print(hardware.matmul_rate(torch.device('cpu'), torch.float32))"
    return float(measure(sys.executable, "-c", code).output)


def precisions(rounds: int) -> None:
    """`auto` is whichever of the two this CPU chooses."""
    rates = defaultdict(list)
    for _ in range(rounds):
        for precision in ("fp32", "bf16", "auto"):
            figures = bench(*CPU, f"train.precision={precision}")
            rates[precision].append(figures["tokens_per_s"])
    print(f"{figures['hardware']['device']}: auto is {figures['hardware']['precision']}")
    print(", ".join(f"{name} {spread(values, '.0f')}" for name, values in rates.items()), "tokens/s")
    faster = max(rates["fp32"], rates["bf16"], key=statistics.median)
    print(f"auto / the faster: {ratio(rates['auto'], faster)}; bf16 / fp32: {ratio(rates['bf16'], rates['fp32'])}")


def against_trainer(rounds: int, compiled: bool) -> None:
    tried = {size: peer(CPU, size, 2, compiled) for size in ((1, 4) if compiled else (1, 2, 4))}
    best = max(tried, key=lambda size: tried[size][0])
    ours, theirs, matmul = [], [], []
    for _ in range(rounds):
        figures = bench(*CPU, f"train.compile={compiled}")
        ours.append(figures["tokens_per_s"])
        theirs.append(peer(CPU, best, 3, compiled)[0])
        matmul.append(matmul_rate() / figures["flops_per_token"])
    print(f"{'Compiled' if compiled else 'Eager'}: ours {spread(ours, '.0f')} tokens/s")
    print(f"  / the Trainer's at its best micro-batch of {best}: {ratio(ours, theirs)}")
    print(f"  / the matmul rate: {ratio(ours, matmul)}")
    own, other = bench(*CPU, f"train.compile={compiled}", "train.micro_batch=4")["peak_bytes"], tried[4][2].peak
    print(
        f"  peak memory at micro-batch 4: {own / 2**30:.2f} / {other / 2**30:.2f} GiB = {own / other:.2f}", flush=True
    )


if __name__ == "__main__":
    parts = {
        "precision": precisions,
        "eager": lambda rounds: against_trainer(rounds, False),
        "compiled": lambda rounds: against_trainer(rounds, True),
    }
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", help=f"any of {', '.join(parts)} (default: all)")
    parser.add_argument("--rounds", type=int, default=5)
    options = parser.parse_args()
    os.environ["CUDA_VISIBLE_DEVICES"] = ""
    with scratch():
        measure(*CODSWORTH, "prepare", "data.dir=store", "data.tokenizer=bytes")
        for name in options.parts or parts:
            parts[name](options.rounds)
