"""Generating text, a token at a time."""

from collections.abc import Collection, Iterable, Iterator
from dataclasses import dataclass

import torch

from codsworth.data.chat import Chat
from codsworth.data.templates import Message
from codsworth.data.tokenizer import Tokenizer
from codsworth.errors import CodsworthError
from codsworth.model.cache import Predictor
from codsworth.model.creation import LoadedModel


@dataclass(frozen=True)
class Sampling:
    max_tokens: int
    temperature: float = 0.8  # 0 always takes the likeliest token
    top_p: float = 0.95
    seed: int = 0


def generate(
    loaded: LoadedModel,
    tokenizer: Tokenizer,
    prompt: str,
    max_tokens: int,
    temperature: float = 0.8,
    top_p: float = 0.95,
    seed: int = 0,
) -> Iterator[str]:
    """The continuation, as it comes."""
    ids = tokenizer.encode_prompts([prompt])[0] or [tokenizer.end_id]
    sampling = Sampling(max_tokens, temperature, top_p, seed)
    return _as_text(ids, draw_tokens(loaded, ids, tokenizer.size, {tokenizer.end_id}, sampling), tokenizer)


def answer(loaded: LoadedModel, chat: Chat, messages: list[Message], sampling: Sampling) -> Iterator[str]:
    """The assistant's next turn, as it comes."""
    tokenizer, ids = chat.tokenizer, chat.prompt(messages)
    ends = {chat.turn_end_id, tokenizer.end_id}
    return _as_text([], draw_tokens(loaded, ids, tokenizer.size, ends, sampling), tokenizer)


@torch.no_grad()
def draw_tokens(
    loaded: LoadedModel, prompt: list[int], size: int, ends: Collection[int], sampling: Sampling
) -> Iterator[int]:
    """Up to the first of `ends`. Only ids below `size` are sampled, as a padded vocabulary has some without a token."""
    predict, generator, ids = Predictor(loaded), torch.Generator().manual_seed(sampling.seed), list(prompt)
    for _ in range(sampling.max_tokens):
        token = _sample(predict(ids)[:size].float().cpu(), sampling.temperature, sampling.top_p, generator)
        if token in ends:
            return
        ids.append(token)
        yield token


def _as_text(before: list[int], tokens: Iterable[int], tokenizer: Tokenizer) -> Iterator[str]:
    """How a token is spelt can depend on those before it, so the whole text is decoded each time."""
    ids, shown = list(before), len(tokenizer.decode(before))
    for token in tokens:
        ids.append(token)
        if not (text := tokenizer.decode(ids)).endswith("\ufffd"):  # Otherwise a character is half-way there.
            yield text[shown:]
            shown = len(text)
    yield tokenizer.decode(ids)[shown:]


def _sample(logits: torch.Tensor, temperature: float, top_p: float, generator: torch.Generator) -> int:
    if not logits.max().isfinite():
        raise CodsworthError("The model's logits are not finite, so it has diverged. Use an earlier checkpoint.")
    if temperature == 0:
        return int(logits.argmax())
    probs, order = ((logits - logits.max()) / temperature).softmax(-1).sort(descending=True)
    probs[probs.cumsum(0) - probs >= top_p] = 0
    return int(order[torch.multinomial(probs, 1, generator=generator)])
