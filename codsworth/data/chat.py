"""From a conversation to ids, and to the mask that says which of them the assistant wrote."""

import os
import re
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np

from codsworth.data.templates import Message, Refused
from codsworth.data.tokenizer import TOKENIZER_FILES, Tokenizer, own_template_text
from codsworth.errors import UserError
from codsworth.files import read_json, write_json

# Where message N's words start and stop in a template's output. No valid text holds these surrogates.
_START, _STOP = "\ud800<{}\ud801", "\ud800>{}\ud801"
_MARKER = re.compile("\ud800([<>])(\\d+)\ud801")
_EXAMPLE = [{"role": "user", "content": "A question"}, {"role": "assistant", "content": "An answer"}]
Spans = dict[int, tuple[int, int]]  # where each message's words lie in the text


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
        self._special = {index for index, token in tokenizer.added.items() if token.special}
        ids = {token.content: index for index, token in tokenizer.added.items()}
        self._turn_end = re.compile(rf"\s*?({'|'.join(map(re.escape, sorted(ids, key=len, reverse=True)))})")
        text, spans = self._lay_out(_EXAMPLE)
        self.turn_end_id = ids[self._end_of_turn(text, spans[1][1])[1]]

    def encode(self, messages: Sequence[Message], answers: Sequence[int]) -> Encoded:
        """`answers` numbers the messages to train on, each with the token that ends its turn."""
        text, spans = self._lay_out(messages)
        ids, starts, stops = self._tokenize(text, spans)
        trained, size = np.zeros(len(ids), bool), 0
        for index in answers:
            start, stop = spans[index]
            end = self._end_of_turn(text, stop)
            trained[stops.searchsorted(start, "right") : starts.searchsorted(end.end())] = True
            size += len(text[start : end.start(1)].encode())
        return Encoded(ids, trained, size)

    def prompt(self, messages: Sequence[Message]) -> list[int]:
        """The conversation so far, up to where the assistant's next words begin."""
        text, spans = self._lay_out(messages, then_answer=True)
        return self._tokenize(text, spans)[0].tolist()

    def _lay_out(self, messages: Sequence[Message], then_answer: bool = False) -> tuple[str, Spans]:
        """The template's output, and where each message's words stand in it.

        Few templates tell, so it runs a second time, on messages with a marker at each end of their words.
        """
        text = self._template.render(messages, self._marks, then_answer)
        # A template may leave out a blank system turn, which markers would keep it from doing.
        wanted = {n for n, one in enumerate(messages) if one["content"].strip() or one["role"] == "assistant"}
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
                start = len(os.path.commonprefix([before, text[:stop]]))  # noqa: RUF071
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

    def _tokenize(self, text: str, spans: Spans) -> np.ndarray:
        """(3, tokens): ids, starts, stops. A special token's string is that token only where the template wrote it."""
        tokens = self.tokenizer.encode_with_spans(text, parse_special=True)
        in_words = np.zeros(len(text), bool)
        for start, stop in spans.values():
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
        return np.array(tokens).T


def _last_character(text: str, start: int, stop: int) -> int:
    """Of a special token itself, which may have swallowed the white space around it."""
    return start + max(len(text[start:stop].rstrip()), 1) - 1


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
