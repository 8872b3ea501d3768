"""Chat data as datasets keep it reads as the same conversations, and a bad record names its place."""

import csv
import json
from collections import Counter
from pathlib import Path

import pyarrow as pa
import pyarrow.feather
import pyarrow.parquet
import pytest
from harness import stories, write_jsonl

from codsworth.config.schema import DataConfig
from codsworth.errors import UserError
from codsworth.prepare.documents import documents
from codsworth.prepare.messages import conversations, is_chat
from codsworth.prepare.sources import find

PAIRS = [('Say "é",\ntwice; it\'s easy', "é, é}\n {"), ("A list?", '[{"value": 1}]')]
CHATS = [[{"role": "user", "content": q}, {"role": "assistant", "content": a}] for q, a in PAIRS]
SHARE_GPT = [[{"from": "Human", "value": q}, {"from": "gpt", "value": a, "weight": None}] for q, a in PAIRS]
IN_PARTS = [
    [m | {"content": [{"type": "text", "text": m["content"][:3]}, {"text": m["content"][3:]}]} for m in chat]
    for chat in CHATS
]
AS_COLUMNS = [{"from": ["human", "gpt"], "value": list(pair)} for pair in PAIRS]
ALPACA = [{"instruction": q, "input": "", "output": a} for q, a in PAIRS]


def under(name, values):
    return [{"id": number, name: value} for number, value in enumerate(values)]


def save(name, rows):
    if name.endswith(".jsonl"):
        write_jsonl(name, rows)
    elif name.endswith(".json"):
        Path(name).write_text(json.dumps(rows, indent=2))
    elif name.endswith(".csv"):
        with open(name, "w", encoding="utf-8-sig", newline="") as file:
            csv.writer(file, delimiter=";").writerows([rows[0], *(row.values() for row in rows)])
    else:
        (pa.parquet.write_table if name.endswith("t") else pa.feather.write_feather)(pa.Table.from_pylist(rows), name)


def read(name, skipped=None, **keys):
    data = DataConfig(**{"text_field": "messages"} | keys)
    inputs = find(name, data).inputs
    assert is_chat(inputs, data)
    return [one for source in inputs for one in conversations(source, data, Counter() if skipped is None else skipped)]


@pytest.mark.parametrize(
    "name, rows, keys",
    [
        ("a.jsonl", under("messages", CHATS), {}),
        ("a.json", under("conversations", SHARE_GPT), {"text_field": "conversations"}),
        ("a.json", CHATS, {}),
        ("a.jsonl", under("messages", IN_PARTS), {}),
        ("a.jsonl", under("chat", under("turns", CHATS)), {"text_field": "chat.turns"}),
        ("a.parquet", under("Messages", CHATS), {}),
        ("a.parquet", under("messages", IN_PARTS), {}),
        ("a.parquet", under("messages", AS_COLUMNS), {}),
        ("a.parquet", under("messages", map(json.dumps, CHATS)), {}),
        ("a.arrow", under("messages", SHARE_GPT), {}),
        ("a.csv", under("messages", map(json.dumps, CHATS)), {}),
        ("a.csv", under("messages", map(repr, SHARE_GPT)), {}),
        ("a.csv", under("messages", (f"[{q!r}\n {a!r}]" for q, a in CHATS)), {}),
        ("a.jsonl", [{"prompt": [q], "messages": [a]} for q, a in CHATS], {"prompt_field": "prompt"}),
        *(
            (name, ALPACA, {"text_field": "output", "prompt_field": "instruction+input"})
            for name in ("a.jsonl", "a.csv", "a.parquet")
        ),
    ],
)
def test_every_form_reads_as_the_same_conversations(name, rows, keys):
    save(name, rows)
    assert [(one.messages, one.answers) for one in read(name, **keys)] == [(chat, [1]) for chat in CHATS]


