"""Each rank as a client of NFS, which remembers that a name was missing until the folder that holds it is opened."""

import errno
import os
import sys
from pathlib import Path

import pytest
from harness import SMALL, command, metrics, run, stories, write_jsonl

from codsworth.checkpoint import checkpoints
from codsworth.prepare import parts


def remember_misses():
    missing, stat, here = set(), os.stat, os.getcwd()

    def look_up(name):
        path = "" if isinstance(name, int) else os.path.abspath(os.fsdecode(name))
        if not path.startswith(f"{here}/"):
            return
        look_up(os.path.dirname(path))
        if path in missing or not os.access(path, os.F_OK, follow_symlinks=False):
            missing.add(path)
            raise FileNotFoundError(errno.ENOENT, os.strerror(errno.ENOENT), name)

    def watch(event, arguments):
        if event in ("os.listdir", "os.scandir") and not isinstance(arguments[0], int):
            look_up(arguments[0])
            folder = os.path.abspath(arguments[0])
            missing.difference_update([path for path in list(missing) if os.path.dirname(path) == folder])
        elif event == "open" and not arguments[2] & os.O_CREAT:
            look_up(arguments[0])
        elif event in ("open", "os.rename", "os.symlink") and not isinstance(arguments[0], int):
            missing.discard(os.path.abspath(arguments[event != "open"]))  # A client knows what it has made itself.
        elif event == "os.mkdir" and not os.access(arguments[0], os.F_OK):
            missing.discard(os.path.abspath(arguments[0]))

    def remembering_stat(name, **options):
        if not options.get("dir_fd"):
            look_up(name)
        return stat(name, **options)

    sys.addaudithook(watch)
    os.stat = remembering_stat


@pytest.mark.parametrize("extra", [[], ["dist.rendezvous=file", "train.shard=true"]])
def test_a_first_launch_prepares_trains_and_saves(extra):
    write_jsonl("stories.jsonl", stories(600))

    def launched():
        parts.PART_BYTES = 20_000  # Each rank then writes some parts, which rank 0 reads.
        remember_misses()
        keys = ["data.source=stories.jsonl", "data.tokenizer=bytes", "run.dir=runs/new", "dist.timeout=20"]
        command(["train", *SMALL, *keys, *extra])

    run(launched, ranks=2).ok()
    assert len(metrics("runs/new")) == 8


def test_a_save_goes_on_if_another_node_has_made_its_folder_first():
    def launched():
        remember_misses()
        root = Path("checkpoints")
        assert not root.exists()
        assert os.system("mkdir -p checkpoints/partial") == 0
        checkpoints.write(root / "step_1", {}, lambda folder: None, root / "partial")

    run(launched).ok()
    assert checkpoints.read_state(Path("checkpoints/step_1"))["format"] == checkpoints.FORMAT
