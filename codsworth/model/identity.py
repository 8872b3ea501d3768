"""Which maths does the model file compute? An ablation must never be scored, or continued, as another model.

The answer comes from a probe: the model at its real depth and context but narrow, with fixed weights that are large
enough to show a cap or a changed epsilon. Unlike the trained weights, those reveal an edit from the first step on.
"""

import re
import zlib
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from codsworth.config.schema import ModelConfig
from codsworth.files import write_text
from codsworth.model import transformer
from codsworth.model.checks import evaluating, preserving_state

VOCABULARY = 96
TOLERANCE = 2e-3  # on logits of about 5; machines differ by a hundredth of that

MODEL_FILE = "transformer.py"
ADAPTER = "modeling_codsworth"
# As imported, whatever happens to the files during the run.
_SOURCES = {path.stem: path.read_text(encoding="utf-8") for path in Path(__file__).parent.glob("*.py")}


class Identity(NamedTuple):
    is_qwen3: bool
    probe: list[float]

    def matches(self, probe: list[float]) -> bool:
        return len(probe) == len(self.probe) and np.allclose(probe, self.probe, rtol=0, atol=TOLERANCE)


@torch.no_grad()
def identify(config: ModelConfig, context: int, change: Callable[[nn.Module], None] | None = None) -> Identity:
    """A `change` is made to the probe's model once that is built."""
    kv_heads = min(config.kv_heads, 2)
    heads = kv_heads * (config.heads // config.kv_heads)
    narrow = replace(config, width=48, ffn=64, heads=heads, kv_heads=kv_heads, head_dim=min(config.head_dim, 16))
    ids = torch.from_numpy(np.random.RandomState(0).randint(VOCABULARY, size=(1, min(max(context, 8), 4096))))
    try:
        with torch.random.fork_rng(devices=[]):
            model = transformer.Transformer(narrow, VOCABULARY).eval()
        for name, weight in model.named_parameters():
            noise = torch.as_tensor(np.random.RandomState(zlib.crc32(name.encode())).standard_normal(weight.shape))
            gain = 5 if name == "model.norm.weight" else 1
            weight.copy_(gain * (1 + 0.3 * noise) if weight.ndim < 2 else noise * weight.shape[-1] ** -0.5)
        if change:
            change(model)
        logits = model(ids)
    except Exception:
        # An edit that only works at the real width. Then any change to the file counts as other maths.
        return Identity(False, [float(zlib.crc32(_SOURCES["transformer"].encode()))])
    weights = model.state_dict()
    try:
        is_qwen3 = torch.allclose(logits, qwen3_logits(narrow, weights, ids), rtol=0, atol=TOLERANCE) and not weights
    except (KeyError, RuntimeError):
        is_qwen3 = False
    return Identity(is_qwen3, [round(value, 5) for value in logits[0, [3, -1], :16].flatten().tolist()])


@torch.no_grad()
def probe(model: nn.Module, context: int) -> list[float]:
    """For a user's model, which cannot be made narrow. Its fixed weights overlap, so that they take little memory."""
    device = next(model.parameters()).device
    noise = torch.from_numpy(np.random.RandomState(0).standard_normal(65_537)).to(device, torch.float32)
    pools = {}
    fixed = {}
    stored = model.state_dict().keys()
    for name, weight in [*model.named_parameters(), *model.named_buffers()]:
        if name in stored and weight.is_floating_point():
            if (shape := weight.shape) not in pools:
                pool = noise.repeat(weight.numel() // len(noise) + 2)
                pools[shape] = pool.mul_(0.2).add_(1) if weight.ndim < 2 else pool.mul_(shape[-1] ** -0.5)
            fixed[name] = pools[shape][zlib.crc32(name.encode()) % 1024 * 64 :][: weight.numel()].view(shape).to(weight)
    ids = torch.arange(min(context, 64), device=device)[None] * 7 % 11
    precision = torch.get_float32_matmul_precision()
    torch.set_float32_matmul_precision("highest")
    with evaluating(model), preserving_state(model):
        torch.manual_seed(0)
        logits = torch.func.functional_call(model, fixed, (ids,))
    torch.set_float32_matmul_precision(precision)
    return logits[0, ::9, :8].nan_to_num().flatten().tolist()


def qwen3_logits(config: ModelConfig, weights: dict[str, Any], ids: Tensor) -> Tensor:
    """Stock Qwen3, using up `weights`. Never edit this. A test holds it to transformers, which is slow to load."""
    angles = torch.arange(ids.shape[1])[:, None] * config.rope_theta ** -(
        torch.arange(0, config.head_dim, 2) / config.head_dim
    )

    def linear(x: Tensor, name: str) -> Tensor:
        return x @ weights.pop(f"{name}.weight").T

    def norm(x: Tensor, name: str) -> Tensor:
        return x / (x.square().mean(-1, keepdim=True) + config.norm_eps).sqrt() * weights.pop(f"{name}.weight")

    def heads(x: Tensor, name: str) -> Tensor:
        x = linear(x, f"{name}_proj").unflatten(-1, (-1, config.head_dim)).transpose(1, 2)
        if name.endswith("v"):
            return x
        a, b = norm(x, f"{name}_norm").chunk(2, -1)
        return torch.cat([a * angles.cos() - b * angles.sin(), b * angles.cos() + a * angles.sin()], -1)

    x = weights.pop("model.embed_tokens.weight")[ids]
    for layer in (f"model.layers.{index}" for index in range(config.layers)):
        normed = norm(x, f"{layer}.input_layernorm")
        q, k, v = (heads(normed, f"{layer}.self_attn.{part}") for part in "qkv")
        mixed = F.scaled_dot_product_attention(q, k, v, is_causal=True, enable_gqa=True)
        x = x + linear(mixed.transpose(1, 2).flatten(2), f"{layer}.self_attn.o_proj")
        normed = norm(x, f"{layer}.post_attention_layernorm")
        gate = linear(normed, f"{layer}.mlp.gate_proj")
        x = x + linear(gate * gate.sigmoid() * linear(normed, f"{layer}.mlp.up_proj"), f"{layer}.mlp.down_proj")
    return linear(norm(x, "model.norm"), "lm_head")


def write_code(folder: Path) -> dict[str, object]:
    """An edited model's checkpoint carries its code, to run where that edit was never made.

    Returns the entries of config.json that lead transformers to this code.
    """
    # Annotations stay text, so that those which name our config class need no import of it.
    source = "from __future__ import annotations\n\n" + _standing_alone("transformer", set())
    write_text(folder / MODEL_FILE, source)
    adapter = _SOURCES[ADAPTER].replace("from codsworth.model.transformer ", "from .transformer ")
    write_text(folder / f"{ADAPTER}.py", adapter)
    return {
        "model_type": "codsworth-edited",
        "architectures": ["EditedForCausalLM"],
        "auto_map": {"AutoConfig": f"{ADAPTER}.EditedConfig", "AutoModelForCausalLM": f"{ADAPTER}.EditedForCausalLM"},
    }


def _standing_alone(module: str, included: set[str]) -> str:
    """A module of this package, with those that it imports from the package written out in place of the imports."""
    if module in included:
        return ""
    included.add(module)
    source = re.sub(r"(?m)^from (__future__|codsworth.config.schema) import .*", "", _SOURCES[module])
    imports = r"(?m)^from codsworth\.model\.(\w+) import (\([^)]*\)|(?!.* as ).*)"
    return re.sub(imports, lambda found: f"\n{_standing_alone(found[1], included)}", source)
