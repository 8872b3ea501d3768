"""A run keeps the conventions that it began under, so that a correction never changes it half-way.

Under conventions 1, experts were trained as norm gains and without the router's loss, model.rope_theta did nothing to
a transformers model, and validation took the first rows of the split. Conventions 2 correct all four.
Until conventions 3, a tokenizer that was learned for a mixture learned from its first corpus alone.
"""

from dataclasses import replace

from loguru import logger
from torch import nn

from codsworth.config.schema import ModelConfig
from codsworth.model.interface import LanguageModel, Role

AFRESH = "It goes on as it began; add run.tag=NAME for a run without that fault."


def model_config(config: ModelConfig, conventions: int) -> ModelConfig:
    if conventions > 1 or not config.name:
        return config
    if config.rope_theta != ModelConfig.rope_theta:
        logger.warning(f"This run began under a version that ignored model.rope_theta for {config.name}. {AFRESH}")
    return replace(config, rope_theta=ModelConfig.rope_theta, router_loss=0.0)


def roles(model: LanguageModel, conventions: int) -> dict[nn.Parameter, Role]:
    found = model.roles()
    if conventions > 1:
        return found
    earlier: dict[nn.Parameter, Role] = {
        parameter: role if role in ("head", "embedding") else "hidden" if parameter.ndim == 2 else "gain"
        for parameter, role in found.items()
    }
    if earlier != found:
        logger.warning(f"This run began under a version that trained experts as gains, with no router loss. {AFRESH}")
    return earlier
