"""The loss that keeps a mixture of experts from sending every token to the same few."""

from collections.abc import Sequence

import torch
from torch import Tensor


def balancing_loss(router_logits: Sequence[Tensor], chosen: int, real: Tensor) -> Tensor:
    """The Switch Transformer's loss for each sequence: every layer's (B*T, E) and the (B, T) real tokens -> (B,).

    An expert's fraction of the tokens has no gradient, so it weights the router's mean probability for that expert.
    transformers takes both over whatever it is given at once, which would make a run depend on its micro-batch. For
    one sequence at a time, the two agree.
    """
    probs = torch.stack(list(router_logits)).float().softmax(-1)
    probs = probs.view(len(router_logits), *real.shape, -1)  # (layers, B, T, E)
    picked = torch.zeros_like(probs).scatter_(-1, probs.topk(chosen, -1).indices, 1.0)
    weights = (real / real.sum(1, keepdim=True).clamp(min=1))[:, :, None]  # (B, T, 1): a mean over real tokens
    token_fraction = (picked * weights).sum(2).mean(0)  # (B, E)
    mean_prob = (probs * weights).sum(2).mean(0)  # (B, E)
    return probs.shape[-1] * (token_fraction * mean_prob).sum(1)
