"""`codsworth` with another answer to a question that only a GPU can settle.

Usage: python -m bench.alternatives NAME bench OVERRIDES
"""

import os
import sys

import torch
import torch._functorch.config
import torch.nn.functional as F
from torch import Tensor, nn

from codsworth.cli import main
from codsworth.model import transformer
from codsworth.model.kernels import attend
from codsworth.model.transformer import rotate
from codsworth.tuning import plan


def _in_one_product(x: Tensor, *layers: nn.Linear) -> tuple[Tensor, ...]:
    joined = F.linear(x, torch.cat([layer.weight for layer in layers]))
    return joined.split([layer.out_features for layer in layers], -1)


def fused_products() -> None:
    def attention(self: transformer.Attention, x: Tensor, cos: Tensor, sin: Tensor, mask: Tensor | None) -> Tensor:
        parts = _in_one_product(x, self.q_proj, self.k_proj, self.v_proj)
        q, k, v = (part.unflatten(-1, (-1, self.head_dim)) for part in parts)
        q, k = rotate(self.q_norm(q), cos, sin), rotate(self.k_norm(k), cos, sin)
        return self.o_proj(attend(q, k, v, mask, 0.0).flatten(2))

    def mlp(self: transformer.MLP, x: Tensor) -> Tensor:
        gate, up = _in_one_product(x, self.gate_proj, self.up_proj)
        return self.down_proj(F.silu(gate) * up)

    transformer.Attention.forward, transformer.MLP.forward = attention, mlp


def flash_attention() -> None:
    """In place of cuDNN's. The cache of traced graphs does not know of this switch, and would return the old one."""
    os.environ["TORCHINDUCTOR_AUTOGRAD_CACHE"] = "0"
    torch._functorch.config.enable_autograd_cache = False
    torch.backends.cuda.enable_cudnn_sdp(False)


def unchunked_loss() -> None:
    plan.CPU_SIZES, plan.GPU_SIZES = (one._replace(loss_chunks=(10**6,)) for one in (plan.CPU_SIZES, plan.GPU_SIZES))


ALTERNATIVES = {change.__name__: change for change in (unchunked_loss, flash_attention, fused_products)}

if __name__ == "__main__":
    ALTERNATIVES[sys.argv[1]]()
    main(sys.argv[2:])
