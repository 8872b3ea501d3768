import shutil
from pathlib import Path

import pytest
from harness import call, edited_copy, run, same_weights

from codsworth.checkpoint.run_dir import RunDir
from codsworth.data.dataset import TrainData
from codsworth.data.store import Store


@pytest.mark.slow
def test_verify_finds_a_run_of_several_ranks_identical(small):
    run([*small, "run.dir=run", "checkpoint.every=4"], ranks=2).ok()
    assert "identical: steps 5 to 8" in call("verify", "run").ok().output


@pytest.mark.slow
def test_verify_catches_a_changed_token(small, store):
    shutil.copytree(store, "store")
    call(*small, "data.dir=store", "run.dir=run").ok()
    folder = RunDir(Path("run"))
    _, [(start, _)] = TrainData(folder.corpus(), folder.config()).dataset(3).locate(3)[0]
    with open("store/train-00000.bin", "r+b") as file:
        file.seek(2 * (start + 5))
        file.write(bytes([Store("store").read(start + 5, start + 6)[0] ^ 1]))
    call("verify", "run").refused("first at step 3", "batch_hash", "data: ", code=1)


@pytest.mark.slow
@pytest.mark.slow
def test_verify_catches_a_changed_optimizer_and_rerun_does_not_use_it(finished):
    edited = edited_copy("training/muon.py", "3.4445", "3.4")
    edited("verify", finished).refused("first at step 8", "code: codsworth/training/muon.py", code=1)
    assert "Packages that differ from the original's: none" in edited("rerun", finished, "run.dir=again").ok().output
    assert same_weights("again", finished)
