"""train.precision=fp8: the blocks' large matmuls take 8-bit inputs, through torchao. All else is as in bf16.

Each tensor gets one scale, from its own largest value, just before its matmul. So there is no state to save. Weights
and activations become e4m3, and gradients e5m2, which has the wider range.
"""

from functools import cache
from typing import Any

from loguru import logger
from torch import Tensor, nn

from codsworth.errors import UserError, require
from codsworth.model.interface import LanguageModel
from codsworth.tuning.hardware import ComputeMode

# Weights in a matrix. On a smaller one, scaling and casting probably cost a GPU more than the matmul saves.
SMALLEST_ON_GPU = 2**21


def convert_to_fp8(model: LanguageModel, mode: ComputeMode) -> None:
    """The new layers hold the same parameters under the same names, so checkpoints do not change."""
    smallest = SMALLEST_ON_GPU if mode.gpu else 0  # A CPU only emulates fp8, for its numerics.
    linear = [one for block in model.get_blocks() for one in block.modules() if type(one) is nn.Linear]
    aligned = [one for one in linear if one.in_features % 16 == one.out_features % 16 == 0]
    if not (chosen := {one for one in aligned if one.weight.numel() >= smallest}):
        raise UserError(
            "train.precision=fp8 would change nothing: it needs an nn.Linear in the blocks with sizes that are "
            f"multiples of 16, and on a GPU with {SMALLEST_ON_GPU:,} weights or more. Use train.precision=bf16."
        )
    logger.info(f"fp8 covers {len(chosen)} of the blocks' {len(linear)} linear layers.")
    float8 = require("torchao.float8", "fp8", "train.precision=fp8")
    # A weight's gradient sums over the tokens, and CUDA wants their count to be a multiple of 16 too.
    config = float8.Float8LinearConfig(pad_inner_dim=True, emulate=not mode.gpu)
    for block in model.get_blocks():
        float8.convert_to_float8_training(block, module_filter_fn=lambda layer, _: layer in chosen, config=config)
        for layer in block.modules():
            if getattr(layer, "config", None) is config:
                layer.__class__ = _only_in_training(type(layer))  # type: ignore[arg-type]


@cache
def _only_in_training(kind: Any) -> type[nn.Module]:
    """Evaluation stays in bf16, so that a score is that of the weights, whatever shares their batch."""

    def forward(layer: nn.Linear, x: Tensor) -> Tensor:
        return kind.forward(layer, x) if layer.training else nn.Linear.forward(layer, x)

    return type(kind.__name__, (kind,), {"forward": forward, "is_fp8": True})
