"""EMA-Nesterov: after each update, the weights go on a little in the direction in which they have been drifting.

The running mean of their moves is long enough for the noise of single batches to cancel in it. What remains is the
slow descent along the valley, which a rate that must respect the valley's walls makes too slow.
"""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor

from codsworth.model.shards import local
from codsworth.model.tensor_files import read_like

KEY = "lookahead_drift"  # beside the optimizers' own state of a parameter


class Lookahead:
    def __init__(self, weights: Mapping[str, Tensor], reach: float, momentum: float) -> None:
        """`reach` is the share of the mean move that is added at the peak rate. The mean outlasts the `momentum`."""
        self._weights, self._reach, self._news = weights, reach, 0.4 * (1 - momentum)
        self._drifts: dict[str, Tensor] = {}

    @contextmanager
    def around_update(self, rate_share: float) -> Iterator[None]:
        """The move is the weights after less the weights before. Each enters the mean in turn, so none is copied."""
        reach = self._reach * rate_share
        weights, drifts = ([local(tensor).detach() for tensor in named.values()] for named in self._both())
        torch._foreach_mul_(drifts, 1 - self._news * (1 - reach))  # The last look ahead was part of the move too.
        torch._foreach_add_(drifts, weights, alpha=-self._news)
        yield
        torch._foreach_add_(drifts, weights, alpha=self._news)
        torch._foreach_add_(weights, drifts, alpha=reach)

    def nbytes(self) -> int:
        return sum(weight.nbytes for weight in self._weights.values())

    def state_dict(self) -> dict[str, Tensor]:
        return {f"{name}/{KEY}": drift for name, drift in self._drifts.items()}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """A branch whose parent did not look ahead starts with no drift."""
        stored = set(state)
        for name, drift in self._both()[1].items():
            if f"{name}/{KEY}" in stored:
                local(drift).copy_(local(read_like(drift, state, f"{name}/{KEY}")))

    def _both(self) -> tuple[Mapping[str, Tensor], Mapping[str, Tensor]]:
        self._drifts = self._drifts or {name: torch.zeros_like(weight) for name, weight in self._weights.items()}
        return self._weights, self._drifts
