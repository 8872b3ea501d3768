"""From a conversation to ids, and to the mask that says which of them the assistant wrote."""

import operator
import re
from collections.abc import Sequence
from itertools import takewhile
from pathlib import Path
from typing import NamedTuple

import numpy as np

from codsworth.config.schema import DataConfig
from codsworth.data.templates import DEFAULT, Message, Refused, Template, read_template_file
from codsworth.data.tokenizer import TOKENIZER_FILES, Tokenizer, load_tokenizer, own_template_text
from codsworth.errors import UserError
from codsworth.files import read_json, write_json

# Where message N's words start and stop in a template's output. No valid text holds these surrogates.
_START, _STOP = "\ud800<{}\ud801", "\ud800>{}\ud801"
_MARKER = re.compile("\ud800([<>])(\\d+)\ud801")
_EXAMPLE = [{"role": "user", "content": "A question"}, {"role": "assistant", "content": "An answer"}]
Span = tuple[int, int]  # of characters


class Encoded(NamedTuple):
    ids: np.ndarray
    trained: np.ndarray  # for each id, whether it is a target
    trained_bytes: int


class Chat:
    """A tokenizer with a template. It gives the ids that transformers' apply_chat_template does."""

    def __init__(self, tokenizer: Tokenizer) -> None:
        assert tokenizer.template
        self.tokenizer, self._template = tokenizer, tokenizer.template
        self._marks = {"eos_token": tokenizer.spelling(tokenizer.end_id)}
        if tokenizer.start_id is not None:
            self._marks["bos_token"] = tokenizer.spelling(tokenizer.start_id)
        added = tokenizer.backend.get_added_tokens_decoder()
        self._special = {index for index, token in added.items() if token.special}
        ids = {token.content: index for index, token in added.items()}
        longest_first = sorted(ids, key=len, reverse=True)
        self._turn_end = re.compile(rf"\s*?({'|'.join(map(re.escape, longest_first))})")
        text, spans = self._lay_out(_EXAMPLE)
        self.turn_end_id = ids[self._end_of_turn(text, spans[1][1])[1]]

    def encode(self, messages: Sequence[Message], answers: Sequence[int]) -> Encoded:
        """`answers` numbers the messages to train on, each with the token that ends its turn."""
        text, spans = self._lay_out(messages)
        ids, offsets = self._tokenize(text, list(spans.values()))
        trained, size = np.zeros(len(ids), bool), 0
        for start, stop in (spans[index] for index in answers):
            end = self._end_of_turn(text, stop)
            trained[np.searchsorted(offsets[:, 1], start, "right") : np.searchsorted(offsets[:, 0], end.end())] = True
            size += len(text[start : end.start(1)].encode())
        return Encoded(ids, trained, size)

    def prompt(self, messages: Sequence[Message]) -> list[int]:
        """The conversation so far, up to where the assistant's next words begin."""
        text, spans = self._lay_out(messages, then_answer=True)
        return self._tokenize(text, list(spans.values()))[0].tolist()

    def _lay_out(self, messages: Sequence[Message], then_answer: bool = False) -> tuple[str, dict[int, Span]]:
        """The template's output, and where each message's words stand in it.

        Few templates tell, so it runs a second time, on messages with a marker at each end of their words.
        """
        text = self._template.render(messages, self._marks, then_answer)
        # A template may leave out a blank system turn, which markers would keep it from doing.
        wanted = {n for n, message in enumerate(messages) if message["content"].strip() or _is_answer(message)}
        marked = [_marked(message, n) if n in wanted else message for n, message in enumerate(messages)]
        unmarked, places = _without_markers(self._template.render(marked, self._marks, then_answer))
        spans = {}
        for index in sorted(wanted):
            role, content = messages[index]["role"], messages[index]["content"]
            if (">", index) not in places:
                raise Refused(f"leaves out message {index + 1}, of the role {role}")
            start, stop = places.get(("<", index)), places[">", index]
            if start is None:  # It has rewritten how the message begins, as those of reasoning models do.
                before = self._template.render(messages[:index], self._marks, then_answer=True) if index else ""
                start = sum(1 for _ in takewhile(bool, map(operator.eq, before, text[:stop])))
            elif text.endswith(indent := _indent(content), 0, start):
                start -= len(indent)
            spans[index] = start, stop
        if unmarked != text:
            raise Refused("rewrites the messages so that their words cannot be told from its own")
        return text, spans

    def _end_of_turn(self, text: str, words_stop: int) -> re.Match[str]:
        if not (end := self._turn_end.match(text, words_stop)):
            raise Refused("puts no special token, such as eos_token, right after the assistant's words")
        return end

    def _tokenize(self, text: str, words: list[Span]) -> tuple[np.ndarray, np.ndarray]:
        """The ids, and the span of each. A special token's string is that token only where the template wrote it."""
        tokens = self.tokenizer.encode_with_spans(text, parse_special=True)
        in_words = np.zeros(len(text), bool)
        for start, stop in words:
            in_words[start:stop] = True
        special = [token for token in tokens if token[0] in self._special]
        real = [token for token in special if not in_words[_last_character(text, *token[1:])]]
        if len(real) < len(special):  # Then all that lies between the real ones is read again, as mere text.
            tokens, done = [], 0
            for token in [*real, None]:
                between = self.tokenizer.encode_with_spans(text[done : token[1] if token else None], False)
                tokens += [(index, done + start, done + stop) for index, start, stop in between]
                if token:
                    tokens.append(token)
                    done = token[2]
        table = np.array(tokens, np.int64)
        return table[:, 0], table[:, 1:]


