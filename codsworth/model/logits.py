"""From a chunk of logits to losses and their gradient, in a form for eager mode and one for the compiler.

The gradient of cross-entropy with respect to the logits is softmax(logits), less 1 at the target.
Shapes: N tokens, V vocabulary.
"""

import torch
from torch import Tensor

CACHED_BYTES = 1 << 20


def logit_gradient(logits: Tensor, targets: Tensor, scale: Tensor | None) -> tuple[Tensor, Tensor]:
    """(N, V) and (N, 1) -> each loss (N, 1), and the gradient times any `scale`, which overwrites the logits."""
    if logits.dtype == torch.float32:
        return _overwrite_with_gradient(logits, targets), logits
    # The softmax needs fp32. A CPU converts a few rows at a time, so that the copy never leaves its cache.
    rows = max(2, CACHED_BYTES // (4 * logits.shape[1])) if logits.is_cpu else len(logits)
    losses = []
    for part, its_targets in zip(logits.split(rows), targets.split(rows)):
        values = part.float()
        losses.append(_overwrite_with_gradient(values, its_targets))
        part.copy_(values if scale is None else values.mul_(scale))
    return torch.cat(losses), logits


def _overwrite_with_gradient(logits: Tensor, targets: Tensor) -> Tensor:
    # -log(chance of the target) could be infinite once that underflows. The likeliest id's chance never does, and
    # the two differ by the gap between their logits.
    gap = logits.amax(-1, keepdim=True) - logits.gather(1, targets)
    chances = torch.softmax(logits, -1, out=logits)
    losses = gap - chances.amax(-1, keepdim=True).log()
    chances.scatter_add_(1, targets, torch.full_like(losses, -1))
    return losses


def fusable_logit_gradient(logits: Tensor, targets: Tensor, scale: Tensor | None) -> tuple[Tensor, Tensor]:
    """As logit_gradient, written so that the compiler makes one kernel of it and no fp32 copy."""
    log_probs = logits.float().log_softmax(-1)
    is_target = torch.arange(logits.shape[1], device=logits.device) == targets
    gradient = log_probs.exp() - is_target.float()
    return -log_probs.gather(1, targets), (gradient if scale is None else gradient * scale).to(logits.dtype)


def target_losses(logits: Tensor, targets: Tensor) -> Tensor:
    """(N, V) and (N,) -> each loss (N,). This may overwrite the logits."""
    values = logits.float()
    return -torch.log_softmax(values, -1, out=values).gather(1, targets[:, None])[:, 0]


def fusable_target_losses(logits: Tensor, targets: Tensor) -> Tensor:
    return logits.float().logsumexp(-1) - logits.gather(1, targets[:, None])[:, 0].float()
