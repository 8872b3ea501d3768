"""Each layer's gradient norm and update norm, which show where a run begins to go wrong."""

from collections.abc import Sequence

import torch
from torch import nn
from torch.nn.utils import get_total_norm

from codsworth.callbacks.interface import Run
from codsworth.checkpoint.metrics import Record
from codsworth.model.shards import full_norm, local


class LayerNorms:
    def __init__(self, blocks: Sequence[nn.Module]) -> None:
        self._layers = [list(block.parameters()) for block in blocks]

    def on_start(self, run: Run) -> None:
        self._before = [[local(parameter).detach().clone() for parameter in layer] for layer in self._layers]

    @torch.no_grad()
    def on_step(self, run: Run, record: Record) -> None:
        if "skipped" in record or not self._layers:
            return
        # The gradients have been clipped by now, so this factor gives them their own size again.
        unclipping = max(1.0, record["grad_norm"] / (run.config.optim.clip or torch.inf))
        norms = {}
        for index, (layer, before) in enumerate(zip(self._layers, self._before)):
            grads = [local(parameter.grad) for parameter in layer if parameter.grad is not None]
            weights = [local(parameter) for parameter in layer]
            norms[f"grad_norm/layer_{index}"] = get_total_norm(grads) * unclipping
            norms[f"update_norm/layer_{index}"] = get_total_norm([old.sub_(new) for old, new in zip(before, weights)])
            torch._foreach_copy_(before, weights)
        whole = full_norm(torch.stack(list(norms.values())), like=self._layers[0][0])
        record.update(zip(norms, whole.tolist()))
