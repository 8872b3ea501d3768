"""Models and optimizers as a run makes them, for tests that need no run."""

from types import SimpleNamespace

import torch

from codsworth.model.creation import create_model, materialize
from codsworth.model.storage import init_weights
from codsworth.training.optim import build_optimizer

ALONE = SimpleNamespace(rank=0, world_size=1)


def fresh_model(config, tokenizer_size=64, seq_len=16, seed=0):
    """With its first weights."""
    loaded = create_model(config, tokenizer_size, seq_len)
    materialize(loaded)
    init_weights(loaded, seed)
    return loaded


def model_and_optimizer(cfg):
    loaded = fresh_model(cfg.model)
    return loaded.model, build_optimizer(loaded, cfg, torch.float32, ALONE)
