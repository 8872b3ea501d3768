"""How much a model is, and how much work a token is."""

from typing import Any

from torch import nn


def parameter_count(model: nn.Module) -> int:
    return sum(parameter.numel() for parameter in model.parameters())


def hidden_matrices(model: Any) -> list[nn.Parameter]:
    """Every matrix but embeddings and the head."""
    outer = {module.weight for module in model.modules() if isinstance(module, nn.Embedding)} | {model.lm_head.weight}
    return [parameter for parameter in model.parameters() if parameter.ndim == 2 and parameter not in outer]


def flops_per_token(model: Any, context: int) -> int:
    """Forward and backward. Attention is counted in full, not halved for being causal, as MFU usually is."""
    head = model.lm_head.weight
    matmul = sum(matrix.numel() for matrix in hidden_matrices(model)) + head.numel()
    return 6 * matmul + 12 * len(model.blocks) * head.shape[1] * context