def test_a_prompts_own_answers_and_those_of_no_weight_are_not_trained_on():
    system = {"role": "system", "content": "Be brief."}
    save("a.jsonl", [{"messages": [system, CHATS[0][0], CHATS[0][1] | {"weight": 0}, *CHATS[1]]}])
    assert read("a.jsonl") == [(1, [system, *CHATS[0], *CHATS[1]], [4], {}, [])]
    save("a.jsonl", [{"prompt": [*CHATS[0], CHATS[1][0]], "messages": "Yes."}])
    assert read("a.jsonl", prompt_field="prompt")[0].answers == [3]
    save("a.jsonl", [{"instruction": "Add", "input": "1 2", "output": "3"}])
    (added,) = read("a.jsonl", text_field="output", prompt_field="instruction+input")
    assert added.messages[0]["content"] == "Add\n\n1 2"


@pytest.mark.parametrize(
    "second, words",
    [
        ({"role": "narrator", "content": "x"}, 'role "narrator" in message 2. Make it system, user, assistant'),
        ({"content": "x"}, "no role in message 2"),
        ("x", "no role in message 2"),
        ({"role": "assistant", "content": 7}, "no text in message 2"),
        ({"role": "assistant", "content": [{"type": "image"}]}, "not text, such as an image, in message 2"),
        ({"role": "assistant", "content": "", "tool_calls": [{}]}, "tool call without a name in message 2"),
        ({"role": "assistant", "content": "\ud800"}, "undecodable bytes"),
        ({"role": "user", "content": "x"}, "no message of the assistant's"),
        ({"role": "assistant", "content": "x" * 4_000_000}, "above the limit of 4,000,000 characters"),
        (None, "does not read as a list of messages"),
    ],
)
def test_a_bad_conversation_is_named_or_counted(second, words):
    rows = under("messages", [CHATS[0], [], [CHATS[0][0], second] if second else "plain text"])
    Path("a.jsonl").write_text("\n".join(map(json.dumps, rows)))
    with pytest.raises(UserError, match=f"^a.jsonl:3 .*{words}.*data.skip_bad=true"):
        read("a.jsonl")
    assert len(read("a.jsonl", skipped := Counter(), skip_bad=True)) == 1
    assert skipped == {"bad records in a.jsonl": 1, "null or empty texts": 1}


@pytest.mark.parametrize(
    "name, rows, advice",
    [
        ("a.jsonl", under("messages", CHATS), "data.text_field=messages"),
        ("a.parquet", under("conversations", SHARE_GPT), "data.text_field=conversations"),
        ("a.csv", ALPACA, r"data.text_field=output data.prompt_field=instruction\+input"),
        ("a.jsonl", [{"text": "Plain."}, {"text": CHATS[0]}], ":2 holds messages, in a corpus of plain text"),
    ],
)
def test_chat_data_that_is_read_as_text_gets_the_keys_that_it_needs(name, rows, advice):
    save(name, rows)
    with pytest.raises(UserError, match=advice):
        list(documents(*find(name, DataConfig()).inputs, DataConfig(), 0, Counter()))


def test_a_text_that_looks_like_a_conversation_stays_text_among_others():
    write_jsonl("a.jsonl", [json.dumps(CHATS[0]), *stories(1), *['[{"value": 1}]'] * 3])
    assert not is_chat(find("a.jsonl", DataConfig()).inputs, DataConfig())


def test_the_built_in_chat_data_answers_from_docstrings():
    data = DataConfig(source="builtin:stdlib-chat")
    (source,) = [one for one in find(data.source, data).inputs if one.name.endswith("json/__init__.py")]
    pairs = [[message["content"] for message in one.messages] for one in conversations(source, data, Counter())]
    (answer,) = [answer for question, answer in pairs if "json.dumps" in question]
    assert answer == json.dumps.__doc__.split("\n")[0]
    with pytest.raises(UserError, match="Did you mean builtin:stdlib-chat"):
        find("builtin:stdlib_chat", data)


