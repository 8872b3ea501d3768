"""The fastest way to attend and to normalise on each device. Nothing here is a choice of architecture."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor


def attend(q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None, dropout: float) -> Tensor:
    """Causal attention over (B, T, H, K); k and v may have fewer heads.

    The mask is None, or (B, 1, T, T) and true where a query may see a key, or the int32 offsets at which documents
    start when the rows are laid end to end.
    """
    groups = q.shape[2] // k.shape[2]
    if mask is not None and mask.ndim == 1:
        from torch.nn.attention.varlen import varlen_attn

        k, v = k.repeat_interleave(groups, 2), v.repeat_interleave(groups, 2)
        flat = [x.to(v.dtype).flatten(0, 1) for x in (q, k, v)]
        out: Any = varlen_attn(flat[0], flat[1], flat[2], mask, mask, q.shape[1], q.shape[1], window_size=(-1, 0))
        return out.view(q.shape)
    q, k, v = q.transpose(1, 2), k.transpose(1, 2), v.transpose(1, 2)
    out = F.scaled_dot_product_attention(q, k, v, mask, dropout, is_causal=mask is None, enable_gqa=groups > 1)
    return out.transpose(1, 2)


def document_mask(positions: Tensor) -> Tensor:
    """(B, T) positions within documents -> (B, 1, T, T): a token sees as far back as its position reaches."""
    index = torch.arange(positions.shape[1], device=positions.device)
    return ((index <= index[:, None]) & (index >= (index - positions)[:, :, None]))[:, None]


def rms_norm(x: Tensor, weight: Tensor, eps: float) -> Tensor:
    """In fp32, whatever the input."""
    if x.device.type == "cpu" and not torch.compiler.is_compiling():
        return _EagerRMSNorm.apply(x.float(), weight, eps)
    return F.rms_norm(x.float(), weight.shape, weight, eps)


class _EagerRMSNorm(torch.autograd.Function):
    """On CPU, torch composes the norm of single operations. This makes fewer passes and keeps one tensor, not two."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, eps: float) -> Tensor:
        scale = torch.linalg.vector_norm(x, dim=-1, keepdim=True).square_().div_(x.shape[-1]).add_(eps).rsqrt_()
        unit = x * scale
        ctx.save_for_backward(unit, scale, weight)
        return unit * weight

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, Tensor, None]:
        unit, scale, weight = ctx.saved_tensors
        product = (grad * unit).reshape(-1, len(weight))
        along = (product @ weight).view_as(scale)  # the gradient's component along the input, which the norm removes
        grad_x = (grad * weight).addcmul_(unit, along, value=-1 / len(weight)).mul_(scale)
        return grad_x, product.sum(0), None
