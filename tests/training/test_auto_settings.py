"""The optimizer's `auto` settings: at other widths and lengths, and in runs that outlive their rule."""

import math

import pytest
import torch
import torch.nn.functional as F
from harness import column, compose, metrics, run, same_weights
from models import model_and_optimizer

from codsworth.api import train
from codsworth.training import optim


def coordinates(width, *overrides):
    """The root mean square of each layer's output after two steps, and of the change that those made to it."""
    shape = [f"model.width={width}", f"model.ffn={width}", f"model.heads={width // 32}", "model.layers=1"]
    config = compose([*shape, f"model.kv_heads={width // 32}", *overrides])
    torch.manual_seed(0)
    (model, optimizers), ids = model_and_optimizer(config), torch.randint(64, (4, 17))
    outputs = {}
    for name, module in model.named_modules():
        if name.endswith(("layers.0", "q_proj", "self_attn", "mlp", "lm_head")):
            module.register_forward_hook(lambda _, __, out, name=name: outputs.setdefault(name, []).append(out))
    for _ in range(2):
        model.zero_grad()
        F.cross_entropy(model(ids[:, :-1]).flatten(0, 1), ids[:, 1:].flatten()).backward()
        optimizers.step()
    model(ids[:, :-1])
    found = {name: seen[-1] for name, seen in outputs.items()}
    found |= {f"change of {name}": seen[-1] - seen[0] for name, seen in outputs.items()}
    for name in ("lm_head", "change of lm_head"):  # The init gives a narrow model larger logits on purpose.
        found[name] = found[name] / model.model.norm.weight.mean()
    return {name: tensor.square().mean().sqrt().item() for name, tensor in found.items()}


def growth(*overrides):
    """Each size goes as the width to this power."""
    narrow, wide = coordinates(64, *overrides), coordinates(1024, *overrides)
    return {name: math.log(wide[name] / narrow[name], 16) for name in narrow}


@pytest.mark.slow
@pytest.mark.parametrize("tied", [True, False])
def test_activations_and_updates_keep_their_size_from_width_64_to_1024(tied):
    for name, power in growth(f"model.tied={tied}").items():
        # A tied embedding has the head's rate, so its part in the change of the blocks fades as the root of the width.
        least = -0.5 if tied and "change of model" in name else -0.25
        assert least < power < 0.25, name


def test_that_check_fails_a_rate_which_ignores_the_width():
    assert max(growth("optim=adamw", "optim.lr=0.003").values()) > 0.5


def test_a_run_keeps_its_values_when_the_rule_changes(small, finished, monkeypatch):
    train([*small[1:], "run.dir=run", "train.stop_at=3"])
    rule = optim.auto_settings
    monkeypatch.setattr(optim, "auto_settings", lambda *args: {key: value / 2 for key, value in rule(*args).items()})
    train([*small[1:], "run.dir=run"])
    train([*small[1:], "run.dir=new", "train.stop_at=1"])
    assert same_weights("run", finished) and column("new", "lr")[0] == column(finished, "lr")[0] / 2


def test_a_longer_run_gets_a_lower_rate_but_a_branch_keeps_its_parents(small):
    def rate(folder, steps, *overrides):
        words = [f"run.dir={folder}", f"train.steps={steps}", "schedule.warmup=0", "train.stop_at=2", *overrides]
        run([*small, *words]).ok()
        return metrics(folder)[-1]["lr"]

    parent = rate("parent", 400)
    assert rate("longer", 3200) == pytest.approx(parent / 2)
    for stop in (3, 4):  # It resumes with them too.
        assert rate("branch", 3200, "init.checkpoint=parent", "init.state=all", f"train.stop_at={stop}") == parent
