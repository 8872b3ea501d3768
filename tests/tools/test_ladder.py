"""Real ladders, with rungs of a few steps."""

import json
import shlex
import shutil
import signal
import tarfile
from pathlib import Path

import pytest
import yaml
from harness import ROOT, Job, assert_same_run, call, column, contents, metrics, read, run, stories, until, write_jsonl

from codsworth.config.keys import changed
from codsworth.errors import UserError
from codsworth.tools import ladder as train_ladder
from codsworth.tools.compare import compare, report
from codsworth.tools.inspect import inspect

SIZES = (2000, 3000, 4500)


@pytest.fixture(scope="module")
def words(store):
    return [
        *("ladder", f"ladder.sizes={list(SIZES)}", "ladder.tokens_per_parameter=1", "ladder.predict=9000"),
        *(f"data.dir={store}", "train.seq_len=32", "train.global_batch=8", "schedule.warmup=2", "train.threads=1"),
        *("eval.every=0", "eval.max_tokens=1000"),
    ]


@pytest.fixture(scope="module")
def whole(words, tmp_path_factory):
    """A ladder to read, and not to change."""
    folder = tmp_path_factory.mktemp("ladder") / "D"
    call(*words, f"run.dir={folder}").ok()
    return folder


def test_a_ladder_leaves_its_results_and_a_command_for_the_predicted_run(whole, capsys):
    found = read(whole / "ladder.json")
    assert found["format"] == 1 and found["low"] < found["predicted_bpb"] < found["high"]
    for size, rung in zip(SIZES, found["rungs"], strict=True):
        summary = read(whole / f"size-{size}/summary.json")
        assert all(rung[name] == summary[name] for name in ("val_bpb", "tokens"))
        assert rung["flops"] == pytest.approx(summary["flops"], rel=0.02)
    assert (whole / "ladder.png").read_bytes().startswith(b"\x89PNG")
    inspect(whole, None)
    for text in (capsys.readouterr().out, (whole / "ladder.md").read_text()):
        assert f"{found['predicted_bpb']:.4f}" in text and "too few steps" in text
    predicted = yaml.safe_load(call(*shlex.split(found["command"])[1:], "--cfg", "job").ok().output)
    assert predicted["train"]["steps"] == found["predicted_run"]["steps"] == 36 and predicted["run"]["dir"] is None
    report([whole], Path("sizes.svg"), "parameters", ["val_bpb"])
    assert Path("sizes.svg").exists()


def test_a_ladder_goes_on_after_a_signal_on_two_ranks_and_trains_only_what_is_new(words, whole, capsys):
    shutil.copytree(whole, "D", symlinks=True)
    before = contents("D/size-2000")
    for size in SIZES[1:]:
        shutil.rmtree(f"D/size-{size}")
    words = [*words, "run.dir=D", "ladder.predict=12000"]
    job = Job(words)
    until(lambda: Path("D/size-3000/lock").exists())
    job.signal(signal.SIGSTOP)
    run(words).refused("D is in use")
    job.signal(signal.SIGTERM)
    job.signal(signal.SIGCONT)
    assert "ladder has not finished" in job.wait().ok().output
    assert not Path("D/ladder.json").exists() and not metrics("D/size-4500")
    inspect(Path("D"), None)
    assert "size 4,500 has not begun" in capsys.readouterr().out

    assert run(words, ranks=2).ok().output.count("Predicted for") == 1
    assert contents("D/size-2000") == before and read("D/ladder.json")["predicted_run"]["size"] == 12000
    assert_same_run("D/size-4500", whole / "size-4500")


def test_a_rung_that_diverges_is_left_out(words, whole, monkeypatch):
    shutil.copytree(whole, "D", symlinks=True, ignore=shutil.ignore_patterns("code"))
    train = train_ladder.train
    monkeypatch.setattr(train_ladder, "train", lambda rung: train(changed(rung, optim={"lr": 1e5, "gain_lr": 1e5})))
    call(*words, "run.dir=D", f"ladder.sizes={[2500, *SIZES]}").ok()
    found = read("D/ladder.json")
    assert found["rungs"][1]["state"] == "diverged" and any("diverged" in line for line in found["warnings"])
    assert found["predicted_bpb"] == read(whole / "ladder.json")["predicted_bpb"]


