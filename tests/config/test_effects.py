"""A key that the user gives acts, or is said not to."""

import re
from pathlib import Path

import pytest
from harness import column, run, same_weights

from codsworth.checkpoint import request
from codsworth.cli import COMMANDS
from codsworth.config import effects
from codsworth.config.compose import Composed, as_config, compose, to_dict
from codsworth.config.keys import KEYS
from codsworth.config.schema import Config

WITH_CONFIGS = [name for name, command in COMMANDS.items() if command.sections]
MODELS = {
    "ours": {},
    "pretrained": {"name": "some/model", "rope_theta": 5e5},
    "stock": {"name": "some/model", "weights": "fresh", "rope_theta": 5e5},
    "factory": {"factory": {"_target_": "pkg.Net"}},
}
# Of the model's keys, those that training heeds for each kind. Written out, so that a new one needs a decision here.
FOR_ANY_MODEL = {"name", "weights", "factory", "trust_remote_code"}
SHAPE = {"size", "layers", "width", "heads", "kv_heads", "head_dim", "ffn", "vocab_size", "tied"}
HEEDED = {
    "ours": SHAPE | {"rope_theta", "norm_eps", "dropout", "init_scale", "embed_scale", "init"},
    "pretrained": {"rope_theta", "dropout", "router_loss"},
    "stock": {"rope_theta", "dropout", "router_loss", "vocab_size"},
    "factory": {"vocab_size"},
}


def typing(words, multirun=False):
    commands = [word for word in words.split() if "=" not in word]
    request.from_command_line(commands, words.split()[len(commands) :], multirun, None, Path("conf"))


def named(warnings):
    return [key for line in warnings for key in re.match(r"(.*?) ha(?:s|ve) no effect: ", line)[1].split(", ")]


def test_every_key_has_a_decision():
    assert set(effects.READ_BY) == set(KEYS), "Say in codsworth/config/effects.py which commands read a new key."
    assert {command for commands in effects.READ_BY.values() for command in commands} == set(WITH_CONFIGS)
    assert {key for rule in effects.IDLE for key in rule.keys} <= set(KEYS)


@pytest.mark.parametrize("kind", MODELS)
@pytest.mark.parametrize("command", WITH_CONFIGS)
def test_each_key_acts_or_is_named_once(command, kind):
    commands = ["submit", "train"] if command == "submit" else [command]
    said = named(effects.warnings([Composed(as_config({"model": MODELS[kind]}), list(KEYS))], commands))
    assert len(said) == len(set(said))
    assert {key for key in KEYS if not set(commands) & set(effects.READ_BY[key])} <= set(said)
    acting = {key.removeprefix("model.") for key in KEYS.keys() - said if key.startswith("model.")}
    assert acting <= HEEDED[kind] | FOR_ANY_MODEL
    if command in ("train", "bench", "submit"):
        assert acting == HEEDED[kind] | FOR_ANY_MODEL


def test_keys_that_are_said_not_to_act_do_not(small, finished):
    idle = ["optim.embed_lr=9", "model.router_loss=9", "data.hub_config=x", "plan.gpus=3", "cluster.nodes=9"]
    output = run([*small, "run.dir=run", *idle], ranks=1).ok().output
    assert sorted(named(re.findall("WARNING (.*)", output))) == sorted(word.split("=")[0] for word in idle)
    assert same_weights("run", finished) and column("run", "loss") == column(finished, "loss")


@pytest.mark.parametrize(
    ("words", "idle"),
    [
        ("train model=pretrained model.name=x model.layers=4 model.rope_theta=5e5", ["model.layers"]),
        ("train model=124m +model.factory._target_=p.Net +model.factory.width=8", ["model=124m"]),
        ("train +optim.factory._target_=p.Opt optim.beta1=0.5 optim.lr=0.1", ["optim.beta1"]),
        ("train optim=adamw optim.momentum=0.5 optim.beta1=0.5", ["optim.momentum"]),
        ("train schedule.name=cosine schedule.decay=0.5 train.stop_at=301", ["schedule.decay", "train.stop_at"]),
        ("train data.mixture=[{dir:a}] data.source=b +cluster.sbatch.x=1", ["data.source", "cluster.sbatch.x"]),
        ("eval eval.model=x train.seq_len=256 train.steps=5 data.packing=padded", ["train.steps", "data.packing"]),
        ("bench train.stop_at=3 train.seq_len=8 data.source=x data.dir=y", ["train.stop_at", "data.source"]),
        ("submit prepare cluster.nodes=2 optim.lr=0.1 data.source=x", ["optim.lr"]),
        ("prepare +experiment=350m", []),
        ("train +experiment=shakespeare model=30m optim=adamw", []),
    ],
)
def test_what_was_typed_in_vain_is_named(warned, words, idle):
    typing(words)
    assert named(warned) == idle


def test_keys_from_own_files_and_from_python_count_as_typed(warned):
    Path("conf/experiment").mkdir(parents=True)
    Path("conf/experiment/base.yaml").write_text("# @package _global_\nwandb: {project: p}\nhydra: {run: {dir: x}}\n")
    Path("conf/experiment/mine.yaml").write_text("# @package _global_\ndefaults: [base, _self_]\nplan: {gpus: 2}\n")
    typing("train +experiment=mine")
    assert sorted(named(warned)) == ["hydra", "plan.gpus", "wandb.project"]
    warned.clear()
    request.from_python({"model": {"name": "x", "layers": 4}})
    request.from_python(to_dict(compose(["plan.gpus=2"])))
    request.from_python(Config())
    assert named(warned) == ["model.layers", "plan.gpus"]


def test_a_sweep_on_two_ranks_warns_once():
    output = run(["train", "-m", "seed=0,1", "plan.gpus=2", "--cfg", "job"], ranks=2).ok().output
    assert output.count("plan.gpus has no effect") == 1
