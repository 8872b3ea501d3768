"""The speed of a CPU step without each of our own kernels and shortcuts. One that gains nothing clear should go."""

from collections.abc import Iterator
from contextlib import contextmanager
from unittest.mock import patch

import torch.nn.functional as F

from bench.steps import compare
from bench.throughput import CPU
from codsworth.model import transformer
from codsworth.training.trainer import Trainer


@contextmanager
def dense_embedding(trainer: Trainer) -> Iterator[None]:
    with patch.object(trainer.model.loaded.model.model.embed_tokens, "sparse", False):
        yield


@contextmanager
def fresh_logits(trainer: Trainer) -> Iterator[None]:
    with patch.object(trainer.model.module, "_logits_buffer", lambda tokens, head: head.new_empty(tokens, len(head))):
        yield


@contextmanager
def torchs_norm(_: Trainer) -> Iterator[None]:
    with patch.object(transformer, "rms_norm", lambda x, weight, eps: F.rms_norm(x, weight.shape, weight, eps)):
        yield


if __name__ == "__main__":
    print("30m")
    compare(
        [*CPU, "train.global_batch=2"],
        {"dense embedding gradient": dense_embedding, "fresh logits": fresh_logits, "torch's norm": torchs_norm},
        15,
    )
    print("shakespeare")
    small = ["+experiment=shakespeare", "train.precision=fp32"]
    compare(small, {"torch's norm": torchs_norm}, 60)
