"""From a conversation to ids, and to the mask that says which of them the assistant wrote."""

import os
import re
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np

from codsworth.data.templates import Message, Refused
from codsworth.data.tokenizer import TOKENIZER_FILES, Tokenizer, inherited_files, own_template_text
from codsworth.errors import UserError
from codsworth.files import read_json, write_json
from codsworth.hub import end_ids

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
        self.tokenizer = tokenizer
        self._template = tokenizer.template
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
        trained = np.zeros(len(ids), bool)
        size = 0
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

        Few templates tell, so it runs a second time, on messages with a marker at each end of their words. The markers
        are surrogates, which no valid text holds.
        """
        text = self._template.render(messages, self._marks, then_answer)
        # A template may leave out a blank system turn, which markers would keep it from doing.
        wanted = {n for n, one in enumerate(messages) if one["content"].strip() or one["role"] == "assistant"}
        marked = list(messages)
        indents = {}
        for n in wanted:  # White space stays outside the markers, so that a template can still trim it.
            content = messages[n]["content"]
            indents[n], words, rest = content.partition(content.strip()) if content.strip() else (content, "", "")
            marked[n] = messages[n] | {"content": f"{indents[n]}\ud800<{n}\ud801{words}\ud800>{n}\ud801{rest}"}
        unmarked, *pieces = re.split("\ud800(.+?)\ud801", self._template.render(marked, self._marks, then_answer))
        places = {}
        for marker, following in zip(pieces[::2], pieces[1::2]):
            places[marker] = len(unmarked)
            unmarked += following

        spans = {}
        for index in sorted(wanted):
            start = places.get(f"<{index}")
            stop = places.get(f">{index}")
            if stop is None:
                raise Refused(f"leaves out message {index + 1}, of the role {messages[index]['role']}")
            if start is None:  # It has rewritten how the message begins, as those of reasoning models do.
                before = self._template.render(messages[:index], self._marks, then_answer=True) if index else ""
                start = len(os.path.commonprefix([before, text[:stop]]))  # noqa: RUF071
            elif text.endswith(indents[index], 0, start):
                start -= len(indents[index])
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
        # By its last character, since a special token may have swallowed the white space around it.
        real = [(index, a, b) for index, a, b in special if not in_words[a + max(len(text[a:b].rstrip()), 1) - 1]]
        if len(real) < len(special):  # Then all that lies between the real ones is read again, as mere text.
            tokens = []
            done = 0
            for token in [*real, None]:
                between = self.tokenizer.encode_with_spans(text[done : token[1] if token else None], False)
                tokens += [(index, done + start, done + stop) for index, start, stop in between]
                if token:
                    tokens.append(token)
                    done = token[2]
        return np.array(tokens).T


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
        for name in inherited_files(str(folder), TOKENIZER_FILES):
            (folder / name).unlink()
        tokenizer.save(folder)
    try:
        turn_end_id = Chat(tokenizer).turn_end_id
    except Refused:  # It came with the model, and nothing was trained with it.
        return
    file = folder / "generation_config.json"
    settings = read_json(file, {"pad_token_id": tokenizer.end_id})
    ends = end_ids(settings) or [tokenizer.end_id]
    if turn_end_id not in ends or not file.exists():
        settings.pop("_from_model_config", None)  # With it, transformers would take config.json's values instead.
        write_json(file, settings | {"eos_token_id": list(dict.fromkeys([turn_end_id, *ends]))})
