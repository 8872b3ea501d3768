"""How long a save of the 350M model holds up training, against a bare copy of the same tensors just before it."""

import time

from loguru import logger
from torch import Tensor

from bench.common import scratch
from codsworth import train
from codsworth.training.checkpointer import Checkpointer

SHAPE = ["model=350m", "model.vocab_size=50304", "optim=adamw", "train.seq_len=16", "train.global_batch=1"]
save = Checkpointer.save


def timed_save(saver: Checkpointer, step: int, wait: bool, prune: bool) -> None:
    state = saver._loaded.state_dict() | dict(saver._parts["optimizer"].state_dict())
    tensors = [value for value in state.values() if isinstance(value, Tensor)]
    times = [time.perf_counter()]
    for _ in range(2):  # The first copy also pays for pages that the machine has never touched.
        [tensor.clone() for tensor in tensors]
        times.append(time.perf_counter())
    save(saver, step, wait, prune)
    held, copy = time.perf_counter() - times[2], times[2] - times[1]
    saver.wait()
    print(
        f"Held up {held:.2f} s; bare copy {copy:.2f} s (the first {times[1] - times[0]:.2f} s); ratio {held / copy:.2f}"
    )
    print(f"Written {time.perf_counter() - times[2] - held:.1f} s later")
    raise SystemExit


if __name__ == "__main__":
    logger.remove()
    Checkpointer.save = timed_save
    with scratch():
        train([*SHAPE, "data.tokenizer=bytes", "eval.every=0", "checkpoint.every=1"])
