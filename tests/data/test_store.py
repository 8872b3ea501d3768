"""What a store says about its text is true, and a damaged one is never read."""

import json
from pathlib import Path

import pytest
from harness import read, run, stories, write_jsonl
from tokenizers import Tokenizer, models, pre_tokenizers

from codsworth.data.store import Store


def prepared(texts, *overrides):
    write_jsonl("a.jsonl", texts)
    run(["prepare", "data.source=a.jsonl", "data.dir=store", *overrides]).ok()
    return Store("store"), Store("store", "val")


def test_text_bytes_are_exact_for_a_byte_level_tokenizer():
    texts = stories(3)  # so few that each is cut in two, for its tail
    train, val = prepared(texts, "data.vocab_size=300", "data.val_fraction=0.3")
    whole = train.text_bytes([(0, train.tokens)]) + val.text_bytes([(0, val.tokens)])
    assert whole == len("".join(texts).encode())
    for start in range(train.tokens):
        spelt = train.tokenizer.byte_lengths[train.read(start, start + 20)].sum()
        assert train.text_bytes([(start, start + 20)]) == spelt


def test_text_bytes_count_what_a_lossy_tokenizer_drops():
    tokenizer = Tokenizer(models.WordLevel({"<unk>": 0, "</s>": 1, "hill": 2}, "<unk>"))
    tokenizer.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    tokenizer.add_special_tokens(["<unk>"])
    tokenizer.save("tokenizer.json")
    texts = ["山水" * 10 + "   hill", "天" * 7]
    train, _ = prepared(texts, "data.tokenizer=tokenizer.json", "data.val_source=a.jsonl")
    assert train.read(0, 5).tolist() == [0, 2, 1, 0, 1]
    assert train.text_bytes([(0, 3)]) == 67 and train.text_bytes([(3, 5)]) == 21
    assert train.text_bytes([(0, 1), (1, 4), (4, 5)]) == pytest.approx(88)
    manifest = read("store/store.json")
    assert manifest["splits"]["train"]["bytes"] == 88
    del manifest["files"]["train.bytes"]  # as in a store of the first release
    Path("store/store.json").write_text(json.dumps(manifest))
    assert Store("store").text_bytes([(0, 5)]) == len("hill")
