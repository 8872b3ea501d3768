from pathlib import Path

import pytest
from codsworth.config.reference import markdown_table
from harness import ROOT

from codsworth.config.compose import as_config, choices, compose, read_config, sweep, to_yaml
from codsworth.config.recipe import run_path
from codsworth.config.schema import Config
from codsworth.errors import UserError


def test_the_demo_is_the_base_config():
    assert compose(["+experiment=demo"]) == compose([]) and compose(["recipe=v1"]) == Config()


@pytest.mark.parametrize("name", choices("experiment"))
def test_every_experiment_survives_being_saved(name):
    config = compose([f"+experiment={name}", "train.steps=3", "run.tag=a ${b} $c"])
    Path("saved.yaml").write_text(to_yaml(config))
    assert read_config(Path("saved.yaml")) == compose([], Path("saved.yaml")) == config


def test_a_group_on_the_command_line_beats_an_experiment():
    assert compose(["+experiment=350m", "model=tiny"]).model == compose([]).model
    assert compose(["+experiment=shakespeare", "optim=adamw"]).optim == compose(["optim=adamw"]).optim


@pytest.mark.parametrize("text", ["a,b=c.txt", "données/été 1.jsonl", "${HOME}/x", "corpus/[ab]*.gz", "007", "it's"])
def test_a_path_is_taken_as_typed(text):
    assert compose([f"data.source={text}"]).data.source == text


def test_numbers_as_people_write_them():
    assert compose(["train.steps=1e4"]).train.steps == 10_000
    assert compose(["train.tokens=1e6", "train.seq_len=100", "train.global_batch=3"]).train.steps == 3334


@pytest.mark.parametrize(
    ("override", "message"),
    [
        ("train.stesp=3", "Did you mean train.steps"),
        ("+lrr=3", "not a config key"),
        ("lr=3", "Did you mean optim.lr"),
        ("+experiment=350M", "Did you mean 350m"),
        ("train.steps=0", "at least 1"),
        ("train.steps=1.5", "whole number"),
        ("train.precision=fp8", "auto or fp32 or bf16 or fp16"),
        ("model.kv_heads=3", "must divide"),
        ("model.head_dim=7", "even"),
        ("optim.lr=1,2", "--multirun"),
        ("train.memory_limit=lots", "3GiB"),
        ("model=pretrained", "model.name"),
        ("data.mixture=[{weight:1}]", "needs a source"),
        ("train.steps", "key=value"),
    ],
)
def test_a_bad_override_names_the_fix(override, message):
    with pytest.raises(UserError, match=message):
        compose([override])


def test_own_experiments_are_found_and_checked():
    folder = Path("conf/experiment")
    folder.mkdir(parents=True)
    (folder / "mine.yaml").write_text("# @package _global_\ndefaults: [override /model: 30m]\noptim: {lr: 1e-3}\n")
    (folder / "headless.yaml").write_text("train: {steps: 7}\n")
    (folder / "typo.yaml").write_text("# @package _global_\ntrain: {step: 7}\n")
    config = compose(["+experiment=mine"])
    assert (config.run.name, config.model.width, config.optim.lr) == ("mine", 384, 0.001)
    with pytest.raises(UserError, match="@package _global_"):
        compose(["+experiment=headless"])
    with pytest.raises(UserError, match=r"Did you mean train\.steps"):
        compose(["+experiment=typo"])


def test_a_sweep_is_every_combination():
    configs = [compose(one) for one in sweep(["optim.lr=0.1,0.2", "seed=range(2)", "eval.tasks=[piqa,val]"])]
    assert [(c.optim.lr, c.seed) for c in configs] == [(0.1, 0), (0.1, 1), (0.2, 0), (0.2, 1)]
    assert configs[0].eval.tasks == ("piqa", "val")


def test_only_the_recipe_names_the_folder():
    def folder(*overrides):
        return str(run_path(compose(overrides)))

    assert (
        folder() == folder("train.micro_batch=2", "checkpoint.every=5") != folder("recipe=v1") == "runs/demo-44136fa3"
    )
    assert len({folder(), folder("seed=1"), folder("data.source=x"), folder("run.tag=b")}) == 4
    assert folder("train.bitwise=true") != folder("train.bitwise=true", "train.micro_batch=2")


def test_python_callers_may_give_a_dict_or_overrides():
    assert as_config({"train": {"steps": 5}}) == as_config(["train.steps=5"]) != Config()


def test_the_manual_lists_todays_keys():
    assert (ROOT / "docs/configuration.md").read_text().endswith(markdown_table()), "run `make docs`"
