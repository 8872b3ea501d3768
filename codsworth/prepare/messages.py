"""From chat data, in the many forms that datasets keep it in, to plain roles and contents."""

import ast
import json
import re
from collections import Counter
from collections.abc import Iterator
from contextlib import suppress
from itertools import chain, islice
from typing import NamedTuple

from codsworth.config.schema import DataConfig
from codsworth.data.templates import Message
from codsworth.errors import UserError
from codsworth.prepare.documents import pass_over, read_records, undecoded_at
from codsworth.prepare.records import Bad, Exchange, Record, match
from codsworth.prepare.streams import Input

_NAMES = {
    "system": "system developer",
    "user": "user human prompter",
    "assistant": "assistant gpt chatgpt model bot",
    "tool": "tool observation",
}
ROLES = {name: role for role in _NAMES for name in _NAMES[role].split()}
RECORDS_TO_JUDGE_BY = 16
_WITHOUT_FIELDS = ("text", "bin")
_WRITTEN_OUT = re.compile(r"""\s*\[\s*\{.{0,200}?["'](role|content|from|value)["']\s*:""", re.DOTALL)
LONGEST = 4_000_000  # characters in a conversation, which is tokenized in one piece, at some 100 bytes for each


class Conversation(NamedTuple):
    line: int
    messages: list[Message]
    answers: list[int]  # the messages to train on


class _Malformed(Exception):
    """What is wrong with a record, and the way out."""


def is_chat(inputs: list[Input], data: DataConfig) -> bool:
    """Going by a corpus's first records. Among texts, one that merely looks like a conversation stays text."""
    if data.prompt_field:
        return True
    kinds = chain.from_iterable(_kinds(source, data) for source in inputs if source.format not in _WITHOUT_FIELDS)
    first = list(islice(kinds, RECORDS_TO_JUDGE_BY))
    return first[:1] == ["list"] or first.count("written out") > len(first) / 2


def _kinds(source: Input, data: DataConfig) -> Iterator[str]:
    """Of a file's first sound records."""
    for record in islice(read_records(source, data), 8 * RECORDS_TO_JUDGE_BY):
        if isinstance(record.content, list):
            yield "list"
        elif isinstance(record.content, str) and not _is_empty(record):
            turns = _parse(record.content)
            yield "written out" if turns and _is_message(turns[0]) else "text"


def conversations(source: Input, data: DataConfig, skipped: Counter[str]) -> Iterator[Conversation]:
    if source.format in _WITHOUT_FIELDS:
        raise UserError(
            f"{source.name} has no fields, and its corpus is chat data. Leave it out with a glob, or give it an "
            "entry of its own in data.mixture."
        )
    for record in read_records(source, data):
        if _is_empty(record):
            skipped["null or empty texts"] += 1
            continue
        try:
            yield _conversation(record)
        except _Malformed as error:
            pass_over(source, record.line, str(error), data, skipped)


def _is_empty(record: Record) -> bool:
    content = record.content.answer if isinstance(record.content, Exchange) else record.content
    return content is None or (isinstance(content, str) and content.strip() in ("", "[]"))


def _conversation(record: Record) -> Conversation:
    content = record.content
    if isinstance(content, Bad):
        raise _Malformed(content.problem)
    if isinstance(content, Exchange):
        prompt = _as_turns(content.prompt or "", "user")
        turns = _as_turns(content.answer, "assistant")
    else:
        prompt = []
        turns = _as_turns(content, None)
    parsed = [_message(turn, f"message {number}") for number, turn in enumerate(prompt + turns, 1)]
    if sum(len(message["content"]) for message, _ in parsed) > LONGEST:
        raise _Malformed(f"is a conversation above the limit of {LONGEST:,} characters. Split it")
    if not (answers := [n for n, (_, is_trained) in enumerate(parsed) if is_trained and n >= len(prompt)]):
        raise _Malformed("has no message of the assistant's to train on. Add one")
    return Conversation(record.line, [message for message, _ in parsed], answers)


def _as_turns(content: object, role_of_text: str | None) -> list[object]:
    if isinstance(content, list):
        return content
    assert isinstance(content, str)
    turns = _parse(content)
    # An answer may well be a list of JSON objects. It is no conversation unless its first item has a role.
    if turns and (not role_of_text or _role(turns[0]) in ROLES):
        return turns
    if not role_of_text:
        raise _Malformed("holds text that does not read as a list of messages, as the others do. Fix that record")
    return [{"role": role_of_text, "content": content}]


def _parse(written: str) -> list[object] | None:
    """A table's cell holds JSON, or what pandas writes for a list: Python's form, or numpy's, which has no commas."""
    if len(written) > LONGEST or not _WRITTEN_OUT.match(written):
        return None
    with suppress(ValueError, RecursionError):
        return json.loads(written, strict=False)
    with suppress(ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
        turns = ast.literal_eval(re.sub(r"\}\n +\{", "}, {", written.strip()))
        return turns if isinstance(turns, list) else None
    return None


def _message(turn: object, which: str) -> tuple[Message, bool]:
    """The message, and whether it is an answer to train on."""
    if not (role := _role(turn)):
        raise _Malformed(f'has no role in {which}. Write each like {{"role": "user", "content": "Hello"}}')
    if role not in ROLES:
        raise _Malformed(f'has the role "{role[:40]}" in {which}. Make it system, user, assistant or tool')
    if _field(turn, "tool_calls", "function_call"):
        raise _Malformed(f"has a call of a tool in {which}, beside its content. Write the call into the content")
    text = _field(turn, "content", "value", "text")
    if isinstance(text, list):
        parts = [_field(part, "text") if isinstance(part, dict) else part for part in text]
        if not all(isinstance(part, str) for part in parts):
            raise _Malformed(f"has a part that is not text, such as an image, in {which}. Remove that part")
        text = "".join(map(str, parts))
    if not isinstance(text, str):
        raise _Malformed(f'has no text in {which}. Put it under "content"')
    if undecoded_at(text) is not None:
        raise _Malformed(f"has undecodable bytes in {which}. Set data.encoding (cp1252 is usual on Windows)")
    return {"role": ROLES[role], "content": text}, ROLES[role] == "assistant" and _field(turn, "weight") != 0


def _is_message(turn: object) -> bool:
    """An e-mail has a "from" too, but neither a speaker that we know nor its text under these names."""
    return _role(turn) in ROLES or bool(_role(turn) and _field(turn, "content", "value"))


def _role(turn: object) -> str:
    return str(_field(turn, "role", "from") or "").strip().lower()


def _field(turn: object, *names: str) -> object:
    """The first of them that is set. In Parquet, a field that one message has is null in all the others."""
    if not isinstance(turn, dict):
        return None
    keys = [key for key in turn if isinstance(key, str)]
    return next((turn[key] for name in names if (key := match(name, keys)) and turn[key] is not None), None)
