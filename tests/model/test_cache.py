"""The key-value cache changes no token, and stays out of models that it would mislead."""

import pytest
import torch
import transformers
from models import fresh_model

from codsworth.config.schema import ModelConfig
from codsworth.evaluation.sampling import Sampling, draw_tokens
from codsworth.model import storage, transformer
from codsworth.model.cache import Predictor, lay_out_for_sampling
from codsworth.model.creation import LoadedModel
from codsworth.model.pretrained import Pretrained

OURS = ModelConfig(layers=2, width=32, heads=4, kv_heads=2, head_dim=8, ffn=64, tied=False, init_scale=1, init="plain")
THEIRS = {"vocab_size": 64, "hidden_size": 32, "num_hidden_layers": 2, "num_attention_heads": 4}
LLAMA_LIKE = {"intermediate_size": 48, "num_key_value_heads": 2, "head_dim": 8}


def ours(context=24):
    loaded = fresh_model(OURS, 64, context)
    loaded.model.eval()
    return loaded


@torch.no_grad()
def assert_predicts_as_a_whole_pass(loaded, cached):
    """Through a prompt, single tokens, and past the end of the context."""
    predict, ids = Predictor(loaded), torch.randint(64, (28,), generator=torch.Generator().manual_seed(0))
    assert bool(predict.cache) == cached
    for length in range(5, 28):
        expected = loaded.model(ids[None, :length][:, -loaded.context :])[0, -1]
        torch.testing.assert_close(predict(ids[:length].tolist()), expected, atol=1e-4, rtol=0)


def test_our_model_is_cached():
    assert_predicts_as_a_whole_pass(ours(), cached=True)


def test_greedy_output_is_that_of_transformers_generate(tmp_path):
    loaded, prompt = ours(context=300), [1, 2, 3]
    storage.save(tmp_path, loaded, loaded.state_dict(), end_id=0)
    peer = transformers.AutoModelForCausalLM.from_pretrained(tmp_path)
    expected = peer.generate(torch.tensor([prompt]), max_new_tokens=256, do_sample=False, eos_token_id=None)[0, 3:]
    lay_out_for_sampling(loaded)
    read = []
    loaded.model.model.embed_tokens.register_forward_hook(lambda _, given, made: read.append(given[0].numel()))
    assert list(draw_tokens(loaded, prompt, 64, (), Sampling(256, temperature=0))) == expected.tolist()
    assert len(set(expected.tolist())) > 10 and sum(read) < 300  # Each token was read once.


def test_an_edit_that_looks_back_past_attention_is_not_cached(monkeypatch):
    stock = transformer.MLP.forward
    monkeypatch.setattr(transformer.MLP, "forward", lambda self, x: stock(self, x) + x.cumsum(1))
    assert_predicts_as_a_whole_pass(ours(), cached=False)


def test_the_same_maths_in_code_that_ignores_the_cache_is_not_cached(monkeypatch):
    stock = transformer.attend
    monkeypatch.setattr(transformer, "attend", lambda q, k, v, mask, dropout: stock(q, k, v, None, dropout))
    loaded = ours()
    assert loaded.identity.is_qwen3
    assert_predicts_as_a_whole_pass(loaded, cached=False)


@pytest.mark.parametrize(
    "kind, settings",
    [
        ("gpt2", {}),
        ("mistral", LLAMA_LIKE | {"sliding_window": 4}),
        ("gemma2", LLAMA_LIKE | {"final_logit_softcapping": 0.1}),
        ("mamba", {"state_size": 4}),  # whose cache is a recurrent state
    ],
)
def test_a_transformers_model_uses_its_own_cache(kind, settings):
    torch.manual_seed(0)
    inner = transformers.AutoModelForCausalLM.from_config(transformers.AutoConfig.for_model(kind, **THEIRS, **settings))
    assert_predicts_as_a_whole_pass(LoadedModel(Pretrained(inner).eval(), ModelConfig(name=kind), 64, 24), cached=True)
