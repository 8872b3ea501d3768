"""What a release wrote, and programs written against it, keep working. make.py makes the archives."""

import runpy
import shutil
import tarfile
from pathlib import Path

import pytest
from harness import SMALL, call, column, contents, edited_copy, read, run, stories, write_jsonl

from codsworth import TokenStore
from codsworth.data.store import Store
from codsworth.data.tokenizer import load_tokenizer

ARCHIVES = sorted(Path(__file__).parent.glob("*.tar.xz"))


def each(wanted):
    return pytest.mark.parametrize("archive", [one for one in ARCHIVES if wanted(one.name)], ids=lambda one: one.name)


def unpack(archive):
    with tarfile.open(archive) as files:
        files.extractall(filter="data")
    return read("expected.json")


def resume(expected, launch=call):
    return launch("train", "--config", f"{expected['run']}/config.yaml", f"run.dir={expected['run']}")


@each(lambda name: name.startswith("format-") and "program" not in name)
def test_a_released_run_resumes_with_the_same_batches_and_losses(archive):
    expected, store = unpack(archive), TokenStore("store")
    assert [load_tokenizer("store").decode(document[:-1]) for document in store] == expected["documents"]
    launch, is_first = edited_copy(*expected["edit"]) if expected.get("edit") else call, "format-1" in archive.name
    place = [f"run.dir=file://{Path.cwd()}/{expected['run']}"] if "bucket" in archive.name else []
    again = launch("train", *expected["overrides"], *place)
    if again.codes != [0]:  # The defaults have changed since, so its command names it.
        again.refused(f"--config {expected['run']}/config.yaml")
        again = resume(expected, launch).ok()
    assert "Resuming" in again.output
    assert column(expected["run"], "batch_hash") == expected["batch_hash"]
    losses = column(expected["run"], "loss")
    if archive.name == "format-1-experts.tar.xz":  # That release trained experts as norm gains.
        assert losses[:5] == pytest.approx(expected["loss"][:5], abs=1e-4)
        assert losses == pytest.approx(expected["loss"], abs=0.05) and column(expected["run"], "extra_loss")[-1] > 0
    else:
        assert losses == pytest.approx(expected["loss"], abs=1e-4)
    if not is_first:  # That release validated on the beginning of the split alone.
        assert column(expected["run"], "val_loss") == pytest.approx(expected["val_loss"], abs=1e-4)


@each(lambda name: name == "format-1.tar.xz")
def test_a_run_whose_store_is_lost_and_comes_out_otherwise_is_refused_with_the_way_to_rebuild_it(archive):
    expected = unpack(archive)
    shutil.rmtree("store")
    write_jsonl("stories.jsonl", stories(31))
    before = contents(Path(expected["run"], "checkpoints"))
    resume(expected).refused("was trained on other data", f"PYTHONPATH={expected['run']}/code", "prepare --config")
    assert contents(Path(expected["run"], "checkpoints")) == before


@each(lambda name: name.startswith("store-"))
def test_a_released_store_of_conversations_opens_and_trains_with_its_own_template(archive):
    expected, store = unpack(archive), Store("store")
    ids, trained = store.read(0, store.tokens), store.trained(0, store.tokens)
    assert not store.damaged_files() and store.tokenizer.decode(ids[trained]) == expected["trained"]
    run(["train", *SMALL, *expected["overrides"], "data.dir=store", "train.seq_len=512", "run.dir=run"]).ok()
    assert load_tokenizer("run/checkpoints/latest").template == store.tokenizer.template


@each(lambda name: "edited" in name)
def test_a_released_edited_model_runs_from_the_code_that_it_carries(archive):
    expected = unpack(archive)
    sample = ["sample", expected["run"], "Story", "--max-tokens=12", "--temperature=0", "--trust-remote-code"]
    assert run(sample).ok().output == expected["sample"]


@each(lambda name: "program" in name)
def test_a_released_program_gives_the_same_results(archive):
    """But for the folder and the four losses of its new run, which takes today's defaults."""
    expected = unpack(archive)
    run(lambda: runpy.run_path("program.py") and None).ok()
    results = read("results.json")
    assert results.pop("losses")[4:] == pytest.approx(expected.pop("losses")[4:], abs=1e-4)
    assert results | {"folder": None} == expected | {"folder": None}