@pytest.mark.parametrize("name", ["a.jsonl", "a.csv", "a.parquet"])
def test_a_records_system_prompt_history_and_tools_belong_to_its_conversation(name):
    tools = [{"name": "add"}]
    fields = {"system": "Be brief.", "history": json.dumps([PAIRS[0]]), "tools": json.dumps(tools), "licence": "CC0"}
    save(name, [ALPACA[1] | fields])
    (one,) = read(name, text_field="output", prompt_field="instruction+input")
    assert one.messages == [{"role": "system", "content": "Be brief."}, *CHATS[0], *CHATS[1]] and one.answers == [4]
    assert (one.variables, one.unread) == ({"tools": tools}, ["licence"])


@pytest.mark.parametrize(
    "name, off, on",
    [
        ("train", False, True),
        ("loss_weight", 0.0, 1.0),
        ("learn", "false", "true"),
        ("loss_mask", 0, 1),
        *((name, True, False) for name in ("masked", "mask_loss", "no_loss", "do_not_train", "untrainable")),
    ],
)
def test_the_usual_marks_keep_a_turn_from_being_trained_on(name, off, on):
    save("a.jsonl", [{"messages": [CHATS[0][0], CHATS[0][1] | {name: off}, CHATS[1][0], CHATS[1][1] | {name: on}]}])
    assert read("a.jsonl")[0][1:3] == (CHATS[0] + CHATS[1], [3])


def test_a_mark_on_a_part_of_an_answer_is_refused_and_not_passed_over():
    parts = [{"type": "text", "text": "Wrong. ", "train": False}, {"type": "text", "text": "Right.", "train": True}]
    save("a.jsonl", [{"messages": [CHATS[0][0], {"role": "assistant", "content": parts}]}])
    with pytest.raises(UserError, match="marks a part of message 2 as not to train on"):
        read("a.jsonl")
    assert read("a.jsonl", ignore_fields="train")[0].messages[1]["content"] == "Wrong. Right."


def test_a_field_that_belongs_in_the_prompt_is_read_or_refused_and_others_are_reported(prepare):
    save("a.jsonl", [{"instruction": "Add", "input": f"1 {n}", "output": n + 1, "id": n} for n in range(9)])
    keys = ["data.source=a.jsonl", "data.text_field=output", "data.prompt_field=instruction"]
    with pytest.raises(UserError, match=r'a.jsonl:1 has a field "input".*instruction\+input'):
        prepare(*keys, "data.skip_bad=true")
    assert "fields that were not read: id (9 times)" in prepare(*keys, "data.ignore_fields=input")


@pytest.mark.parametrize(
    "of_record, of_answer, name",
    [
        ({"label": False}, {}, "label"),
        ({"weight": 0}, {}, "weight"),
        ({"loss_mask": [0, 1]}, {}, "loss_mask"),
        ({"images": ["a.png"]}, {}, "images"),
        ({}, {"toolCalls": [{"name": "f"}]}, "toolcalls"),
    ],
)
def test_what_belongs_to_a_conversation_is_not_left_unread(prepare, of_record, of_answer, name):
    harmless = {"constraints": "short", "refusal": ""}
    question, answer = CHATS[0][0], CHATS[0][1] | harmless | of_answer
    save("a.jsonl", [{"messages": [question | {"content": f"Say {n}"}, answer]} | of_record for n in range(9)])
    keys = ["data.source=a.jsonl", "data.text_field=messages"]
    with pytest.raises(UserError, match=f"a.jsonl:1 .*data.ignore_fields={name}"):
        prepare(*keys)
    assert "constraints (9 times)" in prepare(*keys, f"data.ignore_fields={name}")


def test_a_calls_arguments_are_found_under_their_other_names():
    call = {"role": "assistant", "tool_calls": [{"name": "f", "args": {"city": "Oslo"}}]}
    save("a.jsonl", [{"messages": [CHATS[0][0], call]}])
    assert read("a.jsonl")[0].messages[1]["tool_calls"][0]["function"]["arguments"] == {"city": "Oslo"}
