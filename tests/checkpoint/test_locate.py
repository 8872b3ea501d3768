"""Which folder a command finds, or makes."""

import json
import tarfile
from pathlib import Path

import pytest
from command_line import config, configs, experiment
from harness import ROOT, compose, read

from codsworth.checkpoint.locate import run_path
from codsworth.checkpoint.migrate import read_config
from codsworth.checkpoint.run_dir import RunDir
from codsworth.config.keys import changed, differing_keys
from codsworth.config.yaml_files import to_yaml
from codsworth.errors import UserError


def folders(words, command="train"):
    return [run_path(one) for one in configs(words, command)]


def leave(run, folder=None, finished=False):
    """A folder as that run would leave it after a step."""
    (folder := folder or run_path(run)).mkdir(parents=True)
    (folder / "provenance.json").write_text('{"format": 2}')
    (folder / "config.yaml").write_text(to_yaml(run))
    (folder / "metrics.jsonl").write_text(json.dumps({"step": 1, "loss": 5.0}) + "\n")
    if finished:
        (folder / "summary.json").write_text("{}")
    return folder


def under_other_defaults(run):
    return changed(run, optim={"beta2": 0.5})


def test_only_the_recipe_names_the_folder():
    def folder(*overrides):
        return run_path(compose(overrides))

    assert folder() == folder("train.micro_batch=2", "checkpoint.every=5")
    assert len({folder(), folder("seed=1"), folder("data.source=x"), folder("run.tag=b")}) == 4
    assert folder("train.bitwise=true") != folder("train.bitwise=true", "train.micro_batch=2")


def test_a_run_is_known_by_its_config_whatever_its_hash():
    folder = leave(compose("seed=1"), Path("runs/demo-0123abcd"))
    leave(compose("seed=2"), Path("runs/demo-0123abcd.old"))
    assert folders("seed=1") == folders(f"--config {folder}/config.yaml") == [folder]
    assert folders("seed=2") == [run_path(compose("seed=2"))]


def test_a_command_stops_beside_its_unfinished_run_of_other_defaults_and_both_ways_out_work():
    begun = under_other_defaults(config("+experiment=350m seed=1"))
    folder = leave(begun)
    with pytest.raises(UserError, match=rf"(?s){folder}.*optim.beta2: 0.5 there.*run.tag=NAME") as refusal:
        config("seed=1 +experiment=350m train.micro_batch=2")
    advice = str(refusal.value).partition("use ")[2].partition(". ")[0]
    assert run_path(resumed := config(advice)) == folder and not differing_keys([resumed, begun])
    assert folders("+experiment=350m seed=1 run.tag=new") != [folder]


def test_a_finished_run_of_other_defaults_is_left_alone():
    folder = leave(under_other_defaults(config("")), finished=True)
    assert folders("") == [run_path(compose())] != [folder]


@pytest.mark.parametrize(
    ("before", "now"),
    [("optim.lr=0.1", ""), ("", "optim.lr=0.1"), ("", "model=30m"), ("model.size=1e6", "model.size=2e6")],
)
def test_another_command_is_not_held_up_by_an_unfinished_neighbour(before, now):
    assert [leave(config(before))] != folders(now)


def test_an_edit_to_ones_own_experiment_is_another_command():
    assert [leave(config(experiment("seed: 1")))] != folders(experiment("seed: 2"))


@pytest.mark.parametrize("archive", ["format-1", "format-1-mixture"])
def test_the_command_of_a_released_run_of_other_defaults_names_that_run_and_nothing_else_is_held_up(archive):
    with tarfile.open(ROOT / f"tests/formats/{archive}.tar.xz") as files:
        files.extractall(filter="data")
    words, folder = read("expected.json")["overrides"], Path(read("expected.json")["run"])
    with pytest.raises(UserError, match=f"--config {folder}/config.yaml run.dir={folder}"):
        config(words)
    assert not differing_keys([config(f"--config {folder}/config.yaml run.dir={folder}"), RunDir(folder).config()])
    assert folders([*words, "optim.beta2=0.9"]) != [folder]
    (folder / "summary.json").write_text("{}")
    assert folders(words) != [folder]


def test_a_ladder_stops_beside_its_unfinished_self_of_other_defaults():
    begun = under_other_defaults(config("ladder.predict=1e6", "ladder"))
    (folder := Path("runs/demo-ladder-0123abcd")).mkdir(parents=True)
    (folder / "ladder.yaml").write_text(to_yaml(changed(begun, run={"dir": str(folder)})))
    with pytest.raises(UserError, match=f"--config {folder}/ladder.yaml run.dir={folder}"):
        config("ladder.predict=1e6", "ladder")
    assert config(f"--config {folder}/ladder.yaml", "ladder") == read_config(folder / "ladder.yaml")
    assert folders("ladder.predict=1e6 ladder.tokens_per_parameter=5", "ladder") != [folder]


def test_names_hold_the_swept_values_that_decide_the_result():
    first, same, *_ = folders("-m model=30m,tiny train.steps=5 optim.lr=0.01,0.02 log.every=1,2 run.dir=s")
    recipe = run_path(compose("model=30m train.steps=5 optim.lr=0.01")).name[-8:]
    assert first == same == Path(f"s/demo-model=30m+optim.lr=0.01-{recipe}")
    long = folders(f"-m data.source=../{'é' * 300}/a.txt,../{'é' * 300}/b.txt")
    assert all(folder.parent == Path("runs") and len(folder.name.encode()) < 80 for folder in long)
    assert "_a.txt-" in long[0].name


def test_a_run_dir_that_differs_between_the_runs_of_a_sweep_is_kept():
    assert folders("-m seed=0,1 run.name=s${seed} run.dir=${run.name}") == [Path("s0"), Path("s1")]


def test_a_folder_without_values_is_resumed():
    plain = leave(run := compose("seed=1"), Path("s", run_path(run).name))
    fresh, resumed = folders("-m seed=0,1 run.dir=s")
    assert resumed == plain and "seed=0" in fresh.name


def test_a_run_keeps_its_folder_in_a_wider_sweep_and_alone():
    begun = list(map(leave, configs("-m optim.lr=0.01,0.02")))
    assert folders("-m optim.lr=0.01,0.02 seed=0,1")[::2] == begun
    assert folders("optim.lr=0.01") == folders(f"--config {begun[0]}/config.yaml") == begun[:1]
    assert folders(f"seed=5 --config {begun[0]}/config.yaml") == [run_path(compose("optim.lr=0.01 seed=5"))]


def test_a_tag_is_not_taken_for_swept_values():
    assert [leave(config("run.tag=a=b"))] != folders("")
