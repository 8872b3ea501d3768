"""From a conversation to ids, and to the mask that says which of them the assistant must write."""

import os
import re
from bisect import bisect_left, bisect_right
from collections.abc import Mapping, Sequence
from contextlib import suppress
from operator import itemgetter
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from codsworth.data.templates import Drops, Message, Refused
from codsworth.data.tokenizer import TOKENIZER_FILES, Tokenizer, any_of, inherited_files, own_template_text
from codsworth.errors import UserError
from codsworth.files import read_json, write_json
from codsworth.hub import end_ids

MARK = "\ud800"  # a surrogate, which no valid text holds
_QUESTION = {"role": "user", "content": "A question"}
_ANSWER = {"role": "assistant", "content": "An answer"}
_TAG = re.compile(r"<[^<>\s]+>|\[/?[A-Z_]+\]")  # such as <think>, which a template may move or respell
Variables = Mapping[str, Any]  # what a template gets beside the messages, such as tools


class Encoded(NamedTuple):
    ids: np.ndarray
    trained: np.ndarray  # for each id, whether it is a target
    trained_bytes: int


class Chat:
    """A tokenizer with a template. It gives the ids that transformers' apply_chat_template does.

    Few templates say where an answer stands. So an answer begins where a server's prompt for it would end, and stops
    after the token with which the template ends an example's answer.
    """

    def __init__(self, tokenizer: Tokenizer) -> None:
        assert tokenizer.template
        self.tokenizer = tokenizer
        self.template = tokenizer.template
        self._marks = {"eos_token": tokenizer.spelling(tokenizer.end_id)}
        if tokenizer.start_id is not None:
            self._marks["bos_token"] = tokenizer.spelling(tokenizer.start_id)
        ids = {token.content: index for index, token in tokenizer.added.items()}
        self._added = any_of(ids)
        # What follows an answer's words, if it is the last message and if it is not.
        texts = [self._render([_QUESTION, _ANSWER, *more], {}) for more in ([], [_QUESTION])]
        if not all(_ANSWER["content"] in text for text in texts):
            raise Refused("leaves out message 2, of the role assistant")
        tails = [text.partition(_ANSWER["content"])[2] for text in texts]
        in_both = self._added.findall(os.path.commonprefix(tails))[-1:]  # noqa: RUF071
        ends = [in_both or self._added.findall(tail)[:1] for tail in tails]
        if not all(ends):
            raise Refused("puts no special token, such as eos_token, right after the assistant's words")
        [self._last_end], [self._earlier_end] = ends
        self.turn_end_id = ids[self._last_end]

    def encode(
        self, messages: Sequence[Message], answers: Sequence[int], variables: Variables, may_drop: bool = False
    ) -> Encoded:
        """`answers` numbers the messages to train on, each with the token that ends its turn."""
        text, messages, variables = self._guarded(messages, variables)
        spans = [self._answer(text, messages, index, variables) for index in answers]
        if not may_drop:
            self._check_nothing_is_lost(text, messages, dict(zip(answers, spans)), variables)
        ids, offsets = self._tokenize(text)
        trained = np.zeros(len(ids), bool)
        size = 0
        for start, end, stop in spans:
            trained[bisect_right(offsets, start, key=itemgetter(1)) : bisect_left(offsets, stop, key=itemgetter(0))] = 1
            size += len(_unguarded(text[start:end]).encode())
        return Encoded(np.array(ids), trained, size)

    def prompt(self, messages: Sequence[Message]) -> list[int]:
        """The conversation so far, up to where the assistant's next words begin."""
        return self._tokenize(self._guarded(messages, {}, then_answer=True)[0])[0]

    def _render(self, messages: Sequence[Message], variables: Variables, then_answer: bool = False) -> str:
        return self.template.render(messages, {**variables, **self._marks}, then_answer)

    def _guarded(
        self, messages: Sequence[Message], variables: Variables, then_answer: bool = False
    ) -> tuple[str, Sequence[Message], Variables]:
        """The template's output and its input, with a MARK inside each special token's string that is mere text."""

        def guard(value: Any) -> Any:
            if isinstance(value, str):
                return self.tokenizer.special_strings.sub(lambda found: found[0][0] + MARK + found[0][1:], value)
            if isinstance(value, Mapping):
                return {key: guard(one) for key, one in value.items()}
            return list(map(guard, value)) if isinstance(value, list) else value

        text = self._render(messages, variables, then_answer)
        given = [list(messages), variables]
        if not self.tokenizer.parses_documents and (guarded := guard(given)) != given:
            other = self._render(guarded[0], guarded[1], then_answer)
            if _unguarded(other) == text:  # Otherwise the template looks for such a string, as for a special </think>.
                return other, guarded[0], guarded[1]
        return text, messages, variables

    def _answer(self, text: str, messages: Sequence[Message], index: int, variables: Variables) -> tuple[int, int, int]:
        """Where it starts in the text, and where the token that ends it starts and stops."""
        if not index:
            raise Refused("has nothing before the assistant's first message to make a prompt of")
        start = self._start(text, messages, index, variables)
        ending = self._earlier_end if messages[index + 1 :] else self._last_end
        count = 1
        if calls := messages[index].get("tool_calls"):  # These may have an ending of their own, or one for each.
            so_far = self._render(messages[: index + 1], variables)
            own = so_far[self._start(so_far, messages[: index + 1], index, variables) :]
            if calls[-1]["function"]["name"] in own and (tokens := self._added.findall(own)):
                ending = tokens[-1]
                count = tokens.count(ending)
        end = start - 1
        for _ in range(count):
            if (end := text.find(ending, end + 1)) < 0:
                raise Refused(f"does not end message {index + 1} with {ending}")
        return start, end, end + len(ending)

    def _start(self, text: str, messages: Sequence[Message], index: int, variables: Variables) -> int:
        """Where the prompt for that message ends in the whole conversation's text."""
        if text.startswith(prompt := self._render(messages[:index], variables, then_answer=True)):
            return len(prompt)
        # The template rewrites earlier turns as more follow. So compare only what comes after the message before.
        marked = list(messages)
        words = marked[index - 1].get("content", "")
        marked[index - 1] = marked[index - 1] | {"content": words.rstrip() + MARK * 2 + words[len(words.rstrip()) :]}
        _, found, rest = self._render(marked, variables).rpartition(MARK * 2)
        if not found:
            raise Refused(f"leaves out message {index}, of the role {marked[index - 1]['role']}")
        opening = self._render(marked[:index], variables, then_answer=True).rpartition(MARK * 2)[2]
        return len(text) - len(rest) + len(os.path.commonprefix([opening, rest]))  # noqa: RUF071

    def _check_nothing_is_lost(
        self, text: str, messages: Sequence[Message], spans: Mapping[int, tuple[int, int, int]], variables: Variables
    ) -> None:
        """A template may rewrite prompts, and drop the reasoning of earlier turns, since it does so when serving."""
        for name in variables.keys() & {"tools", "documents"}:
            if self._render(messages, {**variables, name: None}) == text:
                raise Drops(f"leaves out the {name}")
        for index, message in enumerate(messages):
            content = message.get("content", "")
            if index in spans:
                needed = {"the tool call": " ".join(call["function"]["name"] for call in message.get("tool_calls", ()))}
                if index == max(spans):
                    needed |= {"the reasoning": message.get("reasoning_content", ""), "words": content}
                for what, words in needed.items():
                    if lost := _first_lost(words, text[slice(*spans[index][:2])]):
                        raise Drops(f'leaves out {what} of message {index + 1}, such as "{lost}"')
            if content.strip() not in text:
                marked = [*messages[:index], message | {"content": MARK * 2}, *messages[index + 1 :]]
                if MARK * 2 not in self._render(marked, variables):
                    raise Drops(f"leaves out message {index + 1}, of the role {message['role']}")

    def _tokenize(self, text: str) -> tuple[list[int], list[tuple[int, int]]]:
        """The ids, and where each starts and stops in the text."""
        backend = self.tokenizer.backend
        backend.encode_special_tokens = False
        if MARK not in text:
            encoded = backend.encode(text, add_special_tokens=False)
            return encoded.ids, encoded.offsets
        # Then all that lies between the real special tokens is read again, as mere text.
        encoded = backend.encode(text.replace(MARK, "\0"), add_special_tokens=False)
        added = self.tokenizer.added
        real = [(one, span) for one, span in zip(encoded.ids, encoded.offsets) if one in added and added[one].special]
        backend.encode_special_tokens = True
        tokens = []
        done = 0
        for token in [*real, (None, (len(text), 0))]:
            places = [at for at in range(done, token[1][0]) if text[at] != MARK]
            between = backend.encode(_unguarded(text[done : token[1][0]]), add_special_tokens=False)
            places.append(token[1][0])
            tokens += [*((one, (places[a], places[b])) for one, (a, b) in zip(between.ids, between.offsets)), token]
            done = token[1][1]
        ids, offsets = map(list, zip(*tokens[:-1]))
        return ids, offsets


