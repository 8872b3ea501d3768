"""What a store says about its text is true, and a damaged one is never read."""

import itertools
import json
import shutil
from pathlib import Path

import pytest
from harness import flip_byte, read, run, stories, until, write_jsonl
from tokenizers import Tokenizer, models, pre_tokenizers

from codsworth import TokenStore
from codsworth.data.shuffle import PaddedBlocks
from codsworth.data.store import Store
from codsworth.errors import UserError


def prepared(prepare, texts, *overrides):
    write_jsonl("a.jsonl", texts)
    prepare("data.source=a.jsonl", "data.dir=store", *overrides)
    return Store("store"), Store("store", "val")


def test_text_bytes_are_exact_for_a_byte_level_tokenizer(prepare):
    texts = stories(3)  # so few that each is cut in two, for its tail
    train, val = prepared(prepare, texts, "data.tokenizer=bpe", "data.vocab_size=300", "data.val_fraction=0.3")
    whole = train.text_bytes([(0, train.tokens)]) + val.text_bytes([(0, val.tokens)])
    assert whole == len("".join(texts).encode())
    for start in range(train.tokens):
        spelt = train.tokenizer.byte_lengths[train.read(start, start + 20)].sum()
        assert train.text_bytes([(start, start + 20)]) == spelt


def test_text_bytes_count_what_a_lossy_tokenizer_drops(prepare):
    tokenizer = Tokenizer(models.WordLevel({"<unk>": 0, "</s>": 1, "hill": 2}, "<unk>"))
    tokenizer.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    tokenizer.add_special_tokens(["<unk>"])
    tokenizer.save("tokenizer.json")
    texts = ["山水" * 10 + "   hill", "天" * 7]
    train, _ = prepared(prepare, texts, "data.tokenizer=tokenizer.json", "data.val_source=a.jsonl")
    assert train.read(0, 5).tolist() == [0, 2, 1, 0, 1]
    assert train.text_bytes([(0, 3)]) == 67 and train.text_bytes([(3, 5)]) == 21
    assert train.text_bytes([(0, 1), (1, 4), (4, 5)]) == pytest.approx(88)
    manifest = read("store/store.json")
    assert manifest["splits"]["train"]["bytes"] == 88
    del manifest["files"]["train.bytes"]  # which is optional
    Path("store/store.json").write_text(json.dumps(manifest))
    assert Store("store").text_bytes([(0, 5)]) == len("hill")


@pytest.mark.parametrize("name", ["train-00000.bin", "train.offsets", "val-00000.bin", "tokenizer.json"])
def test_a_flipped_byte_is_caught_on_opening(store, name):
    shutil.copytree(store, "store")
    flip_byte(f"store/{name}")
    with pytest.raises(UserError, match=f"{name} fails its checksum"):
        TokenStore("store", "val" if "val" in name else "train")


def test_a_run_does_not_resume_on_a_damaged_store(small, store):
    shutil.copytree(store, "store")
    run([*small, "data.dir=store", "run.dir=run", "train.stop_at=1"]).ok()
    flip_byte("store/train-00000.bin")
    run([*small, "data.dir=store", "run.dir=run"], ranks=2).refused("train-00000.bin fails its checksum")


def test_what_a_large_store_leaves_for_later_is_checked_in_the_background(store, monkeypatch):
    monkeypatch.setattr("codsworth.data.store.AT_ONCE_BYTES", 0)
    shutil.copytree(store, "store")
    flip_byte("store/train-00000.bin")
    opened = Store("store")
    opened.check(in_background=True)
    with pytest.raises(UserError, match="fails its checksum"):
        until(lambda: not len(opened.read(0, 1)), seconds=20)


@pytest.mark.parametrize(
    "change",
    [{"dtype": "<u4"}, {"dtype": ">u2"}, {"shard_tokens": 64}, {"fingerprint": "0"}, {"splits": {}}, {"end_id": 7}],
)
def test_a_changed_manifest_is_caught(store, change):
    shutil.copytree(store, "store")
    Path("store/store.json").write_text(json.dumps(read("store/store.json") | change))
    with pytest.raises(UserError, match=r"store\.json"):
        Store("store").tokenizer.decode([0])


def test_padded_blocks_are_found_without_an_entry_for_each_document(store, monkeypatch):
    monkeypatch.setattr("codsworth.data.store.CHUNK", 64)
    monkeypatch.setattr("codsworth.data.shuffle.GROUP", 16)
    opened = Store(store)
    bounds = itertools.pairwise(opened.offsets.tolist())
    expected = [(at, min(at + 51, stop)) for start, stop in bounds for at in range(start, stop - 1, 50)]
    rows = PaddedBlocks(opened, 50)
    assert [rows.span(row) for row in range(len(rows))] == expected
