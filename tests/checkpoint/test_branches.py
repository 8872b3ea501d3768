import shutil
import tarfile
from pathlib import Path

import pytest
from harness import ROOT, call, column, read, same_weights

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
    assert column("fresh", "batch_hash") == column(finished, "batch_hash")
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
