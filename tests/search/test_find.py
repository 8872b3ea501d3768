import csv
import gzip
import json
import random
import re
import shutil
import string
from collections import defaultdict
from pathlib import Path
from unittest import mock

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import tokenizers
from harness import SMALL, call, read, run, stories, write_jsonl

from codsworth.data.store import Store
from codsworth.data.tokenizer import load_tokenizer
from codsworth.prepare import parts
from codsworth.search import scan
from codsworth.training.trainer import Trainer

# Each planted text has letters that nothing else has, so a token tells by itself which text it is part of.
ALPHABETS = re.findall("..", string.ascii_uppercase + string.digits)


def found(*arguments):
    call("find", *arguments, "--output", "found.json").ok()
    return read("found.json")


def targets_by_step(*words):
    """What the loader really yields, as it trains."""
    seen = {}
    train_step = Trainer.train_step

    def watch(self, step, batch, *rest):
        seen[step] = {token for one in batch.micro_batches for token in one.targets.flatten().tolist() if token >= 0}
        return train_step(self, step, batch, *rest)

    with mock.patch.object(Trainer, "train_step", watch):
        call("train", *words).ok()
    return seen


@pytest.fixture
def small_chunks(monkeypatch):
    monkeypatch.setattr(scan, "CHUNK", 256)
    monkeypatch.setattr(scan, "JOB", 1024)


