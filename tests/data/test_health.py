"""A preparation says what it did and what looks wrong, leaves no litter, and is found again."""

import gzip
import os
import resource
import signal
import sys
from pathlib import Path

import pytest
from harness import command, metrics, read, run, stories, write_jsonl
from tokenizers import Tokenizer, models, pre_tokenizers

from codsworth import TokenStore
from codsworth.data.store import read_origin
from codsworth.errors import UserError

BYTES = ["prepare", "data.tokenizer=bytes"]


def test_the_report_names_splits_markers_copies_and_unknown_tokens(prepare):
    tokenizer = Tokenizer(models.WordLevel({"<unk>": 0, "</s>": 1, "Story": 2}, "<unk>"))
    tokenizer.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    tokenizer.save("tokenizer.json")
    odd = ["Story <|endoftext|> Story <|endoftext|>", "Another"]
    for name, texts in {
        "train-1": stories(30),
        "train-2": odd,
        "train-3": stories(30),
        "test": odd,
        "val": odd,
    }.items():
        write_jsonl(f"corpus/{name}.jsonl", texts)
    Path("corpus/train-4.jsonl").symlink_to("nowhere")
    with pytest.raises(UserError, match=r"train-4\.jsonl is a link that leads nowhere"):
        prepare("data.source=corpus")
    output = prepare("data.source=corpus", "data.tokenizer=tokenizer.json", "data.dir=store", "data.skip_bad=true")
    again = run(["inspect", "store"]).ok().output
    for words in (
        "left out the test split (corpus/test.jsonl)",
        "data.val_source=corpus/val.jsonl",
        "<|endoftext|> stands 2 times",
        "were read too: corpus/train-3.jsonl",
        "by name or extension: corpus/train-4.jsonl",
        "are the unknown token",
    ):
        assert words in output and words in again
    assert len(TokenStore("store")) + len(TokenStore("store", "val")) == 62


def test_a_sound_store_has_no_warning(store):
    assert read_origin(store)["warnings"] == []


def test_a_stated_encoding_that_garbles_utf_8_files_is_warned_of(prepare):
    Path("old.txt").write_bytes("it’s a café".encode("cp1252"))
    Path("new.txt").write_bytes("it’s a café".encode())
    keys = ["data.val_source=old.txt", "data.encoding=cp1252"]
    assert "garbled" not in prepare(*keys, "data.source=old.txt")
    assert "1 texts look like UTF-8 that data.encoding has garbled" in prepare(*keys, "data.source=*.txt")


def test_a_store_keeps_its_default_name_and_its_fingerprint(prepare):
    """Another name would tokenize a user's corpus again."""
    os.utime(write_jsonl("a.jsonl", stories(60)), (1e9, 1e9))
    prepare("data.source=a.jsonl", "data.val_fraction=0.1")
    assert os.listdir("data") == ["a-9f9611bc"] and TokenStore("data/a-9f9611bc").fingerprint.startswith(
        "8084ae905afe8aa9"
    )


def test_a_store_inside_its_source_is_no_part_of_it(prepare):
    Path("corpus").mkdir()
    Path("corpus/a.py").write_text("print('the otter')")
    for _ in range(2):
        prepare("data.source=corpus", "data.format=text", "data.dir=corpus/store")
    assert [name for name, *_ in read_origin(Path("corpus/store"))["inputs"]["train"]] == ["corpus/a.py"]


def test_a_run_inside_its_source_resumes_without_the_readers_packages_and_then_without_the_source(small):
    write_jsonl("corpus/a.jsonl", stories(60))
    write_jsonl("quiz.jsonl", [{"context": "a", "choices": ["b", "c"], "answer": 0}])
    train = [*small[:-1], "data.source=corpus", "data.tokenizer=bytes", "run.dir=corpus/run", "eval.tasks=[quiz.jsonl]"]
    run([*train, "train.stop_at=2"]).ok()

    def on_a_bare_image():
        sys.modules["xopen"] = sys.modules["pyarrow"] = None
        command([*train, "train.stop_at=4"])

    run(on_a_bare_image).ok()
    os.remove("corpus/a.jsonl")
    run(train).ok()
    assert "Nothing is left of data.source=corpus" in run([*train, "run.dir=new", "train.stop_at=1"]).ok().output
    assert len(metrics("corpus/run")) == 8 and len(os.listdir("data")) == 1


def test_refused_input_leaves_nothing_behind():
    Path("a.jsonl").write_text('{"text": "a"}\nnonsense\n')
    Path("b.txt").write_text(" ")
    run([*BYTES, "data.source=a.jsonl"]).refused("a.jsonl:2")
    run([*BYTES, "data.source=b.txt", "data.dir=new/store"]).refused("holds no text")
    assert sorted(os.listdir()) == ["a.jsonl", "b.txt"]


def test_a_full_disk_names_the_file_and_the_same_command_goes_on():
    write_jsonl("a.jsonl", stories(600))
    prepare = [*BYTES, "data.source=a.jsonl", "data.dir=store"]

    def with_little_room():
        signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
        resource.setrlimit(resource.RLIMIT_FSIZE, (50_000, 50_000))
        command(prepare)

    run(with_little_room).refused("store/.parts/0-0.npz cannot be written", code=1)
    run(prepare).ok()
    assert not Path("store/.parts").exists()


def test_a_cap_stops_inside_a_compressed_text(prepare):
    Path("a.txt.gz").write_bytes(gzip.compress(b"the otter hid. " * 1_000_000 + b"\xff never reached", 1))
    prepare("data.source=a.txt.gz", "data.max_tokens=1000", "data.dir=store")
    assert sum(split["bytes"] for split in read("store/store.json")["splits"].values()) == 1000
