"""What a release wrote, and programs written against it, keep working. make.py makes the archives."""

import shutil
import sys
import tarfile
from pathlib import Path

import pytest
from harness import ROOT, column, edited_copy, read, run, spawn, stories, write_jsonl

from codsworth import TokenStore
from codsworth.checkpoint.checkpoints import LATEST
from codsworth.checkpoint.migrate import read_config
from codsworth.data.store import Store
from codsworth.data.tokenizer import load_tokenizer

ARCHIVES = sorted(Path(__file__).parent.glob("*.tar.xz"))


def each(wanted):
    return pytest.mark.parametrize("archive", [one for one in ARCHIVES if wanted(one.name)], ids=lambda one: one.name)


def unpack(archive):
    with tarfile.open(archive) as files:
        files.extractall(filter="data")
    return read("expected.json")


def assert_goes_on_as_released(expected, launch):
    output = launch("train", *expected["overrides"]).ok().output
    assert "Resuming" in output  # found by its default name
    version = read_config(Path(expected["run"], "config.yaml")).recipe
    assert output.count(f"began under recipe={version}") == (version != LATEST)
    assert column(expected["run"], "batch_hash") == expected["batch_hash"]
    for name in expected.keys() & {"loss", "val_loss"}:
        assert column(expected["run"], name) == pytest.approx(expected[name], abs=1e-4)


@each(lambda name: name.startswith("format-") and "program" not in name)
def test_a_released_run_resumes_with_the_same_batches_and_losses(archive):
    expected, store = unpack(archive), TokenStore("store")
    assert [load_tokenizer("store").decode(document[:-1]) for document in store] == expected["documents"]
    launch = edited_copy(*expected["edit"]) if expected.get("edit") else lambda *argv: run(argv)
    assert_goes_on_as_released(expected, launch)


@each(lambda name: name == "format-1-mixture.tar.xz")
def test_a_released_mixture_whose_stores_are_lost_learns_its_tokenizer_as_it_did(archive):
    expected = unpack(archive)
    for store, source, texts in (("store", "stories", stories(30)), ("more", "more", stories(25, seed=1))):
        shutil.rmtree(store)
        write_jsonl(f"{source}.jsonl", texts)
    assert_goes_on_as_released(expected, lambda *argv: run(argv))


@each(lambda name: name.startswith("store-"))
def test_a_released_store_of_conversations_opens_and_is_made_again_the_same(archive):
    expected, store = unpack(archive), Store("store")
    ids, trained = store.read(0, store.tokens), store.trained(0, store.tokens)
    assert not store.damaged_files() and store.tokenizer.decode(ids[trained]) == expected["trained"]
    run(["prepare", *expected["overrides"], "data.dir=again"]).ok()
    assert Store("again").manifest["files"]["chat_template.jinja"] == store.manifest["files"]["chat_template.jinja"]
    assert Store("again").fingerprint == store.fingerprint


@each(lambda name: "edited" in name)
def test_a_released_edited_model_runs_from_the_code_that_it_carries(archive):
    expected = unpack(archive)
    sample = ["sample", expected["run"], "Story", "--max-tokens=12", "--temperature=0", "--trust-remote-code"]
    assert run(sample).ok().output == expected["sample"]


@each(lambda name: name == "format-1-edited.tar.xz")
def test_the_released_model_file_still_fits_todays_source(archive):
    expected = unpack(archive)
    old_file = Path(expected["run"], "checkpoints/latest/transformer.py").read_text()
    todays = (ROOT / "codsworth/model/transformer.py").read_text()
    assert_goes_on_as_released(expected, edited_copy("model/transformer.py", todays, old_file))


@each(lambda name: "program" in name)
def test_a_released_program_resumes_its_run_and_gives_the_same_results(archive):
    expected = unpack(archive)
    shape = "model.layers=1 model.width=8 model.heads=2 model.kv_heads=2 model.head_dim=4 model.ffn=16"
    data = "data.source=stories.jsonl data.tokenizer=bytes data.dir=store"
    steps = "train.steps=4 train.seq_len=16 train.global_batch=4 train.precision=fp32 schedule.warmup=1"
    run(f"train recipe=v1 {shape} {data} {steps} train.stop_at=1".split()).ok()  # A new run would take the latest.
    spawn(sys.executable, "program.py").ok()
    results = read("results.json")
    assert results.pop("losses") == pytest.approx(expected.pop("losses"), abs=1e-4)
    assert results == expected
