import os
import resource
import shutil
import signal
from pathlib import Path

import pytest
from harness import command, flip_byte, run, same_weights

from codsworth.checkpoint.checkpoints import read_state, steps_in


def test_retention_keeps_the_last_every_nth_and_the_one_before_the_decay(small):
    keys = ["checkpoint.every=1", "checkpoint.keep=2", "checkpoint.keep_every=4", "checkpoint.keep_weights_only=true"]
    run([*small, "run.dir=run", "train.steps=12", "schedule.decay_start=5", *keys]).ok()
    root = Path("run/checkpoints")
    assert steps_in(root) == [4, 5, 8, 11, 12] and os.readlink(root / "latest") == "step_00000012"
    assert [read_state(file.parent)["step"] for file in sorted(root.glob("step_*/optimizer.safetensors"))] == [
        5,
        11,
        12,
    ]


def test_saves_by_the_clock_are_agreed(small):
    run([*small, "run.dir=run", "checkpoint.minutes=1e-9", "checkpoint.keep=9"], ranks=2).ok()
    assert steps_in(Path("run/checkpoints")) == list(range(1, 9))


@pytest.mark.parametrize("name", ["model.safetensors", "optimizer.safetensors", "state.json", "config.json"])
@pytest.mark.parametrize("damage", [lambda path: flip_byte(path, 40), lambda path: os.truncate(path, 20)])
def test_a_damaged_checkpoint_is_set_aside_and_the_one_before_is_used(small, finished, name, damage):
    shutil.copytree(finished, "run", symlinks=True, ignore=shutil.ignore_patterns("summary.json"))
    damage(f"run/checkpoints/step_00000008/{name}")
    output = run([*small, "run.dir=run"]).ok().output
    assert "is damaged" in output and "Resuming from run/checkpoints/step_00000006" in output
    assert len(list(Path("run/checkpoints").glob("damaged_*"))) == 1 and same_weights("run", finished)


def test_a_write_that_does_not_fit_ends_all_ranks_and_loses_nothing(small, finished):
    def without_room():
        signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
        resource.setrlimit(resource.RLIMIT_FSIZE, (50_000, 50_000))
        command([*small, "run.dir=run", "checkpoint.every=1"])

    run([*small, "run.dir=run", "train.stop_at=2"]).ok()
    run(without_room, ranks=2).refused("run/checkpoints/step_00000003", "disk is full", code=1)
    assert sorted(os.listdir("run/checkpoints")) == ["latest", "step_00000002"]
    run([*small, "run.dir=run"]).ok()
    assert same_weights("run", finished)


@pytest.mark.parametrize("file", ["provenance.json", "checkpoints/latest/state.json"])
def test_a_newer_format_is_refused(small, file):
    run([*small, "run.dir=run", "train.stop_at=2"]).ok()
    path = Path("run", file)
    path.write_text(path.read_text().replace('"format": 3', '"format": 4'))
    run([*small, "run.dir=run"]).refused("Upgrade Codsworth")
    assert steps_in(Path("run/checkpoints")) == [2]
