"""What `auto` means for each setting of the optimizer, under each recipe version. docs/recipe.md gives the grounds.

A released version's rules are as fixed as its defaults: a run that resumes must find the values that it began with.
"""

from dataclasses import dataclass, replace
from typing import Any, NamedTuple

from codsworth.config.schema import Config, OptimConfig
from codsworth.config.stages import total_tokens
from codsworth.model.interface import LanguageModel, stream_width

Settings = dict[str, float]  # by key of the optim section


class Length(NamedTuple):
    steps: int
    tokens_per_step: int  # on average, where stages differ

    @classmethod
    def of(cls, config: Config) -> "Length":
        return cls(config.train.steps, total_tokens(config) // config.train.steps)


@dataclass(frozen=True)
class Scale:
    """All that a rule may know of a run."""

    width: int
    layers: int
    length: Length
    recipe: str
    trained: bool = False  # The weights are somebody's pretrained model.

    @classmethod
    def of(cls, config: Config, model: LanguageModel, length: Length | None = None, trained: bool = False) -> "Scale":
        layers = len(model.get_blocks()) or 1
        return cls(stream_width(model), layers, length or Length.of(config), getattr(config, "recipe", "v2"), trained)


def v1(scale: Scale, muon: bool) -> Settings:
    # Muon's update has the same spectral norm at any width. Adam's grows with it, so its rates must shrink.
    return {
        "lr": 0.02 if muon else 0.02 * scale.width**-0.5,
        "head_lr": 2 / scale.width,
        "embed_lr": 1.5 * scale.width**-0.5,
        "gain_lr": 0.01,
        "momentum": 0.95,
        "weight_decay": 0.025 if muon else 0.1,
    }


def v2(scale: Scale, muon: bool) -> Settings:
    """Each factor is 1 for the demo. A longer run takes smaller steps, and a larger batch allows larger ones."""
    length, batch, depth = max(1, scale.length.steps / 400), scale.length.tokens_per_step / 2048, scale.layers / 4
    pace = length ** (-1 / 3)
    narrow = min(1, scale.width / 128)
    hidden = 0.017 * pace * depth ** (-1 / 4) * narrow ** (1 / 2) if muon else 0.014 * scale.width**-0.5
    return {
        "lr": hidden * batch ** (1 / 8),
        "head_lr": 1.4 / scale.width * pace * batch ** (1 / 4),
        "embed_lr": 0.3 * scale.width**-0.5 * pace,
        "gain_lr": 0.014 * pace,
        "momentum": 1 - 0.11 * pace,
        "weight_decay": 0.04 * length ** (1 / 4) if muon else 0.1,
    }


def for_trained_weights(scale: Scale, muon: bool) -> Settings:
    """They need a far gentler hand than random ones."""
    return v1(scale, muon) | {"lr": 1e-3 if muon else 5e-5, "head_lr": 5e-5, "embed_lr": 5e-5, "gain_lr": 5e-5}


RULES = {"v1": v1, "v2": v2}


def resolved(optim: OptimConfig, scale: Scale) -> OptimConfig:
    """With a number in place of every `auto`."""
    rule = for_trained_weights if scale.trained else RULES[scale.recipe]
    found = rule(scale, optim.name == "muon" and not optim.factory)
    chosen: dict[str, Any] = {key: value for key, value in found.items() if getattr(optim, key) == "auto"}
    return replace(optim, **chosen)
