"""The mean of the weights over the end of a run. It lies nearer the middle of the valley than any one step's do."""

import math

import torch
from torch import nn

from codsworth.config.schema import TrainConfig
from codsworth.model.shards import local
from codsworth.model.tensor_files import StateDict, read_like


def first_averaged_step(train: TrainConfig) -> int:
    return train.steps - math.ceil(round(train.average * train.steps, 6)) + 1


class WeightAverage:
    """Training goes on from the weights themselves. Only the last step puts their mean in their place."""

    def __init__(self, model: nn.Module, train: TrainConfig) -> None:
        self._weights = {name: weight for name, weight in model.named_parameters() if weight.requires_grad}
        self._first = first_averaged_step(train)
        self._last = train.steps
        self._means: dict[str, torch.Tensor] = {}
        self._count = 0

    @torch.no_grad()
    def update(self, step: int) -> None:
        if step < self._first:
            return
        self._means = self._means or {name: torch.zeros_like(weight) for name, weight in self._weights.items()}
        self._count += 1
        means, weights = ([local(tensor) for tensor in named.values()] for named in (self._means, self._weights))
        torch._foreach_lerp_(means, weights, 1 / self._count)
        if step == self._last:
            torch._foreach_copy_(weights, means)
            self._means = {}
            self._count = 0

    def state_dict(self) -> StateDict:
        return {"first_step": self._first, "count": self._count, **self._means}

    def load_state_dict(self, state: StateDict) -> None:
        """A branch whose average begins at another step starts its own."""
        if state["count"] and state["first_step"] == self._first:
            self._count = state["count"]
            self._means = {name: read_like(like, state, name).to(like.device) for name, like in self._weights.items()}
