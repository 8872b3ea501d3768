"""Lion (Chen et al., 2023): every weight moves by the same amount, in the direction of its recent gradients."""

from typing import Any

import torch


class Lion(torch.optim.Optimizer):
    def __init__(self, groups: list[dict[str, Any]], betas: tuple[float, float] = (0.9, 0.99)) -> None:
        """Each group comes with its `lr` and `weight_decay`, and Codsworth's schedule sets `lr` before each step."""
        super().__init__(groups, {"betas": betas})

    @torch.no_grad()
    def step(self) -> None:  # type: ignore[override]
        for group in self.param_groups:
            short_memory, long_memory = group["betas"]
            for weight in group["params"]:
                mean = self.state[weight].setdefault("mean", torch.zeros_like(weight))
                direction = mean.lerp(weight.grad, 1 - short_memory).sign_()
                weight.mul_(1 - group["lr"] * group["weight_decay"]).sub_(direction, alpha=group["lr"])
                mean.lerp_(weight.grad, 1 - long_memory)