@pytest.mark.parametrize("seed", range(12))
def test_a_text_is_found_at_the_steps_that_yield_it_and_no_others(seed, small_chunks):
    draw = random.Random(seed)
    alphabets = ALPHABETS[: [1, 5, 18][seed // 4]]  # Each count is scanned for in another way.
    texts = ["".join(draw.choices(letters, k=draw.randint(3, 40))) for letters in alphabets]
    holders = defaultdict(set)
    for name in "ab":
        documents = [re.sub(r"\d", "", one.lower())[: draw.randint(5, 150)] for one in stories(draw.randint(30, 90))]
        for line in draw.sample(range(len(documents)), len(texts) + 3):
            index = draw.randrange(len(texts))
            words = documents[line].split(" ")
            words[draw.randrange(len(words))] += f"x{texts[index]}x"
            documents[line] = " ".join(words)
            holders[index].add((f"{name}.jsonl", line + 1))
        write_jsonl(f"{name}.jsonl", documents)
    data = "data.mixture=[{source:a.jsonl,weight:2},{source:b.jsonl}]" if seed % 4 else "data.source='?.jsonl'"
    keys = [data, f"data.packing={['packed', 'whole', 'padded'][seed % 3]}"]
    keys += [["data.tokenizer=bytes"], ["data.tokenizer=bpe", "data.vocab_size=400"]][seed % 2]
    keys += [f"seed={seed}", "data.val_fraction=0.1", "checkpoint.every=3", "checkpoint.keep=9", "schedule.decay=0.1"]
    if draw.random() < 0.7:
        weights = f",weights:[{draw.randint(0, 1)},3]" if seed % 4 else ""
        keys.append(f"train.stages=[{{from_step:{draw.randint(2, 7)},seq_len:64,global_batch:3{weights}}}]")
    seen = targets_by_step(*SMALL, *keys, "run.dir=parent")
    branch = ["init.checkpoint=parent/checkpoints/step_00000003", "train.threads=1", "train.global_batch=9"]
    state = draw.choice(["all", "weights"])
    later = targets_by_step(*branch, f"init.state={state}", "train.steps=8", "schedule.decay=0.1", "run.dir=branch")
    before = {step: seen[step] for step in (1, 2, 3)}

    tokenizer = load_tokenizer("parent/checkpoints/latest")

    def steps_with(letters, targets):
        has_them = lambda token: token != tokenizer.end_id and set(letters) & set(tokenizer.decode([token]))  # noqa: E731
        return {step for step, tokens in targets.items() if any(map(has_them, tokens))}

    Path("texts.txt").write_text("\n".join(texts))
    for name, own, of_parent in (
        ("parent", seen, {}),
        ("branch", before | later, {}) if state == "all" else ("branch", later, before),
    ):
        entries = found(name, "--file", "texts.txt")
        for index, letters in enumerate(alphabets):
            its = [entry for entry in entries if index + 1 in entry["texts"]]
            assert {(Path(entry["file"]).name, entry["line"]) for entry in its} == holders[index]
            assert {step for entry in its for step in entry["steps"]} == steps_with(letters, own)
            earlier = {step for entry in its for steps in entry["parent_steps"].values() for step in steps}
            assert earlier == steps_with(letters, of_parent)
    assert any(steps_with(letters, seen) for letters in alphabets)


@pytest.mark.parametrize("tokenizer", ["bytes", "bpe"])
def test_any_piece_of_a_document_is_found_wherever_the_tokens_were_cut(tokenizer, small_chunks):
    draw = random.Random(0)
    documents = [f"{story} Größe {n} 日本語のテキスト <|endoftext|>\n\tЖук" for n, story in enumerate(stories(60))]
    write_jsonl("a.jsonl", documents)
    call("prepare", "data.source=a.jsonl", f"data.tokenizer={tokenizer}", "data.dir=store").ok()
    pieces = [
        (one := draw.choice(documents))[(at := draw.randrange(len(one))) : at + draw.randint(1, 50)] for _ in range(40)
    ]
    pieces = [piece for piece in pieces if piece.strip()] + ["Жук" + documents[1][:5], documents[7]]
    expected = [{line for line, one in enumerate(documents, 1) if piece in one} for piece in pieces]
    write_jsonl("texts.jsonl", pieces)
    entries = found("store", "--file", "texts.jsonl")
    assert [{one["line"] for one in entries if n + 1 in one["texts"]} for n in range(len(pieces))] == expected
    for piece, lines in list(zip(pieces, expected))[-12:]:
        call("find", "store", "--output", "found.json", "--", piece).ok()
        assert {entry["line"] for entry in read("found.json")} == lines


def test_every_format_gives_the_line_even_where_a_file_is_split_among_cores(monkeypatch):
    monkeypatch.setattr(parts, "PART_BYTES", 3000)
    documents = [f"{story}\nmark {n}." for n, story in enumerate(stories(120))]
    Path("corpus").mkdir()
    rows = [json.dumps({"text": one}) for one in documents]
    Path("corpus/a.jsonl").write_text("\n\n".join(rows))
    Path("corpus/b.jsonl.gz").write_bytes(gzip.compress("\n".join(rows).encode()))
    Path("corpus/c.txt").write_text("\n---\n".join(documents))
    with open("corpus/d.csv", "w", newline="") as file:
        csv.writer(file).writerows([["text"], *([one] for one in documents)])
    pq.write_table(pa.table({"text": documents}), "corpus/e.parquet", row_group_size=7)
    call("prepare", "data.source=corpus", "data.separator=---", "data.tokenizer=bytes", "data.dir=store").ok()
    Path("texts.txt").write_text("\n".join(f"mark {n}." for n in range(120)))
    lines = defaultdict(dict)
    for entry in found("store", "--file", "texts.txt"):
        lines[Path(entry["file"]).name][entry["texts"][0] - 1] = entry["line"]
    steps = {"a.jsonl": (1, 2), "b.jsonl.gz": (1, 1), "c.txt": (1, 3), "d.csv": (2, 2), "e.parquet": (1, 1)}
    assert lines == {name: {n: first + n * step for n in range(120)} for name, (first, step) in steps.items()}
    assert "corpus/a.jsonl:1" in call("inspect", "store").ok().output


def test_ranks_share_the_scan_and_a_store_without_sources_gives_numbers(finished, store):
    text = stories(600)[5][:70]
    alone = found(finished, text)
    run(["find", finished, text, "--output", "two.json"], ranks=2).ok()
    assert read("two.json") == alone and 6 in [entry["line"] for entry in alone] and not list(Path().glob(".scan*"))

    shutil.copytree(store, "old")
    manifest = read("old/store.json")
    for split in "train", "val":
        del manifest["files"][f"{split}.sources"]
        Path(f"old/{split}.sources").unlink()
    Path("old/store.json").write_text(json.dumps(manifest))
    assert Store("old").fingerprint == Store(store).fingerprint
    assert found("old", text) == [entry | {"file": None, "line": None, "steps": []} for entry in alone]
    assert f"document {alone[0]['document']}" in call("find", "old", text).ok().output


def test_bad_requests_are_refused_and_long_answers_are_capped(finished, store):
    call("find", finished, " ").refused("empty")
    call("find", finished).refused("either one TEXT")
    call("find", finished, "--file", "nothing.txt").refused("nothing.txt")
    call("find", "nowhere", "text").refused("nowhere")
    write_jsonl("common.jsonl", [f"{story} {'ab ' * 50}" for story in stories(300)])
    call("prepare", "data.source=common.jsonl", "data.tokenizer=bytes", "data.dir=common").ok()
    call("find", "common", "ab").refused("10,000 times", "more of it")
    assert "0 documents" in call("find", finished, "https://no.such/text").ok().output
    shown = call("find", finished, "Story 1").ok().output
    assert len(shown.splitlines()) < 30 and "111 documents" in shown

    shutil.copytree(store, "mine")
    call("train", *SMALL, "data.dir=mine", "train.stop_at=2", "run.dir=run").ok()
    assert "after 2 are still to come" in call("find", "run", "Story 1").ok().output
    shutil.rmtree("mine")
    call("find", "run", "Story 1").refused("mine is gone")


def test_a_range_of_steps_is_shown_worst_first_with_its_sources():
    documents = stories(30)
    documents[11] = "".join(random.Random(0).choices("QZXJ#%&", k=70))
    write_jsonl("a.jsonl", documents)
    keys = ["data.source=a.jsonl", "data.tokenizer=bytes", "train.steps=30", "optim.lr=0.02", "run.dir=run"]
    call("train", *SMALL, *keys).ok()
    step = found("run", documents[11][20:40])[0]["steps"][0]
    shown = call("inspect", "run", "--step", f"{step}-{step + 2}", "--loss", "run").ok().output
    titles = [line for line in shown.splitlines() if line.startswith("--- sequence")]
    losses = [float(title.split("loss ")[1].split(":")[0]) for title in titles]
    assert "a.jsonl:12" in titles[0] and losses == sorted(losses, reverse=True) and "20 of the 42" in shown
    assert call("inspect", "run", "--step", "2-4").ok().output.count("--- sequence") == 42
    for steps in "4-2", "0-3", "3-31", "x":
        call("inspect", "run", "--step", steps).refused("from 1 to 30")


def test_a_text_that_the_tokenizer_cannot_spell_and_a_task_file_are_refused():
    backend = tokenizers.Tokenizer(tokenizers.models.WordLevel({"</s>": 0, "<unk>": 1, "Story": 2}, "<unk>"))
    backend.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
    backend.save("words.json")
    write_jsonl("a.jsonl", stories(30))
    call("prepare", "data.source=a.jsonl", "data.tokenizer=words.json", "data.dir=store").ok()
    call("find", "store", "Ωμέγα").refused("cannot spell")
    write_jsonl("task.jsonl", [{"context": "Story", "continuation": "1"}])
    assert "data.text_field" not in call("find", "store", "--file", "task.jsonl").refused("eval.contamination").output
