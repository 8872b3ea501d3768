"""Giving a model another context and RoPE base in the middle of a run. Neither changes a weight."""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial

from torch import nn

from codsworth.config.schema import ModelConfig
from codsworth.errors import UserError
from codsworth.model.creation import Loaded
from codsworth.model.identity import identify
from codsworth.model.pretrained import Pretrained, read_settings


def set_context(loaded: Loaded, context: int, rope_theta: float) -> None:
    config = replace(loaded.config, rope_theta=rope_theta)
    if config != loaded.config and isinstance(loaded.model, Pretrained):
        _set_their_base(loaded.model, config)
    elif config != loaded.config:
        _set_our_base(loaded.model, rope_theta)
    if loaded.identity and (config, context) != (loaded.config, loaded.context):
        loaded.identity = identify(config, context)
    loaded.config, loaded.context = config, context


def check_contexts(config: ModelConfig, contexts: Sequence[tuple[int, float]]) -> None:
    """Before the first step: that the model can take each of these contexts, with its RoPE base."""
    for context, base in contexts if config.name else ():
        read_settings(replace(config, rope_theta=base), context)
    for base in () if config.name else {base for _, base in contexts} - {config.rope_theta}:
        wanted = replace(config, rope_theta=base)
        changed = identify(config, 64, partial(_set_our_base, base=base))
        if not changed.matches(identify(wanted, 64).probe):
            raise UserError(
                "The model in transformer.py keeps the RoPE base that it was built with, so no stage can change it. "
                "Make it read self.config.rope_theta in each forward pass, or take rope_theta out of train.stages."
            )


def _set_our_base(model: nn.Module, base: float) -> None:
    for module in model.modules():
        if isinstance(config := getattr(module, "config", None), ModelConfig):
            module.config = replace(config, rope_theta=base)  # type: ignore[assignment]


def _set_their_base(model: Pretrained, config: ModelConfig) -> None:
    """transformers works out the frequencies once, in the constructor of a small module that has no weights."""
    model.settings.rope_parameters = read_settings(config, 1).get_text_config().rope_parameters
    for module in model.modules():
        has_frequencies = any(name.endswith("inv_freq") for name, _ in module.named_buffers(recurse=False))
        if has_frequencies and getattr(module, "config", None) is model.settings:
            for name, fresh in type(module)(model.settings).named_buffers():
                setattr(module, name, fresh.to(module.get_buffer(name)))
