"""A preparation says what it did and what looks wrong, leaves no litter, and is found again."""

import gzip
import json
import os
import resource
import shutil
import signal
import sys
from pathlib import Path

from harness import command, metrics, read, run, stories, write_jsonl
from tokenizers import Tokenizer, models, pre_tokenizers

from codsworth import TokenStore
from codsworth.config.schema import DataConfig
from codsworth.prepare import audit, origin
from codsworth.prepare.build import summary_lines

BYTES = ["prepare", "data.tokenizer=bytes"]


def test_the_report_names_splits_markers_pointers_copies_and_unknown_tokens():
    tokenizer = Tokenizer(models.WordLevel({"<unk>": 0, "</s>": 1, "Story": 2}, "<unk>"))
    tokenizer.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    tokenizer.save("tokenizer.json")
    odd = ["Story <|endoftext|> Story <|endoftext|>", "version https://git-lfs.github.com/spec/v1"]
    for name, texts in {
        "train-1": stories(30),
        "train-2": odd,
        "train-3": stories(30),
        "test": odd,
        "val": odd,
    }.items():
        write_jsonl(f"corpus/{name}.jsonl", texts)
    Path("corpus/train-4.jsonl").symlink_to("nowhere")
    output = run(["prepare", "data.source=corpus", "data.tokenizer=tokenizer.json", "data.dir=store"]).ok().output
    for words in (
        "left out the test split (corpus/test.jsonl)",
        "data.val_source=corpus/val.jsonl",
        "<|endoftext|> stands 2 times",
        "1 documents in the text are Git LFS pointers",
        "were read too: corpus/train-3.jsonl",
        "lead nowhere, and were skipped: corpus/train-4.jsonl",
        "are the unknown token",
    ):
        assert words in output and words in "\n".join(summary_lines(Path("store")))
    assert len(TokenStore("store")) + len(TokenStore("store", "val")) == 62


def test_a_sound_store_has_no_warning(store):
    assert audit.warnings_about(store) == []


def test_a_store_of_the_first_release_is_found_by_its_name_and_its_fault_is_told():
    write_jsonl("corpus/train.jsonl", stories(30))
    write_jsonl("corpus/test.jsonl", stories(5, seed=1))
    run([*BYTES, "data.source=corpus", "data.splits=false", "data.dir=made"]).ok()
    # That release read every file, as splits=false does, and recorded no warnings.
    record = read("made/origin.json")
    del record["settings"]["splits"], record["warnings"], record["notes"]
    Path("made/origin.json").write_text(json.dumps(record))
    name = origin._default_path("corpus", {key: record[key] for key in ("settings", "inputs")})
    shutil.copytree("made", name)
    output = run([*BYTES, "data.source=corpus"]).ok().output
    assert "includes test or validation files: corpus/test.jsonl" in output and list(Path("data").iterdir()) == [name]
    shutil.copytree("corpus", "moved")
    origin.check_fresh(name, DataConfig(source="moved", tokenizer="bytes"))
    write_jsonl("corpus/train-2.jsonl", ["new"])
    assert origin.store_path(DataConfig(source="corpus", tokenizer="bytes")) != name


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
    assert "Nothing is left of data.source=corpus" in run(train).ok().output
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


def test_a_cap_stops_inside_a_compressed_text():
    Path("a.txt.gz").write_bytes(gzip.compress(b"the otter hid. " * 1_000_000 + b"\xff never reached", 1))
    run([*BYTES, "data.source=a.txt.gz", "data.max_tokens=1000", "data.dir=store"]).ok()
    assert sum(split["bytes"] for split in read("store/store.json")["splits"].values()) == 1000
