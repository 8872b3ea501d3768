"""The result depends on the config, and not on the cluster or on what was interrupted."""

import shutil
import signal
import time
from pathlib import Path

import pytest
import torch
from harness import (
    Job,
    assert_same_run,
    column,
    command,
    contents,
    edited_copy,
    metrics,
    read,
    run,
    same_weights,
    stories,
    until,
    write_jsonl,
)
from soak import soak

from codsworth import TokenStore, train
from codsworth.data.store import Store
from codsworth.model import storage


@pytest.mark.parametrize(
    "extra",
    [
        ["data.mask_documents=true"],
        pytest.param([], marks=pytest.mark.slow),
        pytest.param(["data.packing=padded", "optim=adamw"], marks=pytest.mark.slow),
    ],
)
def test_any_layout_sees_the_same_batches_and_learns_the_same(small, extra):
    recipe = [*small, "train.steps=20", *extra]
    run([*recipe, "run.dir=1"]).ok()
    run([*recipe, "run.dir=2", "train.micro_batch=3", "data.num_workers=2", "train.loss_chunk=50"], ranks=2).ok()
    run([*recipe, "run.dir=3", "train.micro_batch=2", "train.activation_checkpointing=true"], ranks=3).ok()
    for other in "23":
        assert_same_run("1", other)
        assert column(other, "tokens") == column("1", "tokens")
        assert column(other, "val_loss")[-1] == pytest.approx(column("1", "val_loss")[-1], abs=1e-4)
    assert column("1", "loss")[-1] < 0.8 * column("1", "loss")[0] and len(set(column("1", "batch_hash"))) == 20


@pytest.mark.parametrize("ranks", [1, 3])
def test_resuming_twice_gives_the_same_bits(small, ranks):
    write_jsonl("short.jsonl", ["x" * 10 + " ".join(stories(30))[:1350]])  # an epoch ends exactly after step 3
    recipe = [
        *small,
        "model.dropout=0.1",
        "data.source=short.jsonl",
        f"data.val_source={write_jsonl('held.jsonl', stories(3))}",
        "data.dir=store",
        "data.tokenizer=bytes",
    ]
    assert "2.67 epochs" in run([*recipe, "run.dir=whole"], ranks).ok().output
    for stop in (3, 4, "null"):
        run([*recipe, "run.dir=broken", f"train.stop_at={stop}"], ranks).ok()
    assert same_weights("whole", "broken") and column("broken", "step") == list(range(1, 9))


def test_resuming_on_other_world_sizes_goes_on_with_the_same_batches(small, finished):
    for ranks, stop in ((2, 3), (1, 5), (3, "null")):
        run([*small, "run.dir=run", f"train.stop_at={stop}"], ranks).ok()
    assert_same_run("run", finished)


@pytest.mark.parametrize(
    "extra",
    [
        ["optim=muon", "model.dropout=0.1"],
        pytest.param(["optim=adamw"], marks=pytest.mark.exhaustive),
        pytest.param(["optim=muon", "data.packing=padded"], marks=pytest.mark.exhaustive),
        pytest.param(["optim=adamw", "data.packing=padded"], marks=pytest.mark.slow),
    ],
)
def test_bitwise_weights_are_the_same_on_any_ranks(small, extra):
    recipe = [*small, *extra, "train.bitwise=true", "train.micro_batch=5"]  # The fourth rank has nothing to do.
    for ranks in (1, 2, 3, 4):
        run([*recipe, f"run.dir={ranks}"], ranks).ok()
    for ranks, stop in ((2, 3), (3, 5), (1, "null")):
        run([*recipe, "run.dir=changing", f"train.stop_at={stop}"], ranks).ok()
    for other in ("2", "3", "4", "changing"):
        assert same_weights("1", other)
        assert all(column("1", name) == column(other, name) for name in ("loss", "grad_norm", "val_loss"))
    run([*recipe, "train.bitwise=false", "run.dir=ordinary"]).ok()
    assert_same_run("1", "ordinary")


@pytest.mark.slow
def test_random_kills_change_nothing(tmp_path):
    assert soak(tmp_path, kills=4, seed=0) == 4


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGUSR1, signal.SIGUSR2, signal.SIGINT])
def test_a_signal_to_one_rank_saves_the_same_step_on_all(small, number):
    job = Job([*small, "train.steps=100000", "run.dir=run", "data.num_workers=1"], ranks=2)
    until(lambda: len(metrics("run")) > 2)
    job.signal(number, rank=1)
    job.wait().ok()
    assert read("run/checkpoints/latest/state.json")["step"] == len(metrics("run")) and not Path("run/lock").exists()


def test_a_second_ctrl_c_stops_at_once(small):
    def stuck():
        from codsworth.training.trainer import Trainer

        Trainer.train_step = lambda *_: (Path("stuck").touch(), time.sleep(600))
        command(small)

    job = Job(stuck)
    until(Path("stuck").exists)
    job.signal(signal.SIGINT)
    time.sleep(0.5)
    job.signal(signal.SIGINT)
    assert job.wait(20).codes == [130]


