"""Runs as people handle them: moved, copied, and started in a folder that was theirs."""

import shutil
from pathlib import Path

import pytest
from harness import Job, column, contents, metrics, read, run, same_weights, until


@pytest.mark.slow
def test_a_run_that_was_moved_with_its_store_is_still_read(small, store):
    shutil.copytree(store, "old/data/store")
    run([*small, "data.dir=old/data/store", "run.dir=old/runs/a", "checkpoint.every=4"]).ok()
    Path("old").rename("new")
    assert "--- sequence 13" in run(["inspect", "new/runs/a", "--step=2"]).ok().output
    assert "identical" in run(["verify", "new/runs/a"]).ok().output
    run(["eval", "eval.model=new/runs/a", "eval.max_tokens=2000", "eval.output=v"]).ok()
    assert read("v")["val"]["val_loss"] == pytest.approx(column("new/runs/a", "val_loss")[-1], abs=1e-5)
    shutil.rmtree("new/data")
    run(["inspect", "new/runs/a", "--step=2"]).refused("old/data/store is gone")


@pytest.mark.parametrize("link", ["a folder", "lost", "a text file"])
def test_a_copy_gets_its_latest_link_back(small, finished, link):
    shutil.copytree(finished, "run", ignore=None if link == "a folder" else shutil.ignore_patterns("latest"))
    if link == "a text file":  # as a zip archive stores a link
        Path("run/checkpoints/latest").write_text("step_00000008")
    run(["sample", "run/checkpoints/latest", "--max-tokens=1"]).ok()
    assert "already finished" in run([*small, "run.dir=run"]).ok().output and same_weights("run", finished)
    Path("run/summary.json").unlink()
    Path("run/checkpoints/step_00000008/state.json").write_text("damaged")
    run([*small, "run.dir=run"]).ok()
    assert Path("run/checkpoints/latest").readlink().name == "step_00000008" and same_weights("run", finished)


@pytest.mark.parametrize("name", ["plan.json", "report.png", "summary.json", "provenance.json", "lock"])
def test_a_folder_of_the_users_is_never_written_over(small, name):
    Path("mine").mkdir()
    Path("mine", name).write_text('{"mine": true}')
    run([*small, "run.dir=mine"]).refused(name)
    assert contents("mine") == {name: b'{"mine": true}'}


def test_a_copy_of_a_live_run_is_not_in_use(small):
    recipe = [*small, "train.steps=100000", "checkpoint.minutes=0"]
    Job([*recipe, "run.dir=live"])
    until(lambda: metrics("live"))
    shutil.copytree("live", "copy")
    run([*recipe, "run.dir=copy", "train.stop_at=2"]).ok()
    assert Path("live/lock").exists() and len(metrics("copy")) == 2


@pytest.mark.parametrize(
    ("words", "advice"),
    [
        ("sample {run}/checkpoints", "holds no model"),
        ("eval eval.model={run}/checkpoints", "holds no model"),
        ("export {run} --output model.onnx", "writes no .onnx"),
        ("ladder ladder.predict=1M", "ladder.predict='1M' must be"),
        ("ladder ladder.sizes=[10k,20k,40k]", "a valid integer"),
    ],
)
def test_a_near_miss_is_told_what_was_meant(finished, words, advice):
    run(words.format(run=finished).split()).refused(advice)


def test_a_branch_of_another_shape_is_told_its_parents(small, finished):
    branch = [*small, f"init.checkpoint={finished}", "model.layers=3", "model.tied=false"]
    run(branch).refused("add model.layers=2 model.width=32", "model.tied=true")
