"""From chat data, in the many forms that datasets keep it in, to the messages and variables that a template takes."""

import ast
import json
import re
from collections import Counter
from collections.abc import Iterator
from contextlib import suppress
from itertools import chain, islice
from typing import Any, NamedTuple

from codsworth.config.schema import DataConfig
from codsworth.data.templates import Message
from codsworth.errors import UserError
from codsworth.prepare.documents import pass_over, read_records, refusal, undecoded_at
from codsworth.prepare.records import (
    CONVERSATION_FIELDS,
    PROMPT_FIELDS,
    REASONING_FIELDS,
    RECORD_MARKS,
    SYSTEM_FIELDS,
    Bad,
    Exchange,
    Record,
    prompt_fields,
)
from codsworth.prepare.streams import Input

_NAMES = {
    "system": "system developer",
    "user": "user human prompter",
    "assistant": "assistant gpt chatgpt model bot function_call",
    "tool": "tool observation function function_response ipython",
}
ROLES = {name: role for role in _NAMES for name in _NAMES[role].split()}
RECORDS_TO_JUDGE_BY = 16
_WITHOUT_FIELDS = ("text", "bin")
_WRITTEN_OUT = re.compile(r"""\s*\[\s*\{.{0,200}?["'](role|content|from|value)["']\s*:""", re.DOTALL)
_UNPARSED = ValueError, SyntaxError, TypeError, RecursionError, MemoryError
LONGEST = 4_000_000  # characters in a conversation, which is tokenized in one piece, at some 100 bytes for each
MOST_MESSAGES = 2000  # The template runs once more for each answer.
READ_OR_REFUSED = {"role", "content", "tool_calls", *REASONING_FIELDS}  # of a message; Chat refuses to lose these
_MUST_BE_READ = re.compile(
    r"(?i)(available)?(tool|function)(s|calls?)|system(instruction|prompt)s?|(image|audio|video|lossmask)s?|refusal"
)
# The names of fields that say whether to train on a message, and how those begin that say the opposite.
_TRAINS = re.compile(r"train(?!t)|learn|loss|weight|^(mask|masked|ignore|skip)$")
_NEGATES = re.compile(r"(do_?)?not?[_-]|dont|non|un|mask|ignore|skip|exclude|disable")


class Conversation(NamedTuple):
    line: int
    messages: list[Message]
    answers: list[int]  # the messages to train on
    variables: dict[str, Any]  # for the template, such as tools
    unread: list[str]  # the record's other fields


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
        if source.format in ("parquet", "arrow"):
            record = Record(record.line, _without_nulls(record.content), fields=_without_nulls(record.fields))
        try:
            yield _conversation(source, record, data)
        except _Malformed as error:
            pass_over(source, record.line, str(error), data, skipped)


def _is_empty(record: Record) -> bool:
    content = record.content.answer if isinstance(record.content, Exchange) else record.content
    return content is None or (isinstance(content, str) and content.strip() in ("", "[]"))


def _without_nulls(value: Any) -> Any:
    """In Arrow, a field that one row or message has is null in all the others."""
    if isinstance(value, dict):
        return {key: _without_nulls(one) for key, one in value.items() if one is not None}
    if isinstance(value, Exchange):
        return Exchange(*map(_without_nulls, value))
    return list(map(_without_nulls, value)) if isinstance(value, list) else value


