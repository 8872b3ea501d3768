"""How long a save of the 350M model holds up training, against a bare copy of as many bytes."""

import re
import time
from pathlib import Path

import torch

from bench.common import CODSWORTH, measure, scratch
from codsworth.cluster.memory import steady_allocator

if __name__ == "__main__":
    steady_allocator()
    with scratch():
        shape = ["model=350m", "model.vocab_size=50304", "optim=adamw", "train.seq_len=64", "train.global_batch=1"]
        measure(
            *CODSWORTH,
            "train",
            *shape,
            "data.tokenizer=bytes",
            "eval.every=0",
            "train.stop_at=2",
            "checkpoint.every=1",
            "run.dir=run",
        )
        log = Path("run/logs/rank0.log").read_text()
        held, written = (
            float(re.findall(pattern, log)[0]) for pattern in (r"training for ([\d.]+) s", r"Saved .* in ([\d.]+) s")
        )
        size = sum(file.stat().st_size for file in Path("run/checkpoints/latest").glob("*.safetensors"))
    state = torch.ones(size // 4)
    began = time.perf_counter()
    state.clone()
    copy = time.perf_counter() - began
    print(
        f"{size / 2**30:.1f} GiB: held up {held:.2f} s, bare copy {copy:.2f} s, ratio {held / copy:.2f}; "
        f"written in {written:.1f} s behind"
    )
