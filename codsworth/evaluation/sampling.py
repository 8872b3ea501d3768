"""Generating text, a token at a time."""

from collections.abc import Collection, Iterable, Iterator
from typing import NamedTuple

import torch

from codsworth.data.chat import Chat
from codsworth.data.templates import Message
from codsworth.data.tokenizer import Tokenizer
from codsworth.errors import CodsworthError
from codsworth.model.cache import Predictor
from codsworth.model.creation import LoadedModel


class Sampling(NamedTuple):
    max_tokens: int
    temperature: float = 0.8  # 0 always takes the likeliest token
    top_p: float = 0.95
    seed: int = 0


def generate(loaded: LoadedModel, tokenizer: Tokenizer, prompt: str, sampling: Sampling) -> Iterator[str]:
    """The continuation, as it comes."""
    ids = tokenizer.encode_prompts([prompt])[0] or [tokenizer.end_id]
    return _as_text(ids, draw_tokens(loaded, ids, tokenizer.size, {tokenizer.end_id}, sampling), tokenizer)


def answer(loaded: LoadedModel, chat: Chat, messages: list[Message], sampling: Sampling) -> Iterator[str]:
    """The assistant's next turn, as it comes."""
    tokenizer = chat.tokenizer
    ids = chat.prompt(messages)
    ends = {chat.turn_end_id, tokenizer.end_id}
    return _as_text([], draw_tokens(loaded, ids, tokenizer.size, ends, sampling), tokenizer)


@torch.no_grad()
def draw_tokens(
    loaded: LoadedModel, prompt: list[int], size: int, ends: Collection[int], sampling: Sampling
) -> Iterator[int]:
    """Up to the first of `ends`. Only ids below `size` are sampled, as a padded vocabulary has some without a token."""
    predict = Predictor(loaded)
    generator = torch.Generator().manual_seed(sampling.seed % 2**64)
    ids = list(prompt)
    for _ in range(sampling.max_tokens):
        logits = predict(ids)[:size].float().cpu()
        if not logits.max().isfinite():
            raise CodsworthError("The model's logits are not finite, so it has diverged. Use an earlier checkpoint.")
        token = int(logits.argmax())
        if sampling.temperature:
            probs, order = ((logits - logits.max()) / sampling.temperature).softmax(-1).sort(descending=True)
            probs[probs.cumsum(0) - probs >= sampling.top_p] = 0
            token = int(order[torch.multinomial(probs, 1, generator=generator)])
        if token in ends:
            return
        ids.append(token)
        yield token


def _as_text(before: list[int], tokens: Iterable[int], tokenizer: Tokenizer) -> Iterator[str]:
    """How a token is spelt can depend on those before it, so the whole text is decoded each time."""
    ids = list(before)
    shown = len(tokenizer.decode(before))
    for token in tokens:
        ids.append(token)
        if not (text := tokenizer.decode(ids)).endswith("\ufffd"):  # Otherwise a character is half-way there.
            yield text[shown:]
            shown = len(text)
    yield tokenizer.decode(ids)[shown:]
