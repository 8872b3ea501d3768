from functools import partial

import pytest
import torch
from harness import SMALL, command, compose, run, same_weights
from models import model_and_optimizer

from codsworth.model.transformer import Transformer
from codsworth.training.muon import Muon, orthogonalize, orthogonalize_evenly
from codsworth.training.optim import head_sizes


@pytest.mark.parametrize("shape", [(3, 16, 16), (2, 16, 64), (2, 64, 16), (1, 24, 16)])
def test_orthogonalizing_is_the_quintic_on_singular_values(shape):
    torch.manual_seed(0)
    stack = torch.randn(shape)
    left, values, right = torch.linalg.svd(stack.double() / stack.norm(dim=(1, 2), keepdim=True), full_matrices=False)
    for _ in range(5):
        values = 3.4445 * values - 4.7750 * values**3 + 2.0315 * values**5
    torch.testing.assert_close(orthogonalize(stack).double(), left * values[:, None] @ right, atol=1e-4, rtol=0)


def moved(create, start, grads):
    matrix = start.clone().requires_grad_()
    optimizer = create([matrix], 0.1, 0.1, 0.95)
    for grad in grads:
        matrix.grad = grad.clone()
        optimizer.step()
    return matrix.detach() - start


def test_muon_agrees_with_torchs_and_takes_each_expert_as_a_matrix():
    torch.manual_seed(0)
    start, grads = torch.randn(2, 24, 16), torch.randn(3, 2, 24, 16)
    apart = torch.stack([moved(Muon, start[expert], grads[:, expert]) for expert in range(2)])
    torch.testing.assert_close(moved(Muon, start, grads), apart)
    torch.testing.assert_close(apart[0], moved(torch.optim.Muon, start[0], grads[:, 0]), atol=5e-3, rtol=0)  # in bf16


@pytest.mark.parametrize("balance", [False, True])
def test_by_head_moves_each_head_as_a_matrix_of_its_own(balance):
    def by_head(matrices, *settings):
        return Muon(matrices, *settings, balance=balance, head_sizes={matrices[0]: 8})

    torch.manual_seed(0)
    start, grads = torch.randn(3, 8, 16), torch.randn(3, 3, 8, 16)
    apart = [moved(partial(Muon, balance=balance), start[head], grads[:, head]) for head in range(3)]
    torch.testing.assert_close(moved(by_head, start.flatten(0, 1), grads.flatten(1, 2)), torch.cat(apart))


def test_the_heads_of_our_model_and_of_transformers_are_found():
    from transformers import LlamaConfig, LlamaForCausalLM

    ours = Transformer(compose(["model.layers=1", "model.kv_heads=2"]).model, 64)
    shape = {"hidden_size": 128, "intermediate_size": 8, "num_attention_heads": 4, "num_key_value_heads": 2}
    for model in (ours, LlamaForCausalLM(LlamaConfig(**shape, num_hidden_layers=1, vocab_size=64))):
        attention = model.model.layers[0].self_attn
        assert head_sizes(model) == {attention.q_proj.weight: 32, attention.k_proj.weight: 32}


def test_a_momentum_that_warms_up_starts_lower_and_ends_at_its_value():
    matrix = torch.zeros(4, 4, requires_grad=True)
    optimizer, used, before = Muon([matrix], 0.1, 0, 0.9, warmup=4), [], 1.0
    for _ in range(6):
        matrix.grad = torch.ones(4, 4)
        optimizer.step()
        missing = 1 - optimizer.state[matrix]["momentum"][0, 0].item()  # shrinks by the momentum in each step
        used, before = [*used, missing / before], missing
    assert used == pytest.approx([0.8055, 0.837, 0.8685, 0.9, 0.9, 0.9], abs=1e-5)


@pytest.mark.parametrize("shape", [(2, 48, 16), (2, 16, 48)])
def test_a_balanced_update_treats_loud_and_quiet_neurons_alike(shape):
    torch.manual_seed(0)
    along = 2 if shape[1] > shape[2] else 1
    stack = torch.randn(shape) * torch.logspace(0, -2, 48).unsqueeze(along - 1)
    plain, even = (function(stack).norm(dim=along) for function in (orthogonalize, orthogonalize_evenly))
    assert plain.max() > 10 * plain.min()
    torch.testing.assert_close(even, even[:, :1].expand_as(even))
    torch.testing.assert_close(even.norm(), plain.norm(), rtol=0.15, atol=0)
    assert not orthogonalize_evenly(torch.zeros(shape)).any()  # an expert that got no token


def settings_by_name(*overrides):
    """Each parameter's optimizer, rate and decay, after a step at half the peak rate."""
    shape = [
        "model.width=16",
        "model.layers=4",
        "train.seq_len=128",
        "train.global_batch=16",
    ]  # the demo's but for width
    model, optimizers = model_and_optimizer(compose([*SMALL, *shape, *overrides]))
    for parameter in model.parameters():
        parameter.grad = torch.ones_like(parameter)
    optimizers.set_lr(0.5)
    optimizers.step()
    found = {
        parameter: (type(optimizer).__name__, 2 * group["lr"], group["weight_decay"])
        for optimizer in optimizers.optimizers
        for group in optimizer.param_groups
        for parameter in group["params"]
    }
    kinds = {}
    for name, parameter in model.named_parameters():
        kind = next(word for word in ("proj", "norm", "embed", "head") if word in name)
        assert kinds.setdefault(kind, found[parameter]) == found[parameter]
    return kinds


def test_each_parameter_gets_its_roles_optimizer_rate_and_decay():
    gains, head = ("AdamW", 0.014, 0), ("AdamW", 1.4 / 16, 0)
    assert settings_by_name() == {"embed": head, "proj": ("Muon", pytest.approx(0.017 / 8**0.5), 0.04), "norm": gains}
    untied = settings_by_name("model.tied=false", "optim=adamw")
    assert untied == {"embed": ("AdamW", 0.3 / 4, 0), "proj": ("AdamW", 0.014 / 4, 0.1), "norm": gains, "head": head}


def test_a_factorys_own_rate_and_decay_act():
    factory = "+optim.factory._target_=torch.optim.SGD"
    assert settings_by_name(factory)["proj"] == ("SGD", 0.014 / 4, 0.1)
    own = settings_by_name(factory, "+optim.factory.lr=0.5", "+optim.factory.weight_decay=0.25", "optim.gain_lr=0.1")
    assert own == {"embed": ("SGD", 0.5, 0.25), "proj": ("SGD", 0.5, 0.25), "norm": ("SGD", 0.1, 0.25)}


def test_an_optimizer_entered_in_the_table_resumes(small):
    def with_nadam(*overrides):
        from codsworth.training.optim import OPTIMIZERS

        OPTIMIZERS["nadam"] = lambda groups, *_: [torch.optim.NAdam(groups)]
        command([*small, "optim.name=nadam", *overrides])

    run(lambda: with_nadam("run.dir=whole")).ok()
    run(lambda: with_nadam("run.dir=broken", "train.stop_at=3")).ok()
    run(lambda: with_nadam("run.dir=broken")).ok()
    assert same_weights("whole", "broken")