def test_an_evaluation_cut_short_by_a_signal_is_done_on_resume(small, finished):
    def interrupted():
        from codsworth.model.loss import ModelWithLoss

        score = ModelWithLoss.sequence_losses
        ModelWithLoss.sequence_losses = lambda *args: (signal.raise_signal(signal.SIGTERM), score(*args))[1]
        command([*small, "run.dir=run"])

    run(interrupted).ok()
    assert column("run", "val_loss") == [None] * 8
    run([*small, "run.dir=run"]).ok()
    assert column("run", "val_loss") == column(finished, "val_loss")


def test_validation_counts_every_target_once(small, store):
    run([*small, "run.dir=run", "eval.max_tokens=1e6"], ranks=3).ok()
    model, val = storage.load("run/checkpoints/latest", False).model, Store(store, "val")
    stream = torch.tensor(val.read(0, val.tokens))
    windows = zip(stream[:-1].split(32), stream[1:].split(32))
    nats = sum(torch.nn.functional.cross_entropy(model(x[None])[0], y, reduction="sum").item() for x, y in windows)
    assert column("run", "val_loss")[-1] == pytest.approx(nats / (val.tokens - 1), abs=1e-5)
    assert column("run", "val_bpb")[-1] == pytest.approx(nats / 0.693147 / (val.tokens - 1 - val.documents), abs=1e-4)


def test_a_finished_run_says_so_and_changes_nothing(small, finished):
    before = contents(finished)
    assert "already finished" in run([*small, f"run.dir={finished}"], ranks=2).ok().output
    run([*small, f"run.dir={finished}", "seed=1", "optim.lr=0.5"]).refused("seed: 0 there, 1 now", "optim.lr")
    assert contents(finished) == before


def test_a_resume_checks_the_data_and_not_its_path(small, store, finished):
    run([*small, "run.dir=run", "train.stop_at=3"]).ok()
    write_jsonl("other.jsonl", stories(600, seed=1))
    run([*small, "run.dir=run", "data.dir=other", "data.source=other.jsonl", "data.tokenizer=bytes"]).refused(
        "other data"
    )
    shutil.copytree(store, "moved")
    run([*small, "run.dir=run", "data.dir=moved"]).ok()
    assert same_weights("run", finished)


def test_changed_source_is_named(small):
    run([*small, "run.dir=run", "train.stop_at=3"]).ok()
    output = (
        edited_copy("training/schedule.py", "import math", "import math  # edited")(*small, "run.dir=run").ok().output
    )
    assert "codsworth/training/schedule.py" in output and "run.tag" in output


def test_provenance_holds_what_ran_and_no_secret(small, store):
    run([*small, "run.dir=run"], env={"HF_TOKEN": "hush-hush", "WANDB_API_KEY": "hush-hush"}).ok()
    record = read("run/provenance.json")
    assert record["data"]["fingerprint"] == TokenStore(store).fingerprint
    assert record["versions"]["torch"].split("+")[0] == torch.__version__.split("+")[0]
    assert record["hardware"]["world_size"] == 1 and Path("run/code/codsworth/training/loop.py").exists()
    assert not any(b"hush-hush" in data for data in contents("run").values())


def test_a_second_job_on_a_live_folder_is_refused(small):
    recipe = [*small, "train.steps=100000", "run.dir=run"]
    Job(recipe)
    until(lambda: metrics("run"))
    run(recipe).refused("in use by process")


def test_a_mixture_trains_and_logs_its_epochs(small, store):
    write_jsonl("more.jsonl", stories(50, seed=2))
    mixture = f"data.mixture=[{{dir:{store},weight:3}},{{source:more.jsonl,weight:1}}]"
    assert run([*small, mixture, "run.dir=1"]).ok().output.count("epochs of") == 2
    run([*small, mixture, "run.dir=2"], ranks=2).ok()
    assert_same_run("1", "2")
    corpora = read("2/checkpoints/latest/state.json")["parts"]["data"]["corpora"]
    assert [corpus["rows"] for corpus in corpora] == [84, 28]
    shown = run(["inspect", "1", "--step", "2"]).ok().output
    assert shown.count("--- sequence") == 14 and shown.count("of " + str(store)) in (10, 11)


def test_train_is_callable_from_python_twice(small, finished):
    first, second = run(lambda: (train(small[1:]), train([*small[1:], "run.tag=again"])), ranks=2).ok().values[0]
    assert first != second and same_weights(first, second)
    assert_same_run(first, finished)


def test_bf16_and_bf16_reduction_stay_close_to_fp32(small, finished):
    run([*small, "run.dir=run", "train.precision=bf16", "train.reduce_dtype=bf16"], ranks=2).ok()
    assert_same_run("run", finished, tolerance=0.05)
    assert column("run", "loss") != column(finished, "loss")


def test_traces_and_layer_norms_are_options(small, finished):
    run([*small, "run.dir=run", "log.profile=[2]", "log.layer_norms=true"]).ok()
    assert read("run/traces/step2-rank0.json")["traceEvents"] and same_weights("run", finished)
    assert all(
        metrics("run")[0][name] > 0 for name in ("grad_norm/layer_1", "update_norm/layer_0", "data_s", "optimizer_s")
    )
