"""Giving a model another context length and RoPE base in the middle of a run. Neither changes a weight."""

from dataclasses import replace
from functools import partial

from torch import nn

from codsworth.config.schema import ModelConfig
from codsworth.errors import UserError
from codsworth.model.creation import LoadedModel, describe_model
from codsworth.model.identity import identify
from codsworth.model.pretrained import Pretrained, read_settings


def set_context(loaded: LoadedModel, context: int, rope_theta: float) -> None:
    config = replace(loaded.config, rope_theta=rope_theta)
    if config != loaded.config and isinstance(loaded.model, Pretrained):
        _set_their_base(loaded.model, config)
    elif config != loaded.config:
        _set_our_base(loaded.model, rope_theta)
    if loaded.identity and (config, context) != (loaded.config, loaded.context):
        loaded.identity = identify(config, context)
    loaded.config, loaded.context = config, context


def check_base_can_change(loaded: LoadedModel, base: float) -> None:
    """Before the first step, since a model that ignored its new base would be saved as one that has it."""
    if isinstance(loaded.model, Pretrained):
        follows, fix = bool(_rotary_modules(loaded.model)), "Branch with another model.rope_theta instead"
    else:
        changed = identify(loaded.config, 64, partial(_set_our_base, base=base))
        follows = changed.matches(identify(replace(loaded.config, rope_theta=base), 64).probe)
        fix = "Make it read self.config.rope_theta in each forward pass"
    if not follows:
        raise UserError(
            f"{describe_model(loaded.config)} keeps the RoPE base that it was built with, so no stage can change it. "
            f"{fix}, or take rope_theta out of train.stages."
        )


def _set_our_base(model: nn.Module, base: float) -> None:
    for module in model.modules():
        if isinstance(config := getattr(module, "config", None), ModelConfig):
            module.config = replace(config, rope_theta=base)  # type: ignore[assignment]


def _set_their_base(model: Pretrained, config: ModelConfig) -> None:
    model.settings.rope_parameters = read_settings(config, 1).get_text_config().rope_parameters
    for module in _rotary_modules(model):
        for name, fresh in type(module)(model.settings).named_buffers():
            setattr(module, name, fresh.to(module.get_buffer(name)))


def _rotary_modules(model: Pretrained) -> list[nn.Module]:
    """transformers works out the frequencies once, in the constructor of a small module that has no weights."""
    return [
        module
        for module in model.modules()
        if getattr(module, "config", None) is model.settings
        and any(name.endswith("inv_freq") for name, _ in module.named_buffers(recurse=False))
    ]
