import shutil
import tarfile
from pathlib import Path

import pytest
from harness import ROOT, call, column, read, same_weights, stories, write_jsonl

from codsworth.checkpoint.run_dir import RunDir
from codsworth.data.dataset import TrainData


def test_a_branched_cooldown_equals_that_schedule_from_the_start(small):
    call(*small, "train.steps=40", "train.stop_at=5", "run.dir=long").ok()
    cooldown = [*small, "train.steps=9", "schedule.decay_start=5"]
    call(*cooldown, "run.dir=planned").ok()
    branch = [*cooldown, "run.dir=branch", "init.checkpoint=long/checkpoints/step_00000005", "init.state=all"]
    call(*branch, "train.stop_at=7").ok()
    shutil.rmtree("long")
    call(*branch).ok()
    assert same_weights("branch", "planned") and column("branch", "loss") == column("planned", "loss")
    assert read("branch/provenance.json")["parent"]["checkpoint"].endswith("long/checkpoints/step_00000005")


@pytest.mark.slow
def test_a_branch_can_skip_batches_or_take_only_the_weights(small, finished):
    parent = f"init.checkpoint={finished}/checkpoints/step_00000002"
    for stop in (4, "null"):
        call(*small, "run.dir=skip", parent, "init.state=all", "init.skip_batches=2", f"train.stop_at={stop}").ok()
    assert column("skip", "batch_hash")[2:6] == column(finished, "batch_hash")[4:8]
    call(*small, "run.dir=fresh", f"init.checkpoint={finished}", "optim=adamw").ok()
    assert not set(column("fresh", "batch_hash")) & set(column(finished, "batch_hash"))
    assert column("fresh", "loss")[0] < column(finished, "loss")[0] - 0.2
    call(*small, parent, "init.state=all", "optim=adamw").refused("optim=muon")
    call("train", "--config", finished / "config.yaml", parent, "init.state=all").ok()
    assert same_weights(next(Path("runs").glob("*/summary.json")).parent, finished)
    call(*small, parent, "model.width=64").refused("different model")


def test_a_branch_from_a_released_mixture_goes_on_in_each_corpus():
    with tarfile.open(ROOT / "tests/formats/format-1-mixture.tar.xz") as files:
        files.extractall(filter="data")
    parent, overrides = read("expected.json")["run"], read("expected.json")["overrides"]
    keys = ["data.mixture=[{dir:more,weight:7},{dir:store,weight:3}]", "train.stop_at=5", "train.global_batch=8"]
    call("train", *overrides, *keys, f"init.checkpoint={parent}", "init.state=all", "run.dir=branch").ok()

    def rows(folder, step):
        folder = RunDir(Path(folder))
        corpus = folder.corpus()
        own = TrainData(corpus, folder.config(), folder.first_position(corpus)).dataset(step).locate(step)
        return {(corpus.folders[index].name, *span) for index, [span] in own}

    seen = set().union(*(rows(parent, step) for step in range(1, 5)))
    assert len(seen) == 56 and len(rows("branch", 5) - seen) == 8


def config_of(folder):
    return RunDir(Path(folder)).config()


QUICK = ["train.threads=1", "train.global_batch=14", "train.steps=3", "eval.max_tokens=500"]


@pytest.mark.parametrize("saved", [[], ["--config", "parent/config.yaml"]])
def test_a_branch_needs_no_keys_to_go_on_from_its_parents_model_and_data(small, saved):
    staged = [*small, "train.stages=[{from_step:3,seq_len:64,rope_theta:1e6}]"]
    call(*staged, "train.steps=4", "run.dir=parent").ok()
    call(*staged, "train.steps=7", "run.dir=longer").ok()
    branch = ["train", *saved, *QUICK, "init.checkpoint=parent"]
    call(*branch, "train.stop_at=1").ok()
    shutil.rmtree("parent/checkpoints")
    assert "Resuming" in call(*branch).ok().output

    [folder] = Path("runs").iterdir()
    config, model = config_of(folder), read(folder / "checkpoints/latest/config.json")
    assert (model["hidden_size"], model["rope_theta"], model["max_position_embeddings"]) == (32, 1e6, 64)
    assert column(folder, "batch_hash") == column("longer", "batch_hash")[4:]
    assert max(column(folder, "lr")) <= config.optim.lr <= max(column("parent", "lr")) / 4


