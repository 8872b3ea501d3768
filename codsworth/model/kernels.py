"""The fastest way to attend and to normalise on each device. Nothing here is a choice of architecture.

The model file in a checkpoint of format 1 imports `attend` and `rms_norm`, so both keep their names and arguments.
"""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

SHORT_SEQUENCE = 256  # tokens. Up to here, keeping the attention weights costs little memory.


def attend(q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None, dropout: float) -> Tensor:
    """Causal attention over (B, T, H, K); k and v may have fewer heads.

    The mask is None, or (B, 1, T, T) and true where a query may see a key, or the int32 offsets at which documents
    start when the sequences are laid end to end. Sampling passes its KV cache as the mask, which attends by itself.
    """
    if callable(mask):
        return mask(q, k, v)
    groups = q.shape[2] // k.shape[2]
    if mask is not None and mask.ndim == 1:
        from torch.nn.attention.varlen import varlen_attn

        k = k.repeat_interleave(groups, 2)
        v = v.repeat_interleave(groups, 2)
        flat = [x.to(v.dtype).flatten(0, 1) for x in (q, k, v)]
        out: Any = varlen_attn(flat[0], flat[1], flat[2], mask, mask, q.shape[1], q.shape[1], window_size=(-1, 0))
        return out.view(q.shape)
    # In bf16, the backward pass of the CPU's fused kernel takes most of a small model's step.
    is_short = q.is_cpu and v.dtype == torch.bfloat16 and q.shape[1] <= SHORT_SEQUENCE
    unfused = is_short and mask is None and not dropout and not torch.compiler.is_compiling()
    if groups > 1 and (unfused or (q.is_cuda and (mask is not None or v.dtype != torch.bfloat16))):
        # Plain matmuls share no heads. A GPU's kernels do only if it is recent and there is no mask, and torch would
        # else store every weight.
        k = k.repeat_interleave(groups, 2)
        v = v.repeat_interleave(groups, 2)
        groups = 1
    q = q.transpose(1, 2)
    k = k.transpose(1, 2)
    v = v.transpose(1, 2)
    if unfused:
        future = v.new_full((q.shape[2], q.shape[2]), -torch.inf).triu_(1)
        return ((q * q.shape[3] ** -0.5 @ k.mT).add_(future).softmax(-1) @ v).transpose(1, 2)
    out = F.scaled_dot_product_attention(q, k, v, mask, dropout, is_causal=mask is None, enable_gqa=groups > 1)
    return out.transpose(1, 2)


def document_mask(positions: Tensor) -> Tensor:
    """(B, T) positions within documents -> (B, 1, T, T): a token sees as far back as its position reaches."""
    index = torch.arange(positions.shape[1], device=positions.device)
    return ((index <= index[:, None]) & (index >= (index - positions)[:, :, None]))[:, None]


def rms_norm(x: Tensor, weight: Tensor, eps: float) -> Tensor:
    """Computed in fp32, and returned in the input's type."""
    if x.is_cpu and not torch.compiler.is_compiling():
        return _EagerRMSNorm.apply(x, weight, eps)
    return F.rms_norm(x.float(), weight.shape, weight.float(), eps).to(x.dtype)


def residual_dtype(embedded: Tensor) -> torch.dtype:
    """The residual stream's type. bf16 halves what every norm and sum must move; fp16 would risk an overflow."""
    device = embedded.device.type
    in_bf16 = torch.is_autocast_enabled(device) and torch.get_autocast_dtype(device) == torch.bfloat16
    return torch.bfloat16 if in_bf16 else embedded.dtype


class _EagerRMSNorm(torch.autograd.Function):
    """On CPU, torch's own keeps two fp32 tensors for the backward pass. This keeps only its input."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, eps: float) -> Tensor:
        length = torch.linalg.vector_norm(x, dim=-1, keepdim=True, dtype=torch.float32)
        scale = torch.full_like(length, eps).addcmul_(length, length, value=1 / x.shape[-1]).rsqrt_()
        ctx.save_for_backward(x, scale, weight)
        return (x * scale).mul_(weight).to(x.dtype)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, Tensor, None]:
        x, scale, weight = ctx.saved_tensors
        x = x.float()
        grad = grad.float().contiguous()
        weight = weight.float()
        # LayerNorm has a fused kernel. With a mean of zero it differs only in centring the gradient, which is undone.
        grad_x, grad_weight, _ = torch.ops.aten.native_layer_norm_backward(
            grad, x, weight.shape, torch.zeros_like(scale), scale, weight, None, [True, True, False]
        )
        return grad_x.addcmul_((grad @ weight)[..., None], scale, value=1 / len(weight)), grad_weight, None