def _last_character(text: str, start: int, stop: int) -> int:
    """Of a special token itself, which may have swallowed the white space around it."""
    return start + max(len(text[start:stop].rstrip()), 1) - 1


def _is_answer(message: Message) -> bool:
    return message["role"] == "assistant"


def _indent(content: str) -> str:
    return content[: len(content) - len(content.lstrip())]


def _marked(message: Message, index: int) -> Message:
    """White space stays outside the markers, so that a template can still trim it."""
    content = message["content"]
    indent, words = _indent(content), content.strip()
    rest = content[len(indent) + len(words) :]
    return message | {"content": indent + _START.format(index) + words + _STOP.format(index) + rest}


def _without_markers(marked: str) -> tuple[str, dict[tuple[str, int], int]]:
    """The text, and where in it each marker stood."""
    places, removed = {}, 0
    for marker in _MARKER.finditer(marked):
        places[marker[1], int(marker[2])] = marker.start() - removed
        removed += len(marker[0])
    return _MARKER.sub("", marked), places


def open_chat(tokenizer: Tokenizer, name: str) -> Chat:
    """`name` is that of its template, for the message that refuses a bad one."""
    try:
        return Chat(tokenizer)
    except Refused as error:
        raise UserError(
            f"The chat template of {name}, given a question and an answer, {error}. "
            "Mend it, or train with data.chat_template=default."
        ) from None


def wanted_template(data: DataConfig) -> tuple[Template, str]:
    """The template that data.chat_template stands for, and what to call it."""
    name = data.chat_template
    if name == "auto" and data.tokenizer not in ("auto", "bpe"):
        return load_tokenizer(data.tokenizer, data.end_token).template or DEFAULT, data.tokenizer
    key = f"data.chat_template={name}"
    if name in ("auto", "default"):
        return DEFAULT, key
    path = Path(name).expanduser()
    if path.suffix.lower() in (".jinja", ".jinja2", ".j2") or (path.is_file() and path.suffix != ".json"):
        return Template.written_as(read_template_file(path)), key
    if not (template := load_tokenizer(name).template):
        raise UserError(f"{key} has no chat template. Name a .jinja file or a chat model, or set it to default.")
    return template, key


def equip_for_chat(folder: Path, tokenizer: Tokenizer) -> None:
    """Lets transformers and servers talk to the model in `folder` as it was trained, and stop where its turn ends."""
    if not tokenizer.template:
        return
    if own_template_text(folder) != tokenizer.template.text:  # It has its original's tokenizer, which had another.
        for file in [file for pattern in (*TOKENIZER_FILES, "chat_template*") for file in folder.glob(pattern)]:
            file.unlink(missing_ok=True)
        tokenizer.save(folder)
    try:
        turn_end_id = Chat(tokenizer).turn_end_id
    except Refused:  # It came with the model, and nothing was trained with it.
        return
    file = folder / "generation_config.json"
    settings = read_json(file) if file.exists() else {"pad_token_id": tokenizer.end_id}
    named = settings.get("eos_token_id")
    ends = named if isinstance(named, list) else [tokenizer.end_id if named is None else named]
    if turn_end_id not in ends or not file.exists():
        settings.pop("_from_model_config", None)  # With it, transformers would take config.json's values instead.
        write_json(file, settings | {"eos_token_id": list(dict.fromkeys([turn_end_id, *ends]))})
