import json
from pathlib import Path

import numpy as np
import pytest
from harness import SMALL, call, column, compose, metrics, read, run, same_weights, stories, write_jsonl

from codsworth.data.corpus import open_corpus
from codsworth.data.dataset import TrainData
from codsworth.distributed.world import connect
from codsworth.model.loss import IGNORE_INDEX

BITWISE = ["train.bitwise=true", "train.steps=12", "schedule.decay=0.1", "checkpoint.every=1", "checkpoint.keep=99"]


def test_an_exclusion_changes_no_bit_before_its_first_step_and_no_batch_but_its_own(small):
    call(*small, *BITWISE, "run.dir=all").ok()
    call("find", "all", "Story 1", "--output", "found.json").ok()
    entries = [entry for entry in read("found.json") if entry["steps"]]
    Path("none.json").write_text("[]")
    call(*small, *BITWISE, "data.exclude=none.json", "run.dir=none").ok()
    assert same_weights("all", "none") and Path("none/config.yaml").read_text().count("exclude: []")

    for entry in entries:  # A whole document is read at more steps than a piece of it.
        call("find", "all", stories(600)[entry["line"] - 1], "--output", "one.json").ok()
        if (steps := read("one.json")[0]["steps"])[0] > 2:
            break
    run([*small, *BITWISE, "data.exclude=one.json", "run.dir=without"], ranks=2).ok()
    pairs = list(zip(metrics("all"), metrics("without"), strict=True))
    assert [one["step"] for one, other in pairs if one["batch_hash"] != other["batch_hash"]] == steps
    assert [one["loss"] == other["loss"] for one, other in pairs[: steps[0]]] == [True] * (steps[0] - 1) + [False]
    call("find", "without", stories(600)[entry["line"] - 1], "--output", "after.json").ok()
    assert read("after.json")[0]["steps"] == []

    parent = f"init.checkpoint=all/checkpoints/step_{steps[0] - 1:08}"
    call(*small, *BITWISE, parent, "init.state=all", "data.exclude=one.json", "run.dir=branch").ok()
    assert same_weights("branch", "without") and not same_weights("all", "without")


@pytest.mark.parametrize("packing", ["packed", "whole", "padded", "chat"])
def test_every_other_token_stays_in_its_row_and_step(packing):
    documents = [story[:40].lower() for story in stories(40)]
    documents[3] = "X" * 15
    turns = [[{"role": "user", "content": "hi"}, {"role": "assistant", "content": one}] for one in documents]
    write_jsonl("a.jsonl", [{"text": one} for one in (turns if packing == "chat" else documents)])
    keys = [*SMALL, "data.source=a.jsonl", "data.tokenizer=bytes", "train.seq_len=160", "data.mask_documents=true"]
    keys += [] if packing == "chat" else [f"data.packing={packing}"]

    def batches(*more):
        cfg = compose([*keys, *more])
        with connect(device="cpu") as world:
            data = TrainData(open_corpus(cfg, world), cfg)
            read = [
                (*batch.micro_batches[0][:2], batch.num_targets)
                for batch in data.batches(range(1, 9), 14, False, world)
            ]
            return data.corpus.train[0], read

    _, before = batches()
    store, after = batches("data.exclude=a.jsonl:4")
    size, changed = np.diff(store.excluded).item(), 0
    for (inputs, targets, _), (new_inputs, new_targets, count) in zip(before, after, strict=True):
        assert (new_inputs[new_inputs != inputs] == store.tokenizer.end_id).all()
        assert (new_targets[new_targets != targets] == IGNORE_INDEX).all() and count == (new_targets >= 0).sum()
        assert ord("X") not in new_inputs and ord("X") not in new_targets
        holds_it = ((inputs == ord("X")) | (targets == ord("X"))).any(1)
        differences = (new_inputs != inputs).sum(1)
        assert (differences <= size).all() and (differences[~holds_it] <= size - 15).all()
        changed += holds_it.sum()
    assert changed


