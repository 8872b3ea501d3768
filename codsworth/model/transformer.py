"""The model: Qwen3's architecture, under Qwen3's parameter names. It is here to be edited.

Checkpoints notice when the maths is no longer Qwen3's, and then carry a copy of this file.
init.py gives every nn.Linear and nn.Embedding its first weights, whatever their constructors do.
config/sizing.py counts parameters by formula, for model.size and the ladder: add yours there if they are many.

Shapes: B sequences, T tokens, D width, H heads, K head size.
"""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from codsworth.config.schema import ModelConfig
from codsworth.model.interface import LanguageModel
from codsworth.model.kernels import attend, residual_dtype, rms_norm


class RMSNorm(nn.Module):
    def __init__(self, size: int, eps: float) -> None:
        super().__init__()
        self.weight = nn.Parameter(torch.ones(size))
        self.eps = eps

    def forward(self, x: Tensor) -> Tensor:
        return rms_norm(x, self.weight, self.eps)


def rotate(x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    """Turn each pair (x[i], x[i + K/2]) by its position's angle. The first half of `sin` is already negated."""
    return torch.addcmul(x * cos, x.roll(x.shape[-1] // 2, -1), sin)


class Attention(nn.Module):
    def __init__(self, config: ModelConfig) -> None:
        super().__init__()
        self.head_dim = config.head_dim
        self.dropout = config.dropout
        self.q_proj = nn.Linear(config.width, config.heads * config.head_dim, bias=False)
        self.k_proj = nn.Linear(config.width, config.kv_heads * config.head_dim, bias=False)
        self.v_proj = nn.Linear(config.width, config.kv_heads * config.head_dim, bias=False)
        self.o_proj = nn.Linear(config.heads * config.head_dim, config.width, bias=False)
        self.q_norm = RMSNorm(config.head_dim, config.norm_eps)
        self.k_norm = RMSNorm(config.head_dim, config.norm_eps)

    def forward(self, x: Tensor, cos: Tensor, sin: Tensor, mask: Tensor | None) -> Tensor:
        """(B, T, D) -> (B, T, D): each token takes a weighted mean of the values of those before it."""
        heads = (*x.shape[:2], -1, self.head_dim)  # (B, T, H, K)
        # Normalised queries and keys keep the attention logits bounded, which is what allows high learning rates.
        q = rotate(self.q_norm(self.q_proj(x).view(heads)), cos, sin)
        k = rotate(self.k_norm(self.k_proj(x).view(heads)), cos, sin)
        v = self.v_proj(x).view(heads)
        mixed = attend(q, k, v, mask, self.dropout if self.training else 0.0)  # (B, T, H, K)
        return self.o_proj(mixed.flatten(2))


class MLP(nn.Module):
    def __init__(self, config: ModelConfig) -> None:
        super().__init__()
        self.gate_proj = nn.Linear(config.width, config.ffn, bias=False)
        self.up_proj = nn.Linear(config.width, config.ffn, bias=False)
        self.down_proj = nn.Linear(config.ffn, config.width, bias=False)

    def forward(self, x: Tensor) -> Tensor:
        """(B, T, D) -> (B, T, D), each token by itself. One projection gates the other (SwiGLU)."""
        return self.down_proj(F.silu(self.gate_proj(x)) * self.up_proj(x))


class Block(nn.Module):
    def __init__(self, config: ModelConfig) -> None:
        super().__init__()
        self.input_layernorm = RMSNorm(config.width, config.norm_eps)
        self.self_attn = Attention(config)
        self.post_attention_layernorm = RMSNorm(config.width, config.norm_eps)
        self.mlp = MLP(config)

    def forward(self, x: Tensor, cos: Tensor, sin: Tensor, mask: Tensor | None) -> Tensor:
        """x is the residual stream. Each layer reads a normalised copy, and adds what it found."""
        x = x + self.self_attn(self.input_layernorm(x), cos, sin, mask)
        return x + self.mlp(self.post_attention_layernorm(x))


class Backbone(nn.Module):
    def __init__(self, config: ModelConfig, vocab_size: int) -> None:
        super().__init__()
        self.config = config
        self.embed_tokens = nn.Embedding(vocab_size, config.width)
        self.layers = nn.ModuleList(Block(config) for _ in range(config.layers))
        self.norm = RMSNorm(config.width, config.norm_eps)

    def forward(self, input_ids: Tensor, positions: Tensor | None, mask: Tensor | None) -> Tensor:
        if positions is None:
            positions = torch.arange(input_ids.shape[1], device=input_ids.device)[None]
        # Rotary positions: pair i of a head turns by position / theta^(2i/K), so q . k depends only on their distance.
        exponents = torch.arange(0, self.config.head_dim, 2, device=input_ids.device) / self.config.head_dim
        angles = positions[:, :, None, None] * (1 / self.config.rope_theta**exponents)  # (B or 1, T, 1, K/2)
        cos = angles.cos().repeat(1, 1, 1, 2)
        sin = torch.cat([-angles.sin(), angles.sin()], -1)
        x = self.embed_tokens(input_ids)  # (B, T, D)
        dtype = residual_dtype(x)
        x = x.to(dtype)
        cos = cos.to(dtype)
        sin = sin.to(dtype)
        for block in self.layers:
            x = block(x, cos, sin, mask)
        return self.norm(x)


class Transformer(LanguageModel):
    def __init__(self, config: ModelConfig, vocab_size: int) -> None:
        super().__init__()
        self.model = Backbone(config, vocab_size)
        self.lm_head = nn.Linear(config.width, vocab_size, bias=False)
        if config.tied:
            self.lm_head.weight = self.model.embed_tokens.weight

    def get_blocks(self) -> list[nn.Module]:
        return list(self.model.layers)

    def hidden(self, input_ids: Tensor, positions: Tensor | None = None, mask: Tensor | None = None) -> Tensor:
        """(B, T) -> (B, T, D), which is all that the chunked loss needs. See `attend` for the mask."""
        return self.model(input_ids, positions, mask)

    def forward(self, input_ids: Tensor, positions: Tensor | None = None, mask: Tensor | None = None) -> Tensor:
        """(B, T) -> (B, T, vocabulary)."""
        return self.lm_head(self.hidden(input_ids, positions, mask))