def _conversation(source: Input, record: Record, data: DataConfig) -> Conversation:
    content = record.content
    if isinstance(content, Bad):
        raise _Malformed(content.problem)
    if isinstance(content, Exchange):
        prompt = _as_turns(content.prompt or "", "user")
        turns = _as_turns(content.answer, "assistant")
    else:
        prompt = []
        turns = _as_turns(content, None)
    named = "+".join([data.text_field, *prompt_fields(data), data.ignore_fields or ""]).lower()
    named_fields = {name.partition(".")[0] for name in named.split("+")}
    fields = {key.strip().lower(): x for key, x in record.fields.items()} if isinstance(record.fields, dict) else {}
    fields = {key: x for key, x in fields.items() if key not in named_fields and x not in (None, "", [], {})}

    for name in RECORD_MARKS:  # A label of 0 may be a class. One that is false marks a bad answer.
        if fields.get(name) is False or (name != "label" and fields.get(name) == 0):
            raise _Malformed(f'is not to be trained on, by its "{name}". Remove it, set data.ignore_fields={name}')
    prompt = [*_history(fields.get("history")), *prompt]
    system = _field(fields, *SYSTEM_FIELDS)
    if system and [{"role": "system", "content": system}] != (prompt + turns)[:1]:
        prompt.insert(0, {"role": "system", "content": system})
    if (reasoning := _field(fields, *REASONING_FIELDS)) and turns and isinstance(turns[-1], dict):
        turns = [*turns[:-1], {"reasoning_content": reasoning} | turns[-1]]
    parsed = [_message(turn, f"message {n}", named_fields) for n, turn in enumerate(prompt + turns, 1)]
    messages = [message for message, _ in parsed]
    variables = _decoded(fields.get("chat_template_kwargs", {}), dict, "chat_template_kwargs")
    for name, given in (("tools", _field(fields, "tools", "functions")), ("documents", fields.get("documents"))):
        if given := _decoded(given or [], list, name):
            variables = variables | {name: given}
    if "enable_thinking" in fields:
        variables = {"enable_thinking": _is_true(fields["enable_thinking"], "enable_thinking")} | variables

    whole = json.dumps([messages, variables], ensure_ascii=False, default=str)
    if len(whole) > LONGEST or len(messages) > MOST_MESSAGES:
        raise _Malformed(
            f"is a conversation above the limit of {LONGEST:,} characters or {MOST_MESSAGES:,} messages. Split it"
        )
    if undecoded_at(whole) is not None:
        raise _Malformed("has undecodable bytes. Set data.encoding (cp1252 is usual on Windows)")
    for name in PROMPT_FIELDS:
        if isinstance(text := fields.get(name), str) and not any(
            text.strip() in one.get("content", "") for one in messages
        ):
            raise refusal(
                source,
                record.line,
                f'has a field "{name}", which would not be read. Add it to data.prompt_field, as in '
                f"instruction+input, or set data.ignore_fields={name}",
            )
    if not (answers := [n for n, (_, is_trained) in enumerate(parsed) if is_trained and n >= max(len(prompt), 1)]):
        raise _Malformed("has no message of the assistant's to train on, after one that it answers. Add one")
    return Conversation(
        record.line, messages, answers, variables, [key for key in fields if key not in CONVERSATION_FIELDS]
    )


def unread_fields(source: Input, conversation: Conversation, template: str) -> list[str]:
    """A message's fields all go to the template, which cannot read one that it never names."""
    given = {name for message in conversation.messages for name, x in message.items() if x} - READ_OR_REFUSED
    unread = [*conversation.unread, *(name for name in given if name not in template)]
    for name in unread:
        if _MUST_BE_READ.fullmatch(name.replace("_", "")):
            raise refusal(
                source,
                conversation.line,
                f'has a field "{name}", which belongs to the conversation and would not be read. Write it as '
                f"transformers takes it, or set data.ignore_fields={name.lower()}",
            )
    return unread


def _history(given: object) -> list[object]:
    """Messages, or Alpaca's pairs of a question and its answer."""
    turns = []
    for item in _decoded(given or [], list, "history"):
        is_pair = isinstance(item, list) and len(item) == 2
        turns += (
            [{"role": role, "content": text} for role, text in zip(("user", "assistant"), item)] if is_pair else [item]
        )
    return turns


def _decoded(value: object, kind: type, name: str) -> Any:
    """A table's cell holds a list or an object as JSON, or in Python's form."""
    for parse in json.loads, ast.literal_eval:
        with suppress(*_UNPARSED):
            value = parse(value) if isinstance(value, str) else value
    if not isinstance(value, kind):
        raise _Malformed(f'has a field "{name}" that is no {kind.__name__}. Fix it, set data.ignore_fields={name}')
    return value