def test_a_list_is_part_of_the_recipe_by_its_content(small, store):
    source = store.parent / "stories.jsonl"
    for name, lines in ("a", (3, 9)), ("b", (9.0, "3", 9)), ("c", (3,)):
        Path(f"{name}.json").write_text(json.dumps([{"file": str(source), "line": line} for line in lines]))
    call(*small, "data.exclude=a.json", "train.stop_at=2", "run.dir=run").ok()
    call(*small, "data.exclude=c.json", "run.dir=run").refused("data.exclude")
    call(*small, "data.exclude=b.json", "train.stop_at=4", "run.dir=run").ok()
    Path("a.json").unlink()
    call("train", "--config", "run/config.yaml", "train.stop_at=null", "run.dir=run").ok()
    assert column("run", "step") == list(range(1, 9))


def test_a_list_of_another_store_is_refused(small):
    write_jsonl("other.jsonl", stories(30, seed=1))
    call("prepare", "data.source=other.jsonl", "data.tokenizer=bytes", "data.dir=other").ok()
    call("find", "other", "Story 1", "--output", "other.json").ok()
    Path("odd.json").write_text('[{"line": 3}]')
    call(*small, "data.exclude=other.json").refused("no document of this run's stores")
    call(*small, "data.exclude=other.jsonl:3").refused("no document of this run's stores")
    for name in "odd.json", "other.jsonl", "missing.json":
        call(*small, f"data.exclude={name}").refused("no list of documents")


def test_a_step_with_nothing_left_to_train_on_does_no_harm():
    write_jsonl("a.jsonl", ["x" * 3000, *stories(25)[:24]])
    keys = ["data.source=a.jsonl", "data.tokenizer=bytes", "train.global_batch=1", "train.steps=20"]
    call("train", *SMALL, *keys, "data.exclude=a.jsonl:1", "run.dir=run").ok()
    assert 0 in column("run", "loss") and metrics("run")[-1]["val_loss"] < 5.7


def test_an_exclusion_holds_in_a_branch_on_other_data_and_from_another_folder(monkeypatch):
    write_jsonl("a.jsonl", stories(40))
    write_jsonl("b.jsonl", stories(30, seed=1))
    keys = ["data.source=a.jsonl", "data.tokenizer=bytes", "data.dir=store", f"data.exclude={Path.cwd()}/a.jsonl:4"]
    call("train", *SMALL, *keys, "run.dir=parent").ok()
    branch = ["train", "init.checkpoint=parent", "train.steps=40", "train.threads=1"]
    call(*branch, "data.mixture=[{dir:store},{source:b.jsonl}]", "run.dir=mixed").ok()
    call(*branch, "data.source=b.jsonl", "train.steps=1", "run.dir=other").ok()
    Path("elsewhere").mkdir()
    monkeypatch.chdir("elsewhere")
    for line, is_read in (4, False), (5, True):
        call("find", "../mixed", stories(40)[line - 1], "--output", "found.json").ok()
        assert bool(read("found.json")[0]["steps"]) == is_read


def test_a_branch_from_inside_the_warmup_finishes_it(small):
    call(*small, *BITWISE, "schedule.warmup=6", "run.dir=parent").ok()
    keys = [*small, *BITWISE, "init.checkpoint=parent/checkpoints/step_00000002", "init.state=all", "run.dir=branch"]
    call(*keys, "train.stop_at=4").ok()
    assert "schedule.warmup has no effect" in call(*keys).ok().output
    assert column("branch", "lr") == column("parent", "lr") and same_weights("branch", "parent")


def test_a_list_of_every_document_is_refused():
    write_jsonl("a.jsonl", stories(25))
    everything = ",".join(f"a.jsonl:{line}" for line in range(1, 26))
    call("train", *SMALL, "data.source=a.jsonl", "data.tokenizer=bytes", f"data.exclude={everything}").refused(
        "every document"
    )
