"""From overrides, files and dicts to a config."""

import re
from dataclasses import replace
from pathlib import Path

import numpy
import pytest
from command_line import config, configs, experiment
from harness import ROOT, compose
from omegaconf import OmegaConf

from codsworth.checkpoint.migrate import read_config
from codsworth.config.keys import KEYS, differing_keys, to_dict
from codsworth.config.schema import Config
from codsworth.config.yaml_files import CONF, to_yaml
from codsworth.errors import UserError

EXPERIMENTS = sorted(path.stem for path in CONF.glob("experiment/*.yaml"))


def test_the_demo_is_the_schemas_defaults():
    assert compose(["+experiment=demo"]) == compose([]) == compose({}) == Config()


@pytest.mark.parametrize("name", EXPERIMENTS)
def test_every_experiment_survives_being_saved(name):
    composed = compose([f"+experiment={name}", "train.steps=3", r"run.tag=a \${b} $c"])
    assert (composed.run.name, composed.run.tag) == (name, "a ${b} $c")
    Path("saved.yaml").write_text(to_yaml(composed))
    assert read_config(Path("saved.yaml")) == config("--config saved.yaml") == composed


@pytest.mark.parametrize("name", ["350m", "shakespeare"])
def test_a_group_on_the_command_line_beats_a_shipped_experiment(name):
    mixed, plain = compose(f"+experiment={name} model=tiny data=stdlib optim=adamw"), compose("optim=adamw")
    assert (mixed.model, mixed.data, mixed.optim) == (plain.model, plain.data, plain.optim)


def test_an_edit_to_a_shipped_experiment_counts():
    Path("edited/experiment").mkdir(parents=True)
    text = (CONF / "experiment/350m.yaml").read_text()
    Path("edited/experiment/350m.yaml").write_text(text + "optim:\n  momentum_warmup: 1000\n")
    assert config("+experiment=350m --config-path edited").optim.momentum_warmup == 1000


def test_fine_tuning_takes_plain_optimizer_settings():
    tuned = compose("model=pretrained model.name=x")
    assert (tuned.optim.balance, tuned.optim.momentum_warmup, tuned.schedule.decay) == (False, 0, 0.7)
    assert compose("model=pretrained model.name=x optim=adamw").optim.weight_decay == 0.1
    assert compose({"model": {"name": "x"}}) == tuned
    assert compose("model=stock model.name=x").optim == Config().optim


@pytest.mark.parametrize("text", ["a,b=c.txt", "données/été 1.jsonl", "[ab]*.gz", "007", "it's", "a (1)\\", "true"])
def test_a_path_is_taken_as_typed(text):
    assert compose([f"data.source={text}"]).data.source == text


def test_values_as_people_write_them():
    typed = compose(
        ["train.steps=1e4", "eval.tasks=piqa,val", "log.profile=3", "train.shard=1", "train.compile='false'"]
    )
    assert (typed.eval.tasks, typed.log.profile) == (("piqa", "val"), (3,))
    assert [repr(x) for x in (typed.train.steps, typed.train.shard, typed.train.compile)] == ["10000", "1", "False"]
    assert compose(["train.tokens=1e6", "train.seq_len=100", "train.global_batch=3"]).train.steps == 3334
    given = compose({"train": {"steps": numpy.int64(5)}, "optim": {"lr": 1}, "run": {"dir": Path("a")}})
    assert (given.train.steps, repr(given.optim.lr), given.run.dir) == (5, "1.0", "a")


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ("train.stesp=3", "Did you mean train.steps"),
        ("+train.stesp=3", "Did you mean train.steps"),
        ("+lrr=3", "not a config key"),
        ("lr=3", "Did you mean optim.lr"),
        ("batch_size=3", "Did you mean train.global_batch"),
        ("+experiment=350M", "Did you mean 350m"),
        ("experiment=350m", r"\+experiment=350m"),
        ("recipe=v1", "CHANGELOG"),
        ("train=3", "section"),
        ("train.steps=0", "greater than or equal to 1"),
        ("train.steps=1.5", "valid integer"),
        ("train.steps=true", "valid integer"),
        ("train.steps=5 train.tokens=1e6", "only one"),
        ("optim.lr=nan", "finite"),
        ("train.precision=fp4", "'auto', 'fp32', 'bf16'"),
        ("model.kv_heads=3", "must divide"),
        ("model.head_dim=7", "even"),
        ("optim.lr=1,2", "--multirun"),
        ("train.memory_limit=lots", "3GiB"),
        ("model=pretrained", "needs a value for model.name"),
        ("data.mixture=[{weight:1}]", "needs a source"),
        ("train.steps", "key=value"),
        ("run.dir=~nobody-here/x", "does not exist"),
    ],
)
def test_a_bad_override_is_one_line_that_names_the_fix(overrides, message):
    with pytest.raises(UserError, match=message) as refusal:
        compose(overrides)
    assert "\n" not in str(refusal.value)


