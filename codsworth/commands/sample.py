"""`codsworth sample`."""

from codsworth.cluster.session import connect
from codsworth.data.tokenizer import load_tokenizer
from codsworth.errors import UserError
from codsworth.evaluation.sampling import generate
from codsworth.model import storage
from codsworth.run import checkpoints


def sample(
    checkpoint: str,
    prompt: str,
    chat: bool,
    max_tokens: int,
    temperature: float,
    top_p: float,
    seed: int,
    trust_remote_code: bool,
) -> None:
    if not (temperature >= 0 and 0 < top_p <= 1 and max_tokens > 0):
        raise UserError("--temperature must be 0 or more, --top-p above 0 and at most 1, and --max-tokens 1 or more.")
    name = checkpoints.locate(checkpoint)
    with connect(rank=0, world_size=1) as world:
        loaded = storage.load(name, trust_remote_code)
        loaded.model.to(world.device)
        print(prompt, end="", flush=True)
        for text in generate(loaded, load_tokenizer(name), prompt, max_tokens, temperature, top_p, seed):
            print(text, end="", flush=True)
        print()