def _is_true(value: object, name: str) -> bool:
    if (word := str(value).lower()) not in ("true", "1", "1.0", "false", "0", "0.0"):
        raise _Malformed(
            f'has "{name}": {word[:40]}, which is neither true nor false. Fix it, set data.ignore_fields={name}'
        )
    return word[0] in "t1"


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
    with suppress(*_UNPARSED):
        turns = ast.literal_eval(re.sub(r"\}\n +\{", "}, {", written.strip()))
        return turns if isinstance(turns, list) else None
    return None


def _message(turn: object, which: str, ignored: set[str]) -> tuple[Message, bool]:
    """The message with all its fields, and whether it is an answer to train on."""
    if not isinstance(turn, dict) or not (role := _role(turn)):
        raise _Malformed(f'has no role in {which}. Write each like {{"role": "user", "content": "Hello"}}')
    if role not in ROLES:
        raise _Malformed(f'has the role "{role[:40]}" in {which}. Make it system, user, assistant or tool')
    is_trained = ROLES[role] == "assistant"
    message: Message = {}
    for key, value in turn.items():
        name = str(key).strip().lower()
        if value is None or name in ("role", "from"):
            continue
        if name in ("content", "value", "text"):
            message.setdefault("content", value)
        elif name in ignored:
            continue
        elif _TRAINS.search(name):
            is_trained = is_trained and not _forbids_training(name, value)
        else:
            message[key] = value
    if isinstance(parts := message.get("content"), list):
        message["content"] = ""
        for part in parts:
            text = _field(part, "text", "value", *REASONING_FIELDS) if isinstance(part, dict) else part
            kind = _field(part, "type") or "text"
            if not isinstance(text, str) or kind not in ("text", "input_text", "output_text", *REASONING_FIELDS):
                raise _Malformed(f"has a part that is not text, such as an image, in {which}. Remove that part")
            marks = {name.lower(): x for name, x in part.items()} if isinstance(part, dict) and is_trained else {}
            if any(_forbids_training(name, x) for name, x in marks.items() if name not in ignored):
                raise _Malformed(f"marks a part of {which} as not to train on. Mark the whole message, or no part")
            key = "reasoning_content" if kind in REASONING_FIELDS else "content"
            message[key] = message.get(key, "") + text
    if reasoning := _field(message, *REASONING_FIELDS):  # under both names that templates read
        message |= {"reasoning_content": reasoning, "thinking": reasoning}
    if role == "function_call":  # ShareGPT's
        message["function_call"] = message.pop("content", None)
    if calls := message.pop("tool_calls", None) or message.pop("function_call", None):
        message["tool_calls"] = _calls(calls, which)
    if not isinstance(message.get("content", "" if calls else None), str) or not isinstance(reasoning or "", str):
        raise _Malformed(f'has no text in {which}. Put it under "content"')
    return message | {"role": ROLES[role]}, is_trained


def _forbids_training(name: str, value: object) -> bool:
    """As in weight: 0 or no_loss: true."""
    return value is not None and bool(_TRAINS.search(name)) and _is_true(value, name) == bool(_NEGATES.match(name))


def _calls(given: object, which: str) -> list[Message]:
    """In transformers' form: each has a function, with a name and arguments."""
    calls = _decoded(given, object, "tool_calls")
    calls = calls if isinstance(calls, list) else [calls]
    calls = [
        {"type": "function", "function": call} if _field(call, "name") and "function" not in call else call
        for call in calls
    ]
    if not all(isinstance(_field(_field(call, "function"), "name"), str) for call in calls):
        raise _Malformed(f'has a tool call without a name in {which}. Write it like {{"name": "f", "arguments": {{}}}}')
    for function in (call["function"] for call in calls):
        if "arguments" not in function and (arguments := _field(function, "args", "parameters", "input")):
            function["arguments"] = arguments
    return calls


def _is_message(turn: object) -> bool:
    """An e-mail has a "from" too, but neither a speaker that we know nor its text under these names."""
    return _role(turn) in ROLES or bool(_role(turn) and _field(turn, "content", "value"))


def _role(turn: object) -> str:
    return str(_field(turn, "role", "from") or "").strip().lower()


def _field(turn: object, *names: str) -> object:
    """The first of them that is set."""
    if not isinstance(turn, dict):
        return None
    found = {str(key).strip().lower(): value for key, value in turn.items() if value is not None}
    return next((found[name] for name in names if name in found), None)
