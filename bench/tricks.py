"""The speed of a CPU step without each of our own kernels. One that gains nothing clear should go."""

from collections.abc import Iterator
from contextlib import contextmanager
from unittest.mock import patch

import torch.nn.functional as F

from bench.steps import compare
from bench.throughput import CPU
from codsworth.model import kernels, transformer
from codsworth.training.step import Trainer


@contextmanager
def torchs_norm(_: Trainer) -> Iterator[None]:
    with patch.object(transformer, "rms_norm", lambda x, weight, eps: F.rms_norm(x, weight.shape, weight, eps)):
        yield


@contextmanager
def torchs_attention(_: Trainer) -> Iterator[None]:
    with patch.object(kernels, "SHORT_CONTEXT", 0):
        yield


if __name__ == "__main__":
    print("30m")
    compare([*CPU, "train.global_batch=2"], {"torch's norm": torchs_norm}, 15)
    print("shakespeare")
    small = ["+experiment=shakespeare", "train.precision=fp32"]
    compare(small, {"torch's norm": torchs_norm, "torch's attention": torchs_attention}, 60)
