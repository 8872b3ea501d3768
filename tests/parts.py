"""A user's own models, optimizers and callbacks, for configs to name as parts.NAME."""

import math
import random
from pathlib import Path

import numpy as np
import torch
from torch import nn


class Plain(nn.Module):
    """Only maps ids to logits. It has a layer that it never uses, dropout, and a buffer that counts its passes."""

    def __init__(self, vocab_size, width=16):
        super().__init__()
        self.embed, self.hidden = nn.Embedding(vocab_size, width), nn.Linear(width, width)
        self.unused, self.out = nn.Linear(width, width), nn.Linear(width, vocab_size)
        self.register_buffer("passes", torch.zeros(()))

    def forward(self, ids):
        self.passes += self.training
        return self.out(nn.functional.dropout(self.hidden(self.embed(ids)).relu(), 0.1, self.training))


class Peeking(Plain):
    """Through a gate that starts shut."""

    def __init__(self, vocab_size):
        super().__init__(vocab_size)
        self.gate = nn.Parameter(torch.zeros(()))

    def forward(self, ids):
        return super().forward(ids) + self.gate * super().forward(ids.roll(-1, 1))


class WithoutLogits(Plain):
    def forward(self, ids):
        return self.embed(ids)


class Penalised(nn.Module):
    """It has some of LanguageModel's methods, and is in bf16."""

    def __init__(self, vocab_size, penalty):
        super().__init__()
        self.embed, self.lm_head, self.penalty = nn.Embedding(vocab_size, 8), nn.Linear(8, vocab_size, False), penalty
        self.bfloat16()

    def hidden(self, ids):
        self.states = self.embed(ids)
        return self.states

    def forward(self, ids):
        return self.lm_head(self.hidden(ids))

    def extra_loss(self, real):
        return self.penalty * (self.states.square().mean(-1) * real).sum(1) / real.sum(1)


class Choosy(nn.Module):
    """Its blocks use a layer only for some batches, so that ranks differ in which gradients exist."""

    class Block(nn.Module):
        def __init__(self):
            super().__init__()
            self.always, self.seldom = nn.Linear(8, 8), nn.Linear(8, 8)
            self.register_buffer("seen", torch.zeros(8))

        def forward(self, x, rare):
            self.seen += x.detach().mean((0, 1)) * self.training
            return x + self.always(x) + (self.seldom(x) * rare[..., None] if rare.any() else 0)

    def __init__(self, vocab_size, skip=0, share=False):
        super().__init__()
        self.embed, self.out = nn.Embedding(vocab_size, 8), nn.Linear(8, vocab_size)
        self.blocks, self.skip = nn.ModuleList([self.Block(), self.Block()]), skip
        if share:
            self.blocks[1].always = self.blocks[0].always

    def forward(self, ids):
        x = self.embed(ids)
        for block in self.blocks:
            if not (self.training and torch.rand(()) < self.skip):
                x = block(x, ids == ord("Z"))
        return self.out(x)


class Peeker:
    """Calls the model between steps."""

    def on_step(self, run, record):
        with torch.no_grad():
            record["logit"] = run.model(torch.tensor([[5, 6, 7]]))[0, -1, 8]


class CountingSGD(torch.optim.SGD):
    """Counts in its groups, as Prodigy and the schedule-free optimizers do, and lets go of the gradients."""

    def step(self):
        for group in self.param_groups:
            group["count"] = group.get("count", 0) + 1
            group["lr"] /= group["count"]
        super().step()
        self.zero_grad()


class Witness:
    """Notes each call on each rank, and keeps state of every kind that a checkpoint can hold."""

    def __init__(self):
        self.sum, self.draws = None, random.Random(0)

    def note(self, run, text):
        with Path(f"calls{run.world.rank}.txt").open("a") as file:
            print(text, run.step, file=file)

    def on_start(self, run):
        self.sum = torch.zeros(2) if self.sum is None else self.sum
        self.note(run, "start")

    def on_step(self, run, record):
        self.sum += record["loss"] + self.draws.random()
        record["witness/sum"], record["weight"] = self.sum[0], np.float32(next(run.model.parameters()).sum().item())
        self.note(run, "step")

    def on_save(self, run, path):
        self.note(run, f"save {path.relative_to(run.folder)} {(path / 'state.json').exists()}")

    def on_end(self, run):
        self.note(run, "end")

    def state_dict(self):
        return {"sum": self.sum, "same": self.sum[:1], "draws": self.draws.getstate(), "best": {1: -math.inf}}

    def load_state_dict(self, state):
        assert state["best"] == {1: -math.inf}
        self.sum = state["sum"]
        self.draws.setstate(state["draws"])


class Unstorable(Witness):
    def state_dict(self):
        return {"draws": self.draws}


class Flattering:
    def on_step(self, run, record):
        record["val_loss"] = 0.0
