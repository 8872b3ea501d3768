"""What a fresh model can already do."""

import pytest
import torch
import transformers
from models import fresh_model
from torch import nn

from codsworth.config.schema import ModelConfig
from codsworth.model import transformer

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

    model = fresh_model(ModelConfig(**shape), 256).model
    monkeypatch.setattr(transformer, "attend", spy)
    model(ids[None])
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
    model = fresh_model(ModelConfig(init="primed", **shape)).model
    model(torch.arange(8)[None]).logsumexp(-1).sum().backward()
    assert all(weight.grad.isfinite().all() for weight in model.parameters())


def test_an_ablation_starts_from_its_baselines_weights_and_keeps_what_its_constructor_sets(monkeypatch):
    baseline, other_seed = (fresh_model(ModelConfig(), seed=seed).state_dict() for seed in (0, 1))
    construct = transformer.Attention.__init__

    def with_a_gate(self, config):
        nn.Module.__init__(self)
        gate = nn.Linear(config.width, config.width)
        construct(self, config)
        self.gate, self.sinks = gate, nn.Parameter(torch.full((config.heads, 2), 3.0))

    monkeypatch.setattr(transformer.Attention, "__init__", with_a_gate)
    gated = fresh_model(ModelConfig()).state_dict()
    assert all(torch.equal(gated[name], weight) for name, weight in baseline.items())
    assert not any(torch.equal(other_seed[name], weight) for name, weight in baseline.items() if weight.ndim == 2)
    first, second = (gated[f"model.layers.{n}.self_attn.gate.weight"] for n in (0, 1))
    assert first.std() == pytest.approx(0.25 / 128**0.5, rel=0.05) and not torch.equal(first, second)
    assert (gated["model.layers.0.self_attn.sinks"] == 3).all()


@pytest.mark.parametrize("kind", ["llama", "gpt2", "mixtral", "mamba"])
def test_a_stock_architecture_gets_its_own_init_seeded_by_name(kind):
    def first_weights(**changes):
        settings = transformers.AutoConfig.for_model(kind, **shape | changes)
        settings.save_pretrained("shape")
        return settings, fresh_model(ModelConfig(name="shape", weights="fresh"), 257).state_dict()

    shape = {"vocab_size": 320, "hidden_size": 64, "num_hidden_layers": 2, "num_attention_heads": 4}
    shape |= {"intermediate_size": 128, "num_key_value_heads": 4, "eos_token_id": 0, "bos_token_id": 0}
    (settings, ours), (_, larger) = first_weights(), first_weights(vocab_size=384)
    torch.manual_seed(0)
    theirs = transformers.AutoModelForCausalLM.from_config(settings).state_dict()
    for name, weight in ours.items():
        assert weight.norm().item() == pytest.approx(theirs[name].norm().item(), rel=0.2), name
        assert weight.shape != larger[name].shape or torch.equal(weight, larger[name])
