"""Which defaults a config gets. Most of these tests put a table of their own in the place of v2's."""

import shutil
import tarfile
from pathlib import Path

import pytest
import yaml
from codsworth.config.groups import SHIPPED_EXPERIMENTS
from codsworth.config.reference import help_text, markdown_table
from codsworth.config.versions import LATEST, VERSIONS, Version
from harness import ROOT
from omegaconf import OmegaConf

from codsworth.config.compose import (
    CONF,
    as_config,
    choices,
    compose,
    compose_any,
    compose_runs,
    read_config,
    to_dict,
    to_yaml,
)
from codsworth.config.recipe import differing_keys, run_path, value
from codsworth.config.schema import Config
from codsworth.errors import UserError

TABLE = Version(
    defaults={"optim.eps": 1e-12, "optim.beta1": 0.6, "optim.weight_decay": 0.3, "model.tied": False},
    experiments={"124m": {"schedule.warmup": 7, "optim.beta2": 0.5}, "shakespeare": {"optim.lr": 0.5}},
    tuned_by_hand=("shakespeare",),
)
OWN_FILES = {
    "experiment/mine": "# @package _global_\ndefaults: [124m, _self_]\noptim: {eps: 1e-8, beta2: 0.95}\n",
    "experiment/adam": "# @package _global_\ndefaults: [override /optim: adamw]\noptim: {beta1: 0.9}\n",
    "experiment/old": "# @package _global_\nrecipe: v1\n",
    "optim/mine": "name: adamw\nbeta1: 0.9\n",
}


@pytest.fixture
def table(monkeypatch):
    monkeypatch.setitem(VERSIONS, "v2", TABLE)


@pytest.mark.parametrize(
    ("words", "expected"),
    [
        ("", {"recipe": "v2", "optim.eps": 1e-12, "optim.beta1": 0.6, "model.tied": False}),
        ("optim.eps=1e-8", {"recipe": "v2", "optim.eps": 1e-8}),
        ("optim.eps=1e-8 ~optim.eps", {"optim.eps": 1e-12}),
        ("model=30m", {"model.tied": True}),
        ("model.size=1e6", {"model.tied": True}),
        ("optim=adamw", {"optim.beta1": 0.9, "optim.weight_decay": 0.1, "optim.eps": 1e-12}),
        ("optim=adamw recipe=v1", {"optim.beta1": 0.9, "optim.weight_decay": 0.1, "optim.eps": 1e-8}),
        ("optim=mine", {"optim.beta1": 0.9, "optim.eps": 1e-12}),
        ("+experiment=adam", {"optim.beta1": 0.9}),
        ("+experiment=124m", {"schedule.warmup": 7, "optim.beta2": 0.5, "optim.eps": 1e-12}),
        ("+experiment=124m recipe=v1", {"schedule.warmup": 100, "optim.beta2": 0.95}),
        ("+experiment=124m optim=muon schedule.warmup=100", {"schedule.warmup": 100, "optim.beta2": 0.95}),
        ("+experiment=mine", {"schedule.warmup": 7, "optim.beta2": 0.95, "optim.eps": 1e-8}),
        ("+experiment=old", {"recipe": "v1", "optim.eps": 1e-8}),
        ("+experiment=old recipe=v2", {"recipe": "v2", "optim.eps": 1e-12}),
        ("+experiment=shakespeare", {"optim.lr": 0.5, "optim.eps": 1e-8, "model.tied": True}),
        ("model=pretrained model.name=x optim=adamw", {"optim.eps": 1e-8, "optim.weight_decay": 0.1}),
        ("model=stock model.name=x", {"optim.eps": 1e-12}),
    ],
)
def test_a_version_lies_over_the_schema_and_under_what_the_user_says(table, words, expected):
    for name, text in OWN_FILES.items():
        Path("conf", name).parent.mkdir(parents=True, exist_ok=True)
        Path("conf", f"{name}.yaml").write_text(text)
    config = compose(words.split())
    assert {key: value(config, key) for key in expected} == expected


@pytest.mark.parametrize("form", [dict, OmegaConf.create])
def test_a_dict_gets_what_the_same_keys_get_on_the_command_line(table, form):
    assert as_config(form({})) == compose([])
    assert as_config(form({"recipe": "v1"})) == Config() == as_config(Config())
    assert as_config(form({"optim": {"name": "adamw", "eps": 1e-8}})) == compose(["optim.name=adamw", "optim.eps=1e-8"])
    assert as_config(form({"model": {"name": "x"}})) == compose(["model=pretrained", "model.name=x"])


def test_a_saved_config_that_names_no_version_is_v1(table):
    with tarfile.open(ROOT / "tests/formats/format-1.tar.xz") as files:
        files.extractall(filter="data")
    [saved] = Path("runs").glob("*/config.yaml")
    loaded = yaml.safe_load(saved.read_text())
    assert "recipe" not in loaded
    for config in (read_config(saved), compose([], saved), as_config(loaded), as_config(OmegaConf.load(saved))):
        assert config.recipe == "v1" and run_path(config) == saved.parent
    assert compose(["optim=adamw"], saved).optim == compose(["optim=adamw", "recipe=v1"]).optim
    assert compose_any(to_dict(compose(["seed=3"]))).typed == ["seed"]


def test_another_version_leaves_a_saved_configs_values_and_says_so(table):
    Path("old.yaml").write_text(to_yaml(Config()))
    [kept] = compose_runs("train", [["recipe=v2", "optim.beta1=0.8"]], Path("old.yaml"))
    assert differing_keys([kept.config, Config()]) == ["recipe"]
    [warning] = kept.warnings
    advice = [word.strip("'.") for word in warning.split() if "~" in word]
    [renewed] = compose_runs("train", [["recipe=v2", "optim.beta1=0.8", *advice]], Path("old.yaml"))
    assert renewed.config == compose(["optim.beta1=0.8"]) and not renewed.warnings


def test_a_copy_of_our_files_changes_nothing(table):
    words = "+experiment=124m optim=adamw"
    expected = compose_any(words)
    shutil.copytree(CONF, "conf")
    with open("conf/optim/adamw.yaml", "a") as file:
        file.write("# A comment of another release.\n")
    assert compose_any(words) == expected and not expected.warnings


def test_the_help_shows_what_a_new_run_gets(table):
    assert "optim.eps=1e-12 " in help_text(("",)) and "recipe=v2 " in help_text(("",))
    assert "| `optim.eps` | `1e-12` |" in markdown_table()


@pytest.mark.parametrize("given", [["recipe=v9"], ["recipe=null"], {"recipe": 2}])
def test_an_unknown_version_is_refused(given):
    with pytest.raises(UserError, match="must be v1 or v2"):
        as_config(given)


def test_every_value_of_the_latest_version_reaches_its_runs():
    latest = VERSIONS[LATEST]
    assert {*latest.experiments, *latest.tuned_by_hand} <= set(SHIPPED_EXPERIMENTS) == set(choices("experiment"))
    cases = {"": latest.defaults} | {f"+experiment={name}": values for name, values in latest.experiments.items()}
    for words, values in cases.items():
        config = compose(words.split())
        assert {key: value(config, key) for key in values} == values
