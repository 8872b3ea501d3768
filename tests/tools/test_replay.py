import shutil
import tarfile
from pathlib import Path

import pytest
from harness import ROOT, column, edited_copy, read, run, same_weights

from codsworth.checkpoint.run_dir import RunDir
from codsworth.data.samples import Samples
from codsworth.data.store import Store


def test_verify_finds_a_run_of_several_ranks_identical(small):
    run([*small, "run.dir=run", "checkpoint.every=4"], ranks=2).ok()
    assert "identical: steps 5 to 8" in run(["verify", "run"]).ok().output


def test_verify_catches_a_changed_token(small, store):
    shutil.copytree(store, "store")
    run([*small, "data.dir=store", "run.dir=run"]).ok()
    folder = RunDir(Path("run"))
    _, [(start, _)] = Samples(folder.corpus(), folder.config()).at(3).rows(3)[0]
    with open("store/train-00000.bin", "r+b") as file:
        file.seek(2 * (start + 5))
        file.write(bytes([Store("store").read(start + 5, start + 6)[0] ^ 1]))
    run(["verify", "run"]).refused("first at step 3", "batch_hash", "data: ", code=1)


@pytest.mark.slow
def test_verify_catches_a_changed_optimizer_and_rerun_does_not_use_it(finished):
    edited = edited_copy("training/muon.py", "3.4445", "3.4")
    edited("verify", finished).refused("first at step 8", "code: codsworth/training/muon.py", code=1)
    assert "Packages that differ from the original's: none" in edited("rerun", finished, "run.dir=again").ok().output
    assert same_weights("again", finished)


def test_a_branched_cooldown_equals_that_schedule_from_the_start(small):
    run([*small, "train.steps=40", "train.stop_at=5", "run.dir=long"]).ok()
    cooldown = [*small, "train.steps=9", "schedule.decay_start=5"]
    run([*cooldown, "run.dir=planned"]).ok()
    branch = [*cooldown, "run.dir=branch", "init.checkpoint=long/checkpoints/step_00000005", "init.state=all"]
    run([*branch, "train.stop_at=7"]).ok()
    shutil.rmtree("long")
    run(branch).ok()
    assert same_weights("branch", "planned") and column("branch", "loss") == column("planned", "loss")
    assert read("branch/provenance.json")["parent"]["checkpoint"].endswith("long/checkpoints/step_00000005")


def test_a_branch_can_skip_batches_or_take_only_the_weights(small, finished):
    parent = f"init.checkpoint={finished}/checkpoints/step_00000002"
    for stop in (4, "null"):
        run([*small, "run.dir=skip", parent, "init.state=all", "init.skip_batches=2", f"train.stop_at={stop}"]).ok()
    assert column("skip", "batch_hash")[2:6] == column(finished, "batch_hash")[4:8]
    run([*small, "run.dir=fresh", f"init.checkpoint={finished}", "optim=adamw"]).ok()
    assert column("fresh", "batch_hash") == column(finished, "batch_hash")
    assert column("fresh", "loss")[0] < column(finished, "loss")[0] - 0.2
    run([*small, parent, "init.state=all", "optim=adamw"]).refused("optim=muon")
    run(["train", "--config", finished / "config.yaml", parent, "init.state=all"]).ok()
    assert same_weights(next(Path("runs").glob("*/summary.json")).parent, finished)
    run([*small, parent, "model.width=64"]).refused("different model")


def test_a_branch_from_a_released_mixture_goes_on_in_each_corpus():
    with tarfile.open(ROOT / "tests/formats/format-1-mixture.tar.xz") as files:
        files.extractall(filter="data")
    parent, overrides = read("expected.json")["run"], read("expected.json")["overrides"]
    keys = ["data.mixture=[{dir:more,weight:7},{dir:store,weight:3}]", "train.stop_at=5", "train.global_batch=8"]
    run(["train", *overrides, *keys, f"init.checkpoint={parent}", "init.state=all", "run.dir=branch"]).ok()

    def rows(folder, step):
        folder = RunDir(Path(folder))
        corpus = folder.corpus()
        own = Samples(corpus, folder.config(), folder.first_position(corpus)).at(step).rows(step)
        return {(corpus.folders[index].name, *span) for index, [span] in own}

    seen = set().union(*(rows(parent, step) for step in range(1, 5)))
    assert len(seen) == 56 and len(rows("branch", 5) - seen) == 8
