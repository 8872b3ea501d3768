"""A command that names no recipe version takes that of its run, or of its parent."""

import json
import shutil
from pathlib import Path

import pytest
from codsworth.config.versions import VERSIONS, Version
from harness import read, run, same_weights
from loguru import logger

from codsworth.checkpoint.request import from_command_line, from_python
from codsworth.checkpoint.run_dir import RunDir
from codsworth.config.compose import compose, to_yaml
from codsworth.config.recipe import run_path
from codsworth.errors import UserError


@pytest.fixture
def said():
    lines = []
    sink = logger.add(lambda line: lines.append(line.record["message"]), level="INFO")
    yield lines
    logger.remove(sink)


def configs(words, commands=("train",)):
    return from_command_line(commands, words.split(), "," in words, None, Path("conf"))


def version(words):
    [config] = configs(words)
    return config.recipe


def begin(words, steps=True):
    """Leaves the folders as those runs would."""
    begun = configs(words)
    for config in begun:
        (folder := run_path(config)).mkdir(parents=True)
        (folder / "provenance.json").write_text('{"format": 2}')
        (folder / "config.yaml").write_text(to_yaml(config))
        (folder / "metrics.jsonl").write_text("{}\n" * steps)
    return begun


@pytest.mark.parametrize("words", ["seed=1", "run.dir=mine"])
def test_every_command_that_names_an_earlier_run_takes_its_version_and_says_so_once(said, words):
    begun = begin(f"{words} recipe=v1")
    for commands in (["train"], ["submit", "train"], ["plan"], ["bench"], ["prepare"]):
        said.clear()
        assert configs(words, commands) == begun
        [line] = [line for line in said if "recipe" in line or "run.dir" in line]
        assert line.startswith(f"{run_path(begun[0])} began under recipe=v1")
    as_dict = {"seed": 1} if words == "seed=1" else {"run": {"dir": "mine"}}
    assert [from_python([words])] == [from_python(as_dict)] == begun


def test_a_typed_version_starts_another_default_folder_which_then_comes_first(said):
    [old], [new] = begin("recipe=v1"), begin("recipe=v2")
    assert run_path(old) != run_path(new)
    assert configs("") == [new] and configs("recipe=v1") == [old] and not said


def test_a_typed_version_cannot_take_over_a_run_dir():
    begin("run.dir=mine recipe=v1")
    with pytest.raises(UserError, match="recipe: v1 there, v2 now"):
        RunDir(Path("mine")).check_recipe(*configs("run.dir=mine recipe=v2"))


def test_a_folder_without_a_step_decides_nothing():
    begin("recipe=v1", steps=False)
    assert version("") == "v2"
    begin("seed=1 recipe=v1"), begin("seed=1 recipe=v2", steps=False)
    assert version("seed=1") == "v1"


def test_a_run_resumes_although_the_latest_defaults_would_refuse_its_command(monkeypatch):
    monkeypatch.setitem(VERSIONS, "v2", Version({"model.kv_heads": 3}))
    with pytest.raises(UserError, match="must divide"):
        configs("")
    assert begin("recipe=v1") == configs("")


@pytest.mark.parametrize("where", ["", "run.dir=sweep"])
def test_a_sweep_resumes_and_warns_when_widening_it_mixes_versions(said, where):
    begun = begin(f"seed=0,1 {where} recipe=v1")
    assert configs(f"seed=0,1 {where}") == begun and not any("mixes" in line for line in said)
    *old, new = configs(f"seed=0,1,2 {where}")
    assert old == begun and new.recipe == "v2" and "mixes recipes v1 and v2" in said[-1]


def test_a_branch_takes_its_parents_version_unless_one_is_typed(finished):
    begin("run.dir=old recipe=v1")
    shutil.copytree(finished / "checkpoints/latest", "copied")
    assert version("init.checkpoint=old") == version("init.checkpoint=old/checkpoints/step_00000002") == "v1"
    assert version("init.checkpoint=old recipe=v2") == version("init.checkpoint=copied") == "v2"
    state = read("copied/state.json")
    del state["recipe"]
    Path("copied/state.json").write_text(json.dumps(state))
    assert configs("init.checkpoint=copied") == [compose(["init.checkpoint=copied", "recipe=v1"])]


def test_two_ranks_resume_an_earlier_run_as_it_began(small):
    words = [*small, "train.bitwise=true", "train.steps=3"]
    run([*words, "recipe=v1", "run.dir=whole"]).ok()
    run([*words, "recipe=v1", "train.stop_at=1"]).ok()
    assert run(words, ranks=2).ok().output.count("began under recipe=v1") == 1
    [folder] = Path("runs").glob("demo-*")
    assert same_weights(folder, "whole")
