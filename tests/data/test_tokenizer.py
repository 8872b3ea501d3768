"""A document is marked as the model's authors marked theirs, and BPE learns from any text."""

import json
import random
from pathlib import Path

import pytest
from harness import stories, write_jsonl
from tokenizers import processors

from codsworth import TokenStore
from codsworth.config.schema import DataConfig
from codsworth.data.tokenizer import END, byte_tokenizer, load_tokenizer
from codsworth.errors import UserError
from codsworth.prepare import vocabulary

SPECIAL = {"<s>": 257, "<|im_end|>": 258}


def save_tokenizer(template="$A", **settings):
    backend = byte_tokenizer().backend
    backend.add_special_tokens(list(SPECIAL))
    backend.post_processor = processors.TemplateProcessing(template, special_tokens=[("<s>", 257), (END, 256)])
    Path("model").mkdir()
    backend.save("model/tokenizer.json")
    Path("model/tokenizer_config.json").write_text(json.dumps(settings))


@pytest.mark.parametrize(
    ("template", "settings", "keys", "marks"),
    [
        ("<s> $A", {}, ("auto", "auto"), (257, 256)),
        ("<s> $A", {}, ("none", "<|im_end|>"), (None, 258)),
        ("$A", {"bos_token": "<s>"}, ("auto", "auto"), (None, 256)),
        ("$A", {}, ("<s>", "auto"), (257, 256)),
        (f"$A {END}", {}, ("auto", "auto"), (None, 256)),
        (f"{END} $A", {}, ("auto", "auto"), (None, 256)),
        (f"<s> $A {END}", {"bos_token": "<s>"}, ("auto", "auto"), (257, 256)),
        (f"<s> $A {END}", {"bos_token": "<s>", "cls_token": "<s>"}, ("auto", "auto"), (None, 256)),
        ("$A", {"eos_token": "<|im_end|>"}, ("auto", "auto"), (None, 256)),
    ],
)
def test_the_marks_follow_the_tokenizer_or_the_keys_and_are_saved(template, settings, keys, marks):
    save_tokenizer(template, **settings)
    chosen = load_tokenizer("model").with_marks(DataConfig(start_token=keys[0], end_token=keys[1]))
    assert (chosen.start_id, chosen.end_id) == marks
    chosen.save(Path())
    saved = load_tokenizer(".").with_marks(DataConfig())
    assert (saved.start_id, saved.end_id) == marks
    assert saved.encode_prompts(["a"]) == [[marks[0], 97] if marks[0] else [97]]


def test_a_models_store_has_its_marks_and_one_without_them_is_refused(prepare):
    save_tokenizer("<s> $A", eos_token="<|im_end|>")
    write_jsonl("a.jsonl", stories(30))
    for_model = ["data.tokenizer=auto", "model=pretrained", "model.name=model"]
    output = prepare(*for_model, "data.source=a.jsonl", "data.dir=store")
    assert f"the start token <s> and the end token {END}" in output and "wants" not in output
    assert {(document[0], document[-1], sum(document > 255)) for document in TokenStore("store")} == {(257, 256, 2)}
    prepare(*for_model, "data.source=a.jsonl", "data.dir=bare", "data.start_token=none")
    with pytest.raises(UserError, match="model wants the start token <s>"):
        prepare(*for_model, "data.dir=bare")


def test_a_token_that_is_not_there_and_a_missing_package_are_named():
    with pytest.raises(UserError, match=r"data\.start_token=<bos> is not a token"):
        byte_tokenizer().with_marks(DataConfig(start_token="<bos>"))
    Path("spiece.model").write_bytes(b"\n\x0e\n\x05<unk>")
    with pytest.raises(UserError, match="pip install sentencepiece"):
        load_tokenizer(".")


def test_bpe_gets_text_without_spaces_in_short_words_and_other_text_as_it_is():
    dna = "".join(random.Random(0).choices(["GATTACA", "CCGGT", "TATA"], k=100_000))
    ordinary = [*stories(5), "a rule " + "-" * 1000]
    pieces = list(vocabulary._with_short_words([*ordinary, f"from {dna} on"], 10_000))
    assert pieces[:7] == [*ordinary, "from "] and pieces[-1] == " on"
    assert dna.startswith("".join(pieces[7:-1])) and {len(piece) for piece in pieces[7:-1]} == {64}
    assert len(pieces) < 200
    learned = vocabulary.train_bpe([dna], 300)
    (ids,) = learned.encode([dna[:5000]])
    assert learned.decode(ids) == dna[:5000] and len(ids) < 1000


def test_a_prompt_gets_its_start_token_and_no_end_token():
    save_tokenizer(f"<s> $A {END}", bos_token="<s>")
    assert load_tokenizer("model").encode_prompts(["a"]) == [[257, 97]]


def test_a_special_tokens_string_stays_text_and_the_report_names_the_key_for_the_other_reading(prepare):
    save_tokenizer()
    write_jsonl("a.jsonl", [f"{n}<|im_end|>" for n in range(30)])
    keys = ["data.source=a.jsonl", "data.tokenizer=model"]
    output = prepare(*keys, "data.dir=text")
    assert "<|im_end|> (30 times)" in output and "data.special_tokens=parse" in output
    assert "spelt out" not in prepare(*keys, "data.dir=parsed", "data.special_tokens=parse")
    assert [{258 in ids for ids in TokenStore(name)} for name in ("text", "parsed")] == [{False}, {True}]


def test_bpe_keeps_combining_marks_in_their_words(prepare):
    words = ["किताब", "मित्र", "வீடு", "cafe\u0301"]
    write_jsonl("a.jsonl", [" ".join(random.Random(n).choices(words, k=9)) for n in range(60)])
    prepare("data.source=a.jsonl", "data.tokenizer=bpe", "data.dir=store")
    assert [len(ids) for ids in load_tokenizer("store").encode([f" {word}" for word in words])] == [1] * 4
