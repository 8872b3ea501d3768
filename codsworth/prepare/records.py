"""What every reader yields, and the rules that they share: how a field is named, and how large a record may be."""

import itertools
from collections.abc import Collection, Iterable, Iterator
from typing import IO, NamedTuple

import numpy as np

from codsworth.config.schema import DataConfig

RECORD_LIMIT = 256 * 2**20  # characters in one JSON or CSV record
BLOCK = 1 << 20
_ANSWERS = ("completion", "response", "answer", "output")
_OFTEN_ABSENT = ("input", "context")
SYSTEM_FIELDS = ("system", "system_prompt", "system_message")
REASONING_FIELDS = ("reasoning_content", "thinking", "reasoning")
PROMPT_FIELDS = ("instruction", "input", "context")  # Only the user knows where in a prompt they go.
RECORD_MARKS = ("label", "weight", "train")  # may say that a whole conversation is not to be trained on
CONVERSATION_FIELDS = {
    *SYSTEM_FIELDS,
    *REASONING_FIELDS,
    *PROMPT_FIELDS,
    "history",
    "tools",
    "functions",
    "documents",
    "chat_template_kwargs",
    "enable_thinking",
}
_USUAL = {  # names of fields, for advice
    "text_field": ("content", "body", "document", "messages", "conversations", "conversation", *_ANSWERS),
    "prompt_field": ("prompt", "instruction", "question", "input"),
}


class Bad(NamedTuple):
    """A record that data.skip_bad may pass over."""

    problem: str


Field = str | list[object] | None  # A list holds messages.


class Exchange(NamedTuple):
    prompt: Field
    answer: Field


class Record(NamedTuple):
    line: int
    content: Field | Exchange | np.ndarray | Bad  # an array holds ids
    closed: bool = True  # False if the document goes on in the next record
    fields: object = None  # the whole row or JSON value, of which a conversation may take more


class Broken(Exception):
    """(line, problem): nothing after this can be read, so data.skip_bad could not count what it drops."""


def prompt_fields(data: DataConfig) -> list[str]:
    """Several, as in instruction+input, make one prompt."""
    return data.prompt_field.split("+") if data.prompt_field else []


def content_in(value: object, data: DataConfig) -> Field | Exchange | Bad:
    """What a JSON object or a row holds under data.text_field and data.prompt_field."""
    if data.prompt_field and isinstance(value, dict):  # An answer may be a number, and Alpaca may leave out its input.
        optional = {name: None for name in prompt_fields(data)[1:] if name in _OFTEN_ABSENT and not match(name, value)}
        value = optional | {key: str(one) if type(one) in (int, float) else one for key, one in value.items()}
    answer = _field(value, data.text_field, "text_field")
    if not data.prompt_field or value is None or isinstance(answer, Bad):
        return answer
    if not isinstance(value, dict):
        return Bad("is not a JSON object. Fix that line")
    parts = [_field(value, name, "prompt_field") for name in prompt_fields(data)]
    for part in parts:
        if isinstance(part, Bad):
            return part
        if isinstance(part, list):
            return Bad("has messages in a prompt of several fields. Name one") if parts[1:] else Exchange(part, answer)
    return Exchange("\n\n".join(str(part) for part in parts if part), answer)


def _field(value: object, name: str, setting: str) -> Field | Bad:
    """A bare string, or a bare list of messages, is its own content."""
    if isinstance(value, str | Bad) or value is None:
        return value
    if not isinstance(value, dict):
        return _messages(value) or Bad("is not a JSON object. Fix that line")
    key = match(name, value)
    outer, _, inner = name.partition(".")
    if key is None and inner and isinstance(value.get(outer), dict):
        return _field(value[outer], inner, setting)
    if key is None:
        likely = [key for key in value if isinstance(value[key], str) or _messages(value[key])]
        return Bad(missing(name, value, likely, setting))
    if isinstance(content := None if value[key] == [] else value[key], str | None):
        return content
    return _messages(content) or Bad(f'has a field "{key}" that is not text. Set data.{setting} to one that is')


def _messages(value: object) -> list[object] | None:
    """A list of objects, or as older versions of `datasets` store one: an object of equally long lists."""
    if isinstance(value, dict) and value.keys() & {"role", "from"}:
        lengths = {len(column) if isinstance(column, list) else None for column in value.values()}
        if len(lengths) == 1 and None not in lengths:
            return [dict(zip(value, row)) for row in zip(*value.values())]
    return value if isinstance(value, list) and value and isinstance(value[0], dict) else None


def match(name: str, names: Collection[str]) -> str | None:
    """Letter case and surrounding spaces only count where they tell two fields apart."""
    if name in names:
        return name
    return next((found for found in names if found.strip().casefold() == name.casefold()), None)


def missing(name: str, names: Iterable[str], likely: list[str], setting: str = "text_field") -> str:
    found = ", ".join(key[:40] for key in itertools.islice(names, 12))
    by_name = {key.lower(): key for key in likely}
    guess = next((by_name[usual] for usual in _USUAL[setting] if usual in by_name), (likely or ["NAME"])[0])
    advice = f"data.{setting}={guess[:40]}"
    prompt = next((by_name[usual] for usual in _USUAL["prompt_field"] if usual in by_name), None)
    if prompt and guess.lower() in _ANSWERS:
        has_input = prompt.lower() == "instruction" and "input" in by_name  # as in Alpaca
        advice += f" data.prompt_field={prompt}{'+input' if has_input else ''}"
    return f'has no field "{name}" (found: {found}). Set {advice}'


def lines(stream: IO[str]) -> Iterator[str]:
    for number, line in enumerate(iter(lambda: stream.readline(RECORD_LIMIT + 1), ""), 1):
        check_size(number, len(line))
        yield line


def check_size(line: int, characters: int) -> None:
    if characters > RECORD_LIMIT:
        raise Broken(
            line, f"has a record above the limit of {RECORD_LIMIT >> 20} MiB. Split it, or save it as plain text"
        )
