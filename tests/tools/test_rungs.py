"""What a ladder's command line stands for."""

from dataclasses import replace
from pathlib import Path

import pytest
from command_line import configs
from harness import compose

from codsworth.checkpoint.locate import run_path
from codsworth.config.keys import differing_keys
from codsworth.config.stages import stages, total_tokens
from codsworth.config.yaml_files import to_yaml
from codsworth.errors import UserError
from codsworth.ladder.rungs import predicted_run, rungs


def ladders(words):
    return configs(words, "ladder")


@pytest.mark.parametrize("settings", ["train.seq_len=64 optim=adamw", "model=sized model.heads=2 model.tied=false"])
def test_rungs_and_the_predicted_run_are_what_model_sized_would_train(settings):
    [ladder] = ladders(f"ladder.sizes=[8e4,2e4,4e4] ladder.tokens_per_parameter=7.5 ladder.predict=1e6 {settings}")
    runs = rungs(ladder) | {10**6: predicted_run(ladder)}
    assert list(runs) == [20_000, 40_000, 80_000, 10**6]
    for size in (40_000, 10**6):
        by_hand = compose(f"{settings} model=sized model.size={size} train.tokens={int(7.5 * size)}".split())
        assert not differing_keys([runs[size], by_hand])


def test_an_experiment_is_predicted_at_its_own_size_and_length_by_rungs_that_are_not_starved():
    [ladder] = ladders("+experiment=350m")
    experiment, target = compose(["+experiment=350m"]), predicted_run(ladder)
    assert ladder.ladder.predict == 252e6 and total_tokens(target) == pytest.approx(total_tokens(experiment), rel=0.01)
    assert target.train.global_batch == experiment.train.global_batch
    assert 0.01 < sum((size / 252e6) ** 2 for size in rungs(ladder)) < 0.06
    for size, rung in rungs(ladder).items():
        assert rung.train.steps > 500 and rung.train.global_batch % 8 == 0
        assert total_tokens(rung) == pytest.approx(size * ladder.ladder.tokens_per_parameter, rel=0.01)
    as_typed = rungs(replace(ladder, ladder=replace(ladder.ladder, scale_batch=False)))
    assert {rung.train.global_batch for rung in as_typed.values()} == {256}


def test_a_short_rung_keeps_the_shape_of_a_batch_ramp_and_gets_past_its_warmup():
    ramp = "train.seq_len=1024 train.global_batch=64 train.stages=[{from_share:0.5,global_batch:256}]"
    [ladder] = ladders(f"ladder.sizes=[1e6,2e6,4e6] ladder.predict=1e8 schedule.warmup=2000 {ramp}")
    rung = rungs(ladder)[2_000_000]
    assert [stage.global_batch for stage in stages(rung)] == [16, 64] and rung.schedule.warmup == rung.train.steps // 4


def test_other_sizes_keep_the_folder_and_the_rungs_and_other_settings_do_not():
    one, wider = ladders("-m ladder.predict=1e6,2e6")
    shared = rungs(one).keys() & rungs(wider).keys()
    assert len(shared) == 4 and all(rungs(one)[size] == rungs(wider)[size] for size in shared)
    swept = ladders("-m ladder.predict=1e6 ladder.tokens_per_parameter=20,10 seed=0,1 run.dir=all")
    assert len(set(map(run_path, swept))) == 4 and run_path(swept[0]) == Path("all", run_path(one).name)


def test_a_saved_ladder_is_the_same_ladder():
    [ladder] = ladders("model.size=3e6 model.layers=3 train.tokens=3e7")
    assert (ladder.ladder.tokens_per_parameter, ladder.ladder.keep) == (pytest.approx(10, rel=0.02), ("layers",))
    Path("saved.yaml").write_text(to_yaml(ladder))
    assert ladders("--config saved.yaml") == [ladder]


def test_a_length_or_size_that_the_ladder_replaces_is_named(warned):
    ladders("ladder.predict=1e6 model.size=2e6 train.steps=50 optim.lr=0.01 train.stop_at=5000")
    assert [line.split(" has no effect")[0] for line in warned] == ["model.size", "train.steps"]


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ("ladder.sizes=[2e4,4e4,4e4]", "3 different sizes"),
        ("ladder.sizes=[0,2e4,4e4]", "greater than or equal to 1000"),
        ("ladder.predict=10", "ladder.predict=10 must"),
        ("ladder.predict=2e4", "has 1 below 20,000"),
        ("ladder.keep=[depth]", "no key of the model's shape"),
        ("ladder.predict=1e6 model=stock model.name=x", "model.name names a model of one size"),
        ("init.checkpoint=x", "init.checkpoint names a model"),
        ("schedule.decay_start=5", "schedule.decay"),
        ("train.stages=[{from_step:5,seq_len:64}]", "from_share"),
    ],
)
def test_what_cannot_be_scaled_is_refused(words, message):
    with pytest.raises(UserError, match=message):
        ladders(words)
