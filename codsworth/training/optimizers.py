"""Which optimizer updates which parameter, and how fast.

To add one, write a function like `adamw` below, enter it in OPTIMIZERS, and name it in conf/optim/NAME.yaml. It may
return any torch.optim optimizers: schedules, checkpoints and the memory plan need nothing more.
"""

from collections import defaultdict
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.optim.adamw import adamw as adamw_update

from codsworth.cluster.world import World
from codsworth.config.schema import Config, OptimConfig
from codsworth.errors import UserError, suggest
from codsworth.model.flops import hidden_matrices
from codsworth.training.muon import Muon

Group = dict[str, Any]


def adamw(groups: list[Group], optim: OptimConfig, dtype: torch.dtype, world: World) -> list[Any]:
    """`groups` are torch parameter groups with their lr and weight_decay. The first holds the hidden matrices."""
    return [AdamW(groups, (optim.beta1, optim.beta2), optim.eps)]


def muon(groups: list[Group], optim: OptimConfig, dtype: torch.dtype, world: World) -> list[Any]:
    hidden, *others = groups
    return [
        Muon(hidden["params"], hidden["lr"], hidden["weight_decay"], optim.momentum, dtype, world),
        *adamw(others, optim, dtype, world),
    ]


OPTIMIZERS: dict[str, Callable[..., list[Any]]] = {"muon": muon, "adamw": adamw}


def check_optimizer(optim: OptimConfig) -> None:
    if optim.name not in OPTIMIZERS:
        raise UserError(f"optim.name={optim.name} is not in training/optimizers.py. {suggest(optim.name, OPTIMIZERS)}")


def create_optimizers(model: Any, config: Config, dtype: torch.dtype, world: World) -> list[Any]:
    hidden, head = hidden_matrices(model), model.lm_head.weight
    rest = [parameter for parameter in model.parameters() if parameter is not head and parameter not in set(hidden)]
    embeddings = {module.weight for module in model.modules() if isinstance(module, torch.nn.Embedding)}
    members = {
        "lr": hidden,
        "head_lr": [head],
        "embed_lr": [parameter for parameter in rest if parameter in embeddings],
        "gain_lr": [parameter for parameter in rest if parameter not in embeddings],
    }
    rates = peak_rates(config.optim, head.shape[1], pretrained=bool(config.model.name))
    groups = [
        {
            "params": [p for p in parameters if p.requires_grad],
            "lr": rates[key],
            "weight_decay": config.optim.weight_decay * (key == "lr"),
        }
        for key, parameters in members.items()
        if parameters
    ]
    return OPTIMIZERS[config.optim.name](groups, config.optim, dtype, world)


def peak_rates(optim: OptimConfig, width: int, pretrained: bool) -> dict[str, float]:
    """What `auto` means. docs/benchmarks.md has the sweeps behind these."""
    if pretrained:  # Trained weights need a far gentler hand than random ones.
        rates = dict.fromkeys(("lr", "head_lr", "embed_lr", "gain_lr"), 5e-5) | (
            {"lr": 1e-3} if optim.name == "muon" else {}
        )
    else:
        # Muon's update has the same spectral norm at any width. Adam's grows with it, so its rates must shrink.
        rates = {
            "lr": 0.02 if optim.name == "muon" else 0.02 * width**-0.5,
            "head_lr": 2 / width,
            "embed_lr": 1.5 * width**-0.5,
            "gain_lr": 0.01,
        }
    return {key: rate if getattr(optim, key) == "auto" else getattr(optim, key) for key, rate in rates.items()}


class AdamW:
    """torch's fused AdamW kernel without its Optimizer class, whose first use spends seconds on imports."""

    def __init__(self, groups: list[Group], betas: tuple[float, float], eps: float) -> None:
        self.param_groups, self.betas, self.eps = groups, betas, eps
        self.state: dict[Tensor, dict[str, Tensor]] = defaultdict(dict)

    @torch.no_grad()
    def step(self) -> None:
        for group in self.param_groups:
            parameters = group["params"]
            for p in parameters:
                if not self.state[p]:
                    self.state[p] = {
                        "step": p.new_zeros(()),
                        "exp_avg": torch.zeros_like(p),
                        "exp_avg_sq": torch.zeros_like(p),
                    }
            means, squares, steps = (
                [self.state[p][key] for p in parameters] for key in ("exp_avg", "exp_avg_sq", "step")
            )
            adamw_update(
                parameters,
                [p.grad for p in parameters],
                means,
                squares,
                [],
                steps,
                fused=True,
                amsgrad=False,
                maximize=False,
                beta1=self.betas[0],
                beta2=self.betas[1],
                lr=group["lr"],
                weight_decay=group["weight_decay"],
                eps=self.eps,
            )


def optimizer_memory(optimizer: Any) -> tuple[int, int, int]:
    """Bytes of state on a rank, of state in all, and of scratch. One that doesn't say is taken to be like Adam."""
    if hasattr(optimizer, "memory"):
        return optimizer.memory()
    size = sum(parameter.nbytes for group in optimizer.param_groups for parameter in group["params"])
    return 2 * size, 2 * size, 0 if isinstance(optimizer, AdamW) else size
