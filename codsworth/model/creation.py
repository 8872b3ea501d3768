"""From the `model` keys to a model: our own, a transformers one, or the user's."""

import inspect
from dataclasses import dataclass
from typing import TYPE_CHECKING

import torch
from loguru import logger
from torch import Tensor, nn

from codsworth.config.schema import ModelConfig
from codsworth.errors import UserError
from codsworth.model import pretrained
from codsworth.model.checks import check_predicts_next_token
from codsworth.model.identity import Identity, identify
from codsworth.model.interface import LanguageModel
from codsworth.model.transformer import Transformer
from codsworth.model.wrapped import as_language_model, as_written, unwrapped
from codsworth.plugins import instantiate

if TYPE_CHECKING:
    from transformers import PreTrainedConfig


@dataclass(frozen=True)
class Loaded:
    """A model, with what a checkpoint must say about it."""

    model: LanguageModel
    config: ModelConfig
    vocab_size: int
    context: int
    identity: Identity | None = None  # only our own model has one

    @property
    def is_pretrained(self) -> bool:
        return bool(self.config.name) and self.config.weights == "trained"

    def state_dict(self) -> dict[str, Tensor]:
        """A tied matrix stands once, under its first name."""
        named: dict[int, tuple[str, Tensor]] = {}
        for name, tensor in unwrapped(self.model).state_dict(keep_vars=True).items():
            named.setdefault(id(tensor), (name, tensor.detach()))
        return dict(named.values())


def create_model(config: ModelConfig, tokenizer_size: int, context: int, device: torch.device | str = "cpu") -> Loaded:
    """Made on the CPU from torch's global seed, moved to the device, and checked for being a language model."""
    model, vocab_size = build_model(config, tokenizer_size, context)
    model.to(device)
    if isinstance(model, pretrained.Pretrained):
        pretrained.check_balancing(model, config)
    ours = not config.name and not config.factory
    identity = identify(config, context) if ours else None
    if not (identity and identity.is_qwen3):
        check_predicts_next_token(model, describe_model(config), tokenizer_size, context)
    return Loaded(model, config, vocab_size, context, identity)


def build_model(
    config: ModelConfig, tokenizer_size: int, context: int, shape_only: bool = False
) -> tuple[LanguageModel, int]:
    """The model and its embedding's rows. With `shape_only`, no trained weights are read."""
    if config.name:
        model = _transformers_model(config, tokenizer_size, context, shape_only)
        return model, model.vocab_size
    vocab_size = padded_vocab(config, tokenizer_size)
    module = from_factory(config, vocab_size) if config.factory else Transformer(config, vocab_size)
    if type(module).__module__.startswith("transformers."):  # A factory may just configure one of theirs.
        return pretrained.Pretrained(module), vocab_size
    return as_language_model(module, vocab_size), vocab_size


def from_factory(config: ModelConfig, vocab_size: int) -> nn.Module:
    assert config.factory
    module = instantiate("model.factory", config.factory, vocab_size=vocab_size)
    if not isinstance(module, nn.Module) or not list(module.parameters()):
        raise UserError(
            f"{describe_model(config)} returned a {type(module).__name__}. "
            "Make it return a torch module with parameters, which maps ids to logits."
        )
    return module.float()  # The weights themselves are always fp32.


def describe_model(config: ModelConfig) -> str:
    return config.factory["_target_"] if config.factory else config.name or "The model in transformer.py"


def padded_vocab(config: ModelConfig, tokenizer_size: int) -> int:
    if config.vocab_size == "auto":
        return -(-tokenizer_size // 64) * 64  # Matmuls are fastest on multiples of 64.
    if config.vocab_size < tokenizer_size:
        raise UserError(
            f"The tokenizer has {tokenizer_size} ids, but model.vocab_size={config.vocab_size}. "
            "Set model.vocab_size=auto."
        )
    return config.vocab_size


def check_takes_masks(loaded: Loaded) -> None:
    module = as_written(loaded.model)
    entry = module.hidden if type(module).forward is LanguageModel.forward else module.forward
    try:
        inspect.signature(entry).bind("input_ids", "positions", "mask")  # type: ignore[arg-type]
    except TypeError:
        raise UserError(
            f"data.mask_documents needs a model that takes positions and a mask after the ids, and "
            f"{describe_model(loaded.config)} does not. Use data.packing=padded instead."
        ) from None


def _transformers_model(
    config: ModelConfig, tokenizer_size: int, context: int, shape_only: bool
) -> pretrained.Pretrained:
    assert config.name
    settings = pretrained.read_settings(config, context)
    if config.weights == "fresh":
        _fit_vocabulary(settings.get_text_config(), config, tokenizer_size)
    if config.weights == "fresh" or shape_only:
        model = pretrained.with_fresh_weights(settings, config.name, config.trust_remote_code)
        model.inner.get_input_embeddings().padding_idx = None  # Here that id may be a real token, which must learn.
    else:
        model = pretrained.load_pretrained(config.name, config.trust_remote_code, settings)
    return pretrained.for_training(model, config, 0 if shape_only else tokenizer_size)


def _fit_vocabulary(text: "PreTrainedConfig", config: ModelConfig, tokenizer_size: int) -> None:
    """The architecture keeps its own number of ids, unless the tokenizer has more or model.vocab_size is set."""
    rows = padded_vocab(config, tokenizer_size)
    if config.vocab_size != "auto" or tokenizer_size > text.vocab_size:
        text.vocab_size = rows
    elif text.vocab_size > 2 * rows:
        logger.warning(
            f"{config.name} has {text.vocab_size:,} embedding rows, and the tokenizer only {tokenizer_size:,} ids. "
            f"Set model.vocab_size={rows} to spare the rest."
        )
    if (getattr(text, "pad_token_id", None) or 0) >= text.vocab_size:
        text.pad_token_id = None
