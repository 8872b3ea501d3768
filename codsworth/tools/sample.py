"""`codsworth sample`: stream a continuation, or chat."""

import sys
from collections.abc import Iterable, Iterator
from typing import Any

from codsworth.checkpoint import checkpoints
from codsworth.data.chat import open_chat
from codsworth.data.templates import Refused
from codsworth.data.tokenizer import load_tokenizer
from codsworth.distributed.world import connect
from codsworth.errors import UserError
from codsworth.evaluation.sampling import Sampling, answer, generate
from codsworth.model import storage
from codsworth.model.cache import lay_out_for_sampling
from codsworth.prepare.documents import undecoded_at


def sample(checkpoint: str, prompt: str, chat: bool, trust_remote_code: bool, **options: Any) -> None:
    sampling = Sampling(**options)
    if not (sampling.temperature >= 0 and 0 < sampling.top_p <= 1 and sampling.max_tokens > 0):
        raise UserError("--temperature must be 0 or more, --top-p above 0 and at most 1, and --max-tokens 1 or more.")
    name = checkpoints.locate(checkpoint)
    with connect(rank=0, world_size=1) as world:
        loaded = storage.load(name, trust_remote_code)
        tokenizer = load_tokenizer(name)
        loaded.model.to(world.device)
        lay_out_for_sampling(loaded)
        if not chat:
            print(_checked(prompt), end="", flush=True)
            _stream(generate(loaded, tokenizer, prompt, sampling))
            return
        if not tokenizer.template:
            raise UserError(f"{checkpoint} has no chat template. Leave out --chat, or train it on chat data first.")
        template = open_chat(tokenizer, name)
        messages = []
        for turn in [prompt] if prompt else _typed_turns():
            messages.append({"role": "user", "content": _checked(turn)})
            try:
                messages.append({"role": "assistant", "content": _stream(answer(loaded, template, messages, sampling))})
            except Refused as error:
                raise UserError(f"The model's chat template {error}. Start a new conversation.") from None


def _typed_turns() -> Iterator[str]:
    """A line is a turn. The prompt sign goes to stderr, so that stdout holds only the answers."""
    while True:
        if sys.stdin.isatty():
            print("> ", end="", file=sys.stderr, flush=True)
        if not (line := sys.stdin.buffer.readline().decode(sys.stdin.encoding, "surrogateescape")):
            return
        if line.strip():
            yield line.rstrip("\r\n")


def _checked(text: str) -> str:
    if undecoded_at(text) is not None:
        raise UserError("The prompt has bytes that are not text. Give it in UTF-8.")
    return text


def _stream(chunks: Iterable[str]) -> str:
    text = ""
    for chunk in chunks:
        print(chunk, end="", flush=True)
        text += chunk
    print()
    return text
