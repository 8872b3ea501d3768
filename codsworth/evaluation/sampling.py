"""Generating text. Without a key-value cache: this is for a look at a model, and a checkpoint loads in any server."""

from collections.abc import Iterator

import torch

from codsworth.data.tokenizer import Tokenizer
from codsworth.errors import CodsworthError
from codsworth.model.checks import has_plain_head
from codsworth.model.creation import Loaded
from codsworth.model.interface import device_of


@torch.no_grad()
def generate(
    loaded: Loaded,
    tokenizer: Tokenizer,
    prompt: str,
    max_tokens: int,
    temperature: float = 0.8,
    top_p: float = 0.95,
    seed: int = 0,
) -> Iterator[str]:
    """The continuation, as it comes. A temperature of 0 always takes the likeliest token."""
    model, generator = loaded.model, torch.Generator().manual_seed(seed)
    head = model.get_head() if has_plain_head(model) else None  # With it, only the last position needs logits.
    ids = tokenizer.encode_prompts([prompt])[0] or [tokenizer.end_id]
    shown = len(tokenizer.decode(ids))
    for _ in range(max_tokens):
        window = torch.tensor([ids[-loaded.context :]], device=device_of(model))
        logits = head(model.hidden(window)[0, -1]) if head else model(window)[0, -1]
        # A padded vocabulary has ids that the tokenizer lacks.
        token = _draw(logits[: tokenizer.size].float().cpu(), temperature, top_p, generator)
        if token == tokenizer.end_id:
            break
        ids.append(token)
        if not (text := tokenizer.decode(ids)).endswith("\ufffd"):  # Otherwise a character is half-way there.
            yield text[shown:]
            shown = len(text)
    yield tokenizer.decode(ids)[shown:]


def _draw(logits: torch.Tensor, temperature: float, top_p: float, generator: torch.Generator) -> int:
    if not logits.max().isfinite():
        raise CodsworthError("The model's logits are not finite, so it has diverged. Use an earlier checkpoint.")
    if temperature == 0:
        return int(logits.argmax())
    chances, order = ((logits - logits.max()) / temperature).softmax(-1).sort(descending=True)
    chances[chances.cumsum(0) - chances >= top_p] = 0
    return int(order[torch.multinomial(chances, 1, generator=generator)])
