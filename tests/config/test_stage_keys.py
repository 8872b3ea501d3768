import random
from pathlib import Path

import pytest
from harness import compose

from codsworth.checkpoint.locate import run_path
from codsworth.checkpoint.migrate import read_config
from codsworth.config.checks import unused_key_warnings
from codsworth.config.stages import Stage, stages, total_tokens
from codsworth.config.yaml_files import to_yaml
from codsworth.errors import UserError

MIXTURE = "data.mixture=[{dir:a,weight:7},{dir:b,weight:3}]"


def test_each_entry_changes_what_it_names_from_its_step_on():
    entries = "[{from_step:11,global_batch:8,weights:[0,1]},{from_share:0.8,seq_len:256,rope_theta:1e5}]"
    assert stages(compose(["train.global_batch=16", MIXTURE, "train.steps=20", f"train.stages={entries}"])) == [
        Stage(range(1, 11), 16, 128, (7, 3), 1e4),
        Stage(range(11, 17), 8, 128, (0, 1), 1e4),
        Stage(range(17, 21), 8, 256, (0, 1), 1e5),
    ]


@pytest.mark.parametrize("seed", range(3))
def test_tokens_are_rounded_up_to_a_whole_step_whatever_the_stages(seed):
    draw = random.Random(seed)
    entries = [{"from_step": 3, "global_batch": draw.randint(1, 20)}, {"from_share": 0.6, "seq_len": 512}]
    tokens = draw.randint(10**5, 10**7)
    config = compose({"train": {"tokens": tokens, "stages": entries}})
    shorter = compose({"train": {"steps": config.train.steps - 1, "stages": entries}})
    assert total_tokens(shorter) < tokens <= total_tokens(config)


def test_a_run_that_is_too_short_for_its_shares_says_so():
    entries = "[{from_share:0.5,seq_len:8},{from_share:0.6,global_batch:4},{from_share:0.9,seq_len:2}]"
    config = compose(["train.global_batch=16", "train.steps=2", f"train.stages={entries}"])
    assert [(stage.seq_len, stage.global_batch) for stage in stages(config)] == [(128, 16), (8, 4)]
    assert [line[:15] for line in unused_key_warnings(config, {}, ["train"])] == ["train.stages[0]", "train.stages[2]"]


def test_stages_have_one_spelling_and_survive_being_saved():
    typed = compose(["train.stages=[{rope_theta:100000,from_step:1e1}]"])
    assert run_path(typed) == run_path(compose({"train": {"stages": [{"from_step": 10, "rope_theta": "1e5"}]}}))
    Path("saved.yaml").write_text(to_yaml(typed))
    assert read_config(Path("saved.yaml")) == typed
    Path("saved.yaml").write_text(to_yaml(typed).replace("- from_step", "- lr: 3\n    from_step"))
    assert list(read_config(Path("saved.yaml")).foreign) == ["train.stages"]


@pytest.mark.parametrize(
    ("overrides", "words"),
    [
        ("train.stages=[5]", "must be a valid dictionary"),
        ("train.stages=[{from_step:5,seqlen:8}]", r"stages\[0\] has seqlen.*Did you mean seq_len"),
        ("train.stages=[{seq_len:8}]", "either from_step or from_share"),
        ("train.stages=[{from_step:5,from_share:0.5,seq_len:8}]", "either from_step or from_share"),
        ("train.stages=[{from_step:5}]", "changes nothing"),
        ("train.stages=[{from_step:0,seq_len:8}]", r"stages\[0\].from_step=0 must be greater than or equal to 1"),
        ("train.stages=[{from_share:80,seq_len:8}]", "less than 1"),
        ("train.stages=[{from_step:5,global_batch:1.5}]", "valid integer"),
        ("train.stages=[{from_step:5,global_batch:1e9}]", "limit of 1,048,576"),
        ("train.stages=[{from_step:301,seq_len:8}]", "the run ends at step 300"),
        ("train.stages=[{from_step:9,seq_len:8},{from_step:5,seq_len:4}]", r"stages\[1\] begins at step 5.*in order"),
        ("train.stages=[{from_share:0.5,seq_len:8},{from_share:0.5,seq_len:4}]", "its own beginning"),
        ("train.stages=[{from_step:5,seq_len:127}]", "divide the longest"),
        ("train.stages=[{from_step:5,weights:[1,2]}]", "2 weights, and data.mixture has 0"),
        (f"train.stages=[{{from_step:5,weights:[1]}}] {MIXTURE}", "1 weights, and data.mixture has 2"),
        (f"train.stages=[{{from_step:5,weights:[0,0]}}] {MIXTURE}", "nothing to train on"),
        (f"train.stages=[{{from_step:5,weights:[-1,2]}}] {MIXTURE}", "greater than or equal to 0"),
        (f"train.stages=[{{from_step:5,weights:3}}] {MIXTURE}", "a list such as"),
        ("train.stages=[{from_step:5,rope_theta:5}] +model.factory._target_=p.Net", "model.factory"),
        ("data.mixture=[{dir:a},{dir:b,weight:0}]", r"mixture\[1\] would never be read"),
        ("data.mixture=[{dir:a,name:x},{dir:b,name:x}]", "'x' cannot name a corpus"),
        ("data.mixture=[{dir:a,name:x/y}]", "cannot name a corpus"),
        ("init.continue_data=true", "Set init.checkpoint"),
    ],
)
def test_a_bad_stage_is_refused_with_its_place_and_the_fix(overrides, words):
    with pytest.raises(UserError, match=words):
        compose(overrides.split())
