"""A key that the user gives acts, or is said not to."""

import re
from pathlib import Path

import pytest
from command_line import configs, experiment
from harness import column, compose, run, same_weights

from codsworth.api import Request
from codsworth.config.keys import to_dict


def typing(words):
    command, *rest = words.split()
    configs(rest, command)


def from_python(given):
    request = Request()
    request.settle(request.from_python(given))


def named(warnings):
    return [key for line in warnings for key in re.match(r"(.*?) ha(?:s|ve) no effect: ", line)[1].split(", ")]


@pytest.mark.slow
def test_keys_that_are_said_not_to_act_do_not(small, finished):
    idle = ["optim.embed_lr=9", "model.router_loss=9", "data.hub_config=x", "plan.gpus=3", "cluster.nodes=9"]
    output = run([*small, "run.dir=run", *idle], ranks=1).ok().output
    assert sorted(named(re.findall("WARNING (.*)", output))) == sorted(word.split("=")[0] for word in idle)
    assert same_weights("run", finished) and column("run", "loss") == column(finished, "loss")


@pytest.mark.parametrize(
    ("words", "idle"),
    [
        ("train model=pretrained model.name=x train.seq_len=8 model.layers=4 model.rope_theta=5e5", ["model.layers"]),
        ("train model=124m +model.factory._target_=p.Net +model.factory.width=8", ["model=124m"]),
        ("train +optim.factory._target_=p.Opt optim.beta1=0.5 optim.lr=0.1", ["optim.beta1"]),
        ("train optim=adamw optim.momentum=0.5 optim.beta1=0.5", ["optim.momentum"]),
        ("train schedule.name=cosine schedule.decay=0.5", ["schedule.decay"]),
        ("train data.mixture=[{dir:a}] data.source=b +cluster.sbatch.x=1", ["data.source", "cluster.sbatch.x"]),
        ("eval eval.model=x train.seq_len=256 train.steps=5 data.packing=padded", ["train.steps", "data.packing"]),
        ("bench train.stop_at=3 train.seq_len=8 data.source=x data.dir=y", ["train.stop_at", "data.source"]),
        ("submit prepare cluster.nodes=2 optim.lr=0.1 data.source=x", ["optim.lr"]),
        ("plan optim.lr=0.1 optim.name=adamw plan.gpus=2 checkpoint.every=5", ["optim.lr", "checkpoint.every"]),
        ("submit hydra/launcher=basic eval.output=x", ["hydra/launcher", "eval.output"]),
        ("prepare +experiment=350m", []),
        ("train +experiment=shakespeare model=30m optim=adamw", []),
    ],
)
def test_what_was_typed_in_vain_is_named(warned, words, idle):
    typing(words)
    assert sorted(named(warned)) == sorted(idle)


def test_keys_from_own_files_and_from_python_count_as_typed(warned):
    experiment("wandb: {project: p}\n", "base")
    typing("train " + experiment("defaults: [base, _self_]\nplan: {gpus: 2}\n"))
    assert sorted(named(warned)) == ["plan.gpus", "wandb.project"]
    warned.clear()
    from_python({"model": {"name": "x", "layers": 4}, "train": {"seq_len": 8}})
    from_python(to_dict(compose(["plan.gpus=2"])))
    assert named(warned) == ["model.layers", "plan.gpus"]


def test_a_sweep_on_two_ranks_warns_once():
    output = run(["train", "-m", "seed=0,1", "plan.gpus=2", "--cfg", "job"], ranks=2).ok().output
    assert output.count("plan.gpus has no effect") == 1


def test_what_hydras_precedence_leaves_without_effect_is_named(warned):
    typing(f"train {experiment('model: {layers: 3}')} model=tiny")
    assert "sets model.layers, which in Hydra wins" in warned.pop()
    typing(f"train {experiment('seed: 3', '350m')}")
    assert f"{Path('conf/experiment/350m.yaml').resolve()} has no effect" in warned.pop()
    typing("train model.name=x train.seq_len=8")
    assert warned == ["model.name alone keeps the optimizer settings of pretraining. Add model=pretrained."]