def _unguarded(text: str) -> str:
    return text.replace(MARK, "")


def _first_lost(given: str, written: str) -> str | None:
    """The first of the words that `written` lacks, in their order."""
    at = 0
    for word in () if given.strip() in written else re.findall(r"\w+", _TAG.sub(" ", given)):
        if not (at := written.find(word, at) + 1):
            return word
    return None


def open_chat(tokenizer: Tokenizer, name: str) -> Chat:
    """`name` is that of its template, for the message that refuses a bad one."""
    try:
        return Chat(tokenizer)
    except Refused as error:
        raise UserError(
            f"The chat template of {name}, given a question and an answer, {error}. "
            "Mend it, or train with data.chat_template=default."
        ) from None


def turn_end_id(tokenizer: Tokenizer) -> int | None:
    """None if its template does not work. That may have come with the model, and nothing been trained with it."""
    with suppress(Refused, UserError):
        return Chat(tokenizer).turn_end_id
    return None


def equip_for_chat(folder: Path, tokenizer: Tokenizer, turn_end: int | None) -> None:
    """Lets transformers and servers talk to the model in `folder` as it was trained, and stop where its turn ends."""
    if tokenizer.template and own_template_text(folder) != tokenizer.template.text:  # Its original had another.
        for name in inherited_files(str(folder), TOKENIZER_FILES):
            (folder / name).unlink()
        tokenizer.save(folder)
    file = folder / "generation_config.json"
    settings = read_json(file, {"pad_token_id": tokenizer.end_id})
    ends = end_ids(settings) or [tokenizer.end_id]
    if turn_end is not None and (turn_end not in ends or not file.exists()):
        settings.pop("_from_model_config", None)  # With it, transformers would take config.json's values instead.
        write_json(file, settings | {"eos_token_id": list(dict.fromkeys([turn_end, *ends]))})
