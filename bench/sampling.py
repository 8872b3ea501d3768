"""Greedy sampling of 256 tokens at model=30m against transformers' generate, from one checkpoint, in fp32."""

import time
from pathlib import Path

import torch
import yaml
from transformers import AutoModelForCausalLM

from bench.common import ROOT, ratio, scratch, spread
from codsworth.config.schema import ModelConfig
from codsworth.evaluation.sampling import Sampling, draw_tokens
from codsworth.model import storage
from codsworth.model.cache import lay_out_for_sampling
from codsworth.model.creation import create_model, materialize

TOKENS, ROUNDS, VOCABULARY, PROMPT = 256, 5, 50257, list(range(100, 116))

if __name__ == "__main__":
    with scratch():
        # Large weights, so that the untrained model's tokens depend on all that came before them.
        shape = ModelConfig(**yaml.safe_load((ROOT / "conf/model/30m.yaml").read_text()), init_scale=1, init="plain")
        fresh = create_model(shape, VOCABULARY, 1024)
        materialize(fresh)
        storage.init_weights(fresh, seed=0)
        storage.save(Path(), fresh, fresh.state_dict(), end_id=0)
        loaded, peer = storage.load(".", False), AutoModelForCausalLM.from_pretrained(".")
        lay_out_for_sampling(loaded)  # as `codsworth sample` does on loading

        def ours() -> list[int]:
            return list(draw_tokens(loaded, PROMPT, loaded.vocab_size, (), Sampling(TOKENS, temperature=0)))

        def theirs() -> list[int]:
            ids = peer.generate(torch.tensor([PROMPT]), max_new_tokens=TOKENS, do_sample=False, eos_token_id=None)
            return ids[0, len(PROMPT) :].tolist()

        tokens = ours()
        assert tokens == theirs() and len(tokens) == TOKENS
        speeds: dict[object, list[float]] = {ours: [], theirs: []}
        for turn in range(ROUNDS):
            for sample in (ours, theirs) if turn % 2 else (theirs, ours):
                began = time.perf_counter()
                sample()
                speeds[sample].append(TOKENS / (time.perf_counter() - began))
    print(f"The same {TOKENS} tokens, {len(set(tokens))} of them distinct, on {torch.get_num_threads()} threads")
    print(f"tokens/s: ours {spread(speeds[ours], '.0f')}, transformers' {spread(speeds[theirs], '.0f')}")
    print(f"our speed / transformers': {ratio(speeds[ours], speeds[theirs])}")