def test_own_experiments_are_found_and_checked():
    mine = compose([experiment("defaults: [override /model: 30m]\noptim: {lr: 1e-3}\ntrain: {tokens: 1e6}\n")])
    assert (mine.run.name, mine.model.width, mine.optim.lr, mine.train.steps) == ("mine", 384, 0.001, 489)
    assert compose(["+experiment=mine", "train.steps=7"]).train.steps == 7
    for word, message in [
        (experiment("train: {steps: 7}\n", "headless", header=""), "@package _global_"),
        (experiment("train: {step: 7}\n", "typo"), r"Did you mean train\.steps"),
        (experiment("train.steps: 7\n", "dotted"), "inside its section"),
        (experiment("data:\n  source: ???\n", "open"), "needs a value for data.source"),
    ]:
        with pytest.raises(UserError, match=message):
            compose([word])


def test_a_sweep_is_every_combination():
    runs = configs("-m optim.lr=0.1,0.2 seed=range(2) eval.tasks=[piqa,val]")
    assert [(c.optim.lr, c.seed) for c in runs] == [(0.1, 0), (0.1, 1), (0.2, 0), (0.2, 1)]
    assert runs[0].eval.tasks == ("piqa", "val")
    assert [one.run.tag for one in configs("-m run.tag=1.10,é,null")] == ["1.10", "é", None]


@pytest.mark.parametrize("form", [dict, OmegaConf.create])
def test_python_callers_may_give_a_dict_or_overrides(form):
    assert compose(form({"train": {"steps": 5}})) == compose(["train.steps=5"]) != Config()


def test_a_group_beside_a_saved_config_replaces_its_section():
    saved = compose("+experiment=shakespeare")
    Path("saved.yaml").write_text(to_yaml(saved))
    assert config("--config saved.yaml optim=adamw") == replace(saved, optim=compose("optim=adamw").optim)
    assert not differing_keys([compose(to_dict(saved)), saved])
    with pytest.raises(UserError, match="already is an experiment"):
        config("--config saved.yaml +experiment=350m")


def test_the_manual_names_no_key_that_the_schema_lacks():
    listed = re.findall(r"^- `([\w.]+)` \(", (ROOT / "docs/configuration.md").read_text(), re.MULTILINE)
    assert len(listed) > 100 and set(listed) <= set(KEYS), "run `make docs`"


def test_a_null_key_can_be_deleted_and_a_sub_key_added_again():
    assert compose(["~train.stop_at", "~run.tag"]) == compose(["train.stop_at=5", "~train.stop_at"]) == compose([])
    keys = ["+model.factory._target_=a.B", "+model.factory.width=8", "+model.factory.width=16"]
    assert compose(keys).model.factory == {"_target_": "a.B", "width": 16}


def test_only_the_small_models_start_with_an_induction_head():
    inits = {name: compose([f"model={name}"]).model.init for name in ("tiny", "30m", "124m", "350m", "1b", "3b", "8b")}
    assert [name for name in inits if inits[name] != "plain"] == ["tiny", "30m"]
    assert {compose([f"+experiment={name}"]).model.init for name in ("124m", "124m-chat", "350m")} == {"plain"}
    data = compose(["+experiment=350m", "data=climbmix"]).data
    assert "climbmix" in data.source and data.hub_config is None and data.max_tokens == 10**10
