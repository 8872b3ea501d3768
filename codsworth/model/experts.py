"""The loss that keeps a mixture of experts from sending every token to the same few."""

from collections.abc import Sequence

import torch
from torch import Tensor


def balancing_loss(router_logits: Sequence[Tensor], chosen: int, real: Tensor) -> Tensor:
    """The Switch Transformer's loss for each row: every layer's (B*T, E) and the (B, T) real tokens -> (B,).

    An expert's share of the tokens has no gradient, so it weights the mean chance that the router gave that expert.
    transformers takes both over whatever it is given at once, which would make a run depend on its micro-batch. For
    one row at a time, the two agree.
    """
    chances = torch.stack(list(router_logits)).float().softmax(-1)
    chances = chances.view(len(router_logits), *real.shape, -1)  # (layers, B, T, E)
    picked = torch.zeros_like(chances).scatter_(-1, chances.topk(chosen, -1).indices, 1.0)
    weights = (real / real.sum(1, keepdim=True).clamp(min=1))[:, :, None]  # (B, T, 1): a mean over real tokens
    share_of_tokens = (picked * weights).sum(2).mean(0)  # (B, E)
    mean_chance = (chances * weights).sum(2).mean(0)  # (B, E)
    return chances.shape[-1] * (share_of_tokens * mean_chance).sum(1)