def test_a_folder_that_is_something_else_is_refused(words, whole, small, finished, store):
    for more, message in [
        ([f"run.dir={finished}"], "not a ladder's folder"),
        ([f"run.dir={finished.parent}"], "has a run/provenance.json"),
        ([f"run.dir={store}"], "has a store.json"),
        ([f"run.dir={whole}", "seed=1", "ladder.sizes=[5e3,6e3,7e3]"], "seed: 0 there, 1 now"),
        ([f"run.dir={whole}", "ladder.tokens_per_parameter=2"], "tokens_per_parameter: 1.0 there, 2.0 now"),
        ([f"run.dir={whole}", "eval.max_tokens=500"], "eval.max_tokens"),
    ]:
        call(*words, *more).refused(message)
    other = write_jsonl("other.jsonl", stories(100, seed=1))
    data = [f"data.source={other}", "data.tokenizer=bytes", "data.dir=other"]
    call(*words, f"run.dir={whole}", *data).refused("trained on other data")
    call(*small, f"run.dir={whole}").refused("has a ladder.yaml")
    call(*words, "run.dir=empty", "ladder.fit_only=true").refused("no ladder to fit")


def test_two_ladders_are_compared_on_one_validation_text_only(whole, capsys):
    shutil.copytree(whole, "better", ignore=shutil.ignore_patterns("size-*"))
    found = read("better/ladder.json")
    for rung, gain in zip(found["rungs"], (0, 0.2, 0.4)):
        rung["val_bpb"] *= 1 - gain
    Path("better/ladder.json").write_text(json.dumps(found))
    compare([whole, Path("better")], Path("gain.json"))
    *rungs, predicted = read("gain.json")
    assert [rung["gain_percent"] for rung in rungs] == pytest.approx([0, 20, 40])
    assert predicted["size"] == 9000 and predicted["gain_percent"] > 20 and "gain grows" in capsys.readouterr().out
    Path("better/ladder.json").write_text(json.dumps(found | {"validation": {"text": "other", "sample": "other"}}))
    with pytest.raises(UserError, match="different validation text"):
        compare([whole, Path("better")])


def test_a_released_ladder_opens_and_its_command_resumes_it(capsys):
    with tarfile.open(ROOT / "tests/formats/ladder-1.tar.xz") as files:
        files.extractall(filter="data")
    expected = read("expected.json")
    half_done, released = Path(expected["half_done"]), Path(expected["finished"])
    inspect(released, None)
    assert f"{read(released / 'ladder.json')['predicted_bpb']:.4f}" in capsys.readouterr().out

    finished_rung = contents(half_done / "size-2000")
    call("ladder", *expected["overrides"]).ok()  # found by its default name
    assert list(Path("runs").glob("*ladder*")) == [half_done] and contents(half_done / "size-2000") == finished_rung
    assert read(half_done / "size-3000/provenance.json")["launches"][-1]["after_step"] == 10
    assert_same_run(half_done / "size-3000", released / "size-3000")
    assert column(half_done / "size-4500", "batch_hash") == column(released / "size-4500", "batch_hash")
    compare([released, half_done], Path("gain.json"))
    assert [row["gain_percent"] for row in read("gain.json")[:2]] == pytest.approx([0, 0], abs=0.01)


def test_submit_sends_the_rungs_as_an_array_and_then_fits_without_gpus(words):
    words = [word for word in words if not word.startswith("data.")]
    output = call("submit", *words, f"data.source={ROOT}/LICENSE", "run.dir=D", "cluster.dry_run=true").ok().output
    _, _, train, fit = output.split("#!/bin/bash")
    assert "--array=0-2" in train and "--gpus-per-node=8" in train and "afterok:PREPARE_JOB" in train
    assert "afterany:TRAIN_JOB" in fit and "--gpus" not in fit and "--ntasks-per-node=1" in fit
    assert not Path("D").exists()


@pytest.mark.slow
def test_a_submitted_ladder_ends_as_one_that_is_run_directly(words, whole):
    call("submit", *words, "run.dir=D", "cluster=local").ok()
    assert read("D/ladder.json")["predicted_bpb"] == pytest.approx(read(whole / "ladder.json")["predicted_bpb"])
