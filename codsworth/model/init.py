"""The first weights of our transformer: `model.init`. None of it changes the model's maths.

Each matrix is drawn from a generator that is seeded by the run's seed and the parameter's name. So adding a layer to
the model leaves every other matrix as it was, and an ablation starts from its baseline's weights.
"""

import hashlib
from collections import defaultdict
from collections.abc import Iterator

import torch
from torch import Tensor, nn

from codsworth.config.schema import ModelConfig

STRENGTH = 0.5  # of the induction circuit's weights. Results are level from 0.4 to 1.
# The fraction of the random init that stays under the circuit. With none, some gradients are only rounding errors,
# which the optimizers would scale up to whole steps, so that the result would depend on the number of ranks.
NOISE = 0.1


def seed_for(seed: int, name: str) -> int:
    return int.from_bytes(hashlib.sha256(f"{seed}/{name}".encode()).digest()[:8])


def initial_weights(model: nn.Module, config: ModelConfig, seed: int) -> Iterator[tuple[str, Tensor]]:
    """For every nn.Linear and nn.Embedding. Other parameters keep the values that their constructors gave them.

    They come a block at a time, so a rank that keeps only its shards never holds the whole model.
    """
    groups: dict[str, dict[str, Tensor]] = defaultdict(dict)
    for name, parameter in model.named_parameters():
        if isinstance(model.get_submodule(name.rpartition(".")[0]), nn.Linear | nn.Embedding):
            group = ".".join(name.split(".")[:3]) + "." if name.startswith("model.layers.") else name
            groups[group][name] = parameter
    for prefix, parameters in groups.items():
        weights = {name: _draw(name, parameter.shape, config, seed) for name, parameter in parameters.items()}
        local_names = {name.removeprefix(prefix): weight for name, weight in weights.items()}
        if config.init != "plain" and prefix.startswith("model.layers."):
            _scale_block(local_names, config)
        if config.init == "primed" and config.layers > 1:
            _wire_induction_head(prefix, local_names, config)
        yield from weights.items()
    if config.init != "plain":  # A narrow model would otherwise spend many steps on growing its logits.
        yield "model.norm.weight", torch.full([config.width], max(1.0, 19 * config.width**-0.5))


def _draw(name: str, shape: torch.Size, config: ModelConfig, seed: int) -> Tensor:
    """The standard deviation scales with 1/sqrt(fan-in), so that activations start equally large at any width."""
    if name.endswith("bias"):
        return torch.zeros(shape)
    scale = config.embed_scale if name == "model.embed_tokens.weight" else config.init_scale
    generator = torch.Generator().manual_seed(seed_for(seed, name))
    return torch.empty(shape).normal_(std=scale * shape[-1] ** -0.5, generator=generator)


def _scale_block(block: dict[str, Tensor], config: ModelConfig) -> None:
    """All blocks together add as much to the residual stream at any depth."""
    block["mlp.down_proj.weight"] *= config.layers**-0.5
    # The output projection undoes that of the values. So attention copies from the start, and need not learn to.
    values = block["self_attn.v_proj.weight"].view(config.kv_heads, -1, config.width)
    by_head = values.repeat_interleave(config.heads // config.kv_heads, 0).flatten(0, 1)
    block["self_attn.o_proj.weight"].copy_(min(1, 3 / config.layers) * by_head.T)


def _wire_induction_head(prefix: str, weights: dict[str, Tensor], config: ModelConfig) -> None:
    """Head 0 of the first two blocks starts as an induction circuit: after "A B ... A" it predicts B.

    Training finds this circuit too, but late, because neither half is of use without the other.
    """
    if prefix == "model.embed_tokens.weight":  # The last channel is alike in all tokens.
        weights[""][:, -1].mul_(NOISE).add_(0.7 * config.embed_scale)
    if prefix not in ("model.layers.0.", "model.layers.1."):
        return
    q, k, v, o = (weights[f"self_attn.{name}_proj.weight"] for name in "qkvo")
    size = config.head_dim
    # A token's first channels identify it. As many after those will identify the token before it.
    channels = min(size, config.width // 3)
    own, previous = (STRENGTH * torch.eye(2 * channels, config.width)).view(2, channels, config.width)
    q[:size] *= NOISE
    k[:size] *= NOISE
    if prefix == "model.layers.0.":
        # The previous-token head reads the constant channel, so only positions steer it. Its key is rotated one
        # position ahead of its query, and so they match best one token back. High frequencies tell neighbours apart.
        frequency = config.rope_theta ** -(torch.arange(0, size, 2) / size)
        q[: size // 2, -1] += frequency.sqrt()
        k[:size, -1] += frequency.sqrt().repeat(2) * torch.cat([frequency.cos(), frequency.sin()])
        v[:size] *= NOISE
        v[:channels] += own
        o[:, :size] *= NOISE
        o[:, :channels] += previous.T
    else:
        # The induction head looks for what followed the present token, at low frequencies, which distance hardly turns.
        slow = [pair + half for pair in reversed(range(size // 4, size // 2)) for half in (0, size // 2)][:channels]
        q[slow] += own[: len(slow)]
        k[slow] += previous[: len(slow)]