def test_a_branch_with_all_state_is_its_parents_run_again_with_the_stages_to_come(small, store):
    mixture = f"data.mixture=[{{dir:{store}}},{{dir:{store},weight:0}}]"
    stages = "train.stages=[{from_step:2,weights:[1,3],global_batch:6},{from_step:6,seq_len:64}]"
    call(*small, mixture, stages, "optim=adamw", "checkpoint.keep_every=3", "run.dir=parent").ok()
    keys = ["init.state=all", "train.steps=8", "train.threads=1", "run.dir=branch"]
    call("train", "init.checkpoint=parent/checkpoints/step_00000003", *keys).ok()
    assert same_weights("branch", "parent")
    keys = ["train", "init.checkpoint=parent", *QUICK, "train.stop_at=1"]
    call(*keys, "train.stages=[{from_step:2,weights:[1,1]}]").ok()
    call(*keys, "train.stages=[{from_step:2,weights:[1,1,1]}]").refused("data.mixture has 2 corpora")


def test_a_finished_run_is_extended_from_before_its_decay(small):
    call(*small, "schedule.decay=0.5", "run.dir=short").ok()
    call(*small, "schedule.decay=0.5", "train.steps=12", "run.dir=planned").ok()
    extend = ["train", "init.state=all", "train.steps=12", "train.threads=1"]
    call(*extend, "init.checkpoint=short", "run.dir=extended").ok()
    assert same_weights("extended", "planned")
    call(*extend, "init.checkpoint=short/checkpoints/step_00000008").refused("would jump", "before the decay")


def test_a_branch_that_has_not_saved_keeps_to_the_checkpoint_that_it_began_from(small):
    parent = [*small, "run.dir=parent", "checkpoint.keep=9"]
    branch = ["train", *QUICK, "init.checkpoint=parent", "run.dir=branch", "train.stop_at=1"]
    call(*parent, "train.stop_at=3").ok()
    call(*branch).ok()
    losses = column("branch", "loss")
    call(*parent).ok()
    shutil.rmtree("branch/checkpoints")  # as if it had been killed
    call(*branch).ok()
    assert column("branch", "loss") == losses

    for file in Path("parent").glob("checkpoints/*/tokenizer.json"):
        file.write_text("damaged")
    call(*branch, "train.stop_at=1").ok()
    shutil.rmtree("branch/checkpoints")
    shutil.rmtree("parent/checkpoints/step_00000003")
    call(*branch).refused("step_00000003, which it branched from, is gone")


def test_a_branch_from_a_released_run_reads_its_parents_store_and_not_a_new_one():
    with tarfile.open(ROOT / "tests/formats/format-3-plain.tar.xz") as files:
        files.extractall(filter="data")
    parent = read("expected.json")["run"]
    call("train", *QUICK, f"init.checkpoint={parent}", "run.dir=branch").ok()
    assert RunDir(Path("branch")).corpus().fingerprint == RunDir(Path(parent)).corpus().fingerprint


def test_more_batches_than_can_be_packed_are_not_skipped(small):
    call(*small, "data.packing=whole", "init.skip_batches=1e12").refused("init.skip_batches is over its limit")


def test_a_checkpoint_that_was_copied_from_its_run_needs_its_data_named(finished, store):
    shutil.copytree(finished / "checkpoints/latest", "copy")
    call("train", "init.checkpoint=copy").refused("its data is unknown")
    call("train", "init.checkpoint=copy", f"data.dir={store}", *QUICK, "run.dir=branch").ok()
    assert config_of("branch").model.width == 32
    assert "28,864 parameters" in call("plan", f"init.checkpoint={finished}").ok().output


def test_no_score_that_is_ranked_counts_what_a_parent_has_trained_on(small):
    write_jsonl("a.jsonl", [{"body": text} for text in stories(100)])
    keys = ["data.source=a.jsonl", "data.text_field=body", "data.tokenizer=bytes", "train.steps=2"]
    call(*small[:-1], *keys, "run.dir=parent").ok()
    more = ["data.source=a.jsonl", "data.val_fraction=0.5", "run.dir=branch"]
    assert "are trained on too, and so are not scored" in call("train", "init.checkpoint=parent", *QUICK, *more).output
    assert "has trained on" in call("eval", "eval.model=branch", "data.val_source=a.jsonl", keys[1]).ok().output
    assert "@" not in call("compare", "branch").ok().output


def test_a_checkpoint_that_is_named_as_a_pretrained_model_keeps_its_history(small):
    write_jsonl("a.jsonl", stories(100))
    write_jsonl("b.jsonl", stories(40, seed=3))
    write_jsonl("seen.jsonl", stories(100)[:20])
    call(*small[:-1], "data.source=a.jsonl", "data.val_source=b.jsonl", "data.tokenizer=bytes", "run.dir=run").ok()
    keys = ["model=pretrained", "model.name=run/checkpoints/latest", "data.source=b.jsonl"]
    call("train", *keys, "data.val_source=seen.jsonl").refused("Every validation document")
