"""What `model.init=scaled` and `primed` change in freshly drawn weights. The maths of the model stays as it is.

A sharded run has a matrix whole only until the next one is touched. After that, a row may depend only on itself.
"""

from typing import Any

import torch
from torch import nn

from codsworth.config.schema import ModelConfig

STRENGTH = 0.5  # of a wire. Results are level from 0.4 to 1.
# The share of the draw that stays under the wires. With none, some gradients are only rounding errors, which the
# optimizers would scale up to whole steps, so that the result would depend on the layout.
TRACE = 0.1


@torch.no_grad()
def scale(blocks: list[Any], last_gain: nn.Parameter, config: ModelConfig) -> None:
    """Start so that all the blocks together add as much to the stream at any depth."""
    for block in blocks:
        block.mlp.down_proj.weight.mul_(config.layers**-0.5)
        # The output projection undoes that of the values. So attention copies from the start, and need not learn to.
        values = nn.init.normal_(block.self_attn.v_proj.weight, std=config.init_scale * config.width**-0.5)
        by_head = values.view(config.kv_heads, -1, config.width).repeat_interleave(config.heads // config.kv_heads, 0)
        block.self_attn.o_proj.weight.copy_(min(1, 3 / config.layers) * by_head.flatten(0, 1).T)
    # A narrow model would otherwise spend many steps on growing its logits.
    last_gain.fill_(max(1, 19 * config.width**-0.5))


@torch.no_grad()
def prime(blocks: list[Any], embedding: nn.Parameter, config: ModelConfig) -> None:
    """Wire the first head of the first two blocks into an induction circuit: after "A B ... A" it predicts B.

    Training finds this circuit too, but late, because neither half is of use without the other.
    """
    if len(blocks) < 2:
        return
    first, second, size = blocks[0].self_attn, blocks[1].self_attn, config.head_dim
    # A token's first channels identify it. As many after those will identify the token before it.
    channels = min(size, config.width // 3)
    own, previous = (STRENGTH * torch.eye(2 * channels, config.width)).view(2, channels, config.width)
    for projection in (first.q_proj, first.k_proj, first.v_proj, second.q_proj, second.k_proj):
        projection.weight[:size] *= TRACE

    # The first head reads a channel that is alike in all tokens, so only positions steer it. Its key is turned one
    # position ahead of its query, and so they match best one token back. Fast pairs tell neighbours apart best.
    embedding[:, -1].mul_(TRACE).add_(0.7 * config.embed_scale)
    speed = config.rope_theta ** -(torch.arange(0, size, 2) / size)
    first.q_proj.weight[: size // 2, -1] += speed.sqrt()
    first.k_proj.weight[:size, -1] += speed.sqrt().repeat(2) * torch.cat([speed.cos(), speed.sin()])
    first.v_proj.weight[:channels] += own
    first.o_proj.weight[:, :size] *= TRACE
    first.o_proj.weight[:, :channels] += previous.T

    # The second looks for tokens that came after the present one, in the slow pairs, which distance hardly turns.
    slow = [pair + half for pair in reversed(range(size // 4, size // 2)) for half in (0, size // 2)][:channels]
    second.q_proj.weight[slow] += own[: len(slow)]
    second.k_proj.weight[slow] += previous[: len(slow)]
