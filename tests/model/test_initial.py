"""What a fresh model can already do."""

import pytest
import torch

from codsworth.config.schema import ModelConfig
from codsworth.model import transformer
from codsworth.model.transformer import Transformer

SHAPES = [
    {},
    {"width": 64, "head_dim": 16, "kv_heads": 1},
    {"width": 256, "head_dim": 64, "kv_heads": 2, "tied": False},
]


def favourites(monkeypatch, ids, **shape):
    """For each block, the position to which its first head attends most from each position."""
    found = []

    def spy(q, k, *rest, attend=transformer.attend):
        scores = q[0, :, 0] @ k[0, :, 0].T
        found.append(scores.masked_fill(torch.ones_like(scores).triu(1).bool(), -torch.inf).argmax(-1))
        return attend(q, k, *rest)

    monkeypatch.setattr(transformer, "attend", spy)
    torch.manual_seed(0)
    Transformer(ModelConfig(**shape), 256)(ids[None])
    return found


@pytest.mark.parametrize("shape", SHAPES)
@pytest.mark.parametrize("init", ["scaled", "primed"])
def test_a_primed_model_looks_at_what_followed_the_last_time(monkeypatch, shape, init):
    first, second, *_ = favourites(monkeypatch, torch.arange(24).repeat(2), init=init, **shape)
    one_back = (first[1:] == torch.arange(47)).float().mean()
    after_the_same_token = (second[24:] == torch.arange(1, 25)).float().mean()
    if init == "primed":
        assert one_back == 1 and after_the_same_token > 0.3
    else:
        assert one_back < 0.2 and after_the_same_token < 0.2


@pytest.mark.parametrize("shape", [{"layers": 1}, {"width": 2}, {"head_dim": 2}, {"width": 9, "head_dim": 6}])
def test_any_shape_can_be_primed(shape):
    model = Transformer(ModelConfig(init="primed", **shape), 64)
    model(torch.arange(8)[None]).logsumexp(-1).sum().backward()
    assert all(weight.grad.isfinite().all() for weight in model.parameters())
