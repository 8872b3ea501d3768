"""From the `model` keys to a model: our own, a transformers one, or the user's."""

import inspect
from collections.abc import Callable
from contextlib import nullcontext
from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING

import torch
from loguru import logger
from torch import Tensor, nn

from codsworth.config.schema import ModelConfig
from codsworth.errors import UserError, first_line
from codsworth.model import hollow, pretrained
from codsworth.model.checks import check_predicts_next_token
from codsworth.model.identity import Identity, identify
from codsworth.model.interface import LanguageModel, device_of
from codsworth.model.shards import Share, local
from codsworth.model.transformer import Transformer
from codsworth.model.wrapped import as_language_model, as_written, unwrapped
from codsworth.plugins import instantiate

if TYPE_CHECKING:
    from transformers import PreTrainedConfig


@dataclass
class LoadedModel:
    """A model, with what a checkpoint must say about it. A stage may change its RoPE base and its context."""

    model: LanguageModel
    config: ModelConfig
    vocab_size: int
    context: int
    identity: Identity | None = None  # only our own model has one
    is_stand_in: bool = False  # Its matrices have the right shapes, and values that mean nothing.
    own_rows: dict[str, Tensor] = field(default_factory=dict)  # this rank's real values, until the model is sharded

    @property
    def is_pretrained(self) -> bool:
        return bool(self.config.name) and self.config.weights == "trained"

    def place_own_rows(self) -> None:
        """Once the model is sharded."""
        for name in list(self.own_rows):
            local(unwrapped(self.model).get_parameter(name)).copy_(self.own_rows.pop(name))

    def state_dict(self) -> dict[str, Tensor]:
        """A tied matrix stands once, under its first name."""
        named: dict[int, tuple[str, Tensor]] = {}
        for name, tensor in unwrapped(self.model).state_dict(keep_vars=True).items():
            named.setdefault(id(tensor), (name, tensor.detach()))
        return dict(named.values())


def create_model(
    config: ModelConfig, tokenizer_size: int, context: int, device: torch.device | str = "cpu", stand_in: bool = False
) -> LoadedModel:
    """Made on the CPU from torch's global seed, moved to the device, and checked for being a language model.

    A `stand_in` serves to plan a run whose model may not fit on one rank. `with_weights` then gives the real one.
    """
    built = _build_stand_in(config, tokenizer_size, context) if stand_in else None
    model, vocab_size = built or build_model(config, tokenizer_size, context)
    hollow.move(model, torch.device(device))
    if isinstance(model, pretrained.Pretrained):
        pretrained.check_balancing(model, config)
    ours = not config.name and not config.factory
    identity = identify(config, context) if ours else None
    if not (identity and identity.is_qwen3):
        check_predicts_next_token(model, describe_model(config), min(tokenizer_size, vocab_size), context)
    return LoadedModel(model, config, vocab_size, context, identity, is_stand_in=bool(built))


def with_weights(stand_in: LoadedModel, tokenizer_size: int, share: Share) -> LoadedModel:
    """The model itself, from torch's global seed, in place of its stand-in. Of a sharded one, this rank's rows."""
    device = device_of(stand_in.model)
    stand_in.model.to("meta")
    model, rows = build_own_rows(
        lambda: build_model(stand_in.config, tokenizer_size, stand_in.context)[0], stand_in, share
    )
    hollow.move(model, device)
    vocab_size = model.vocab_size if isinstance(model, pretrained.Pretrained) else stand_in.vocab_size
    return replace(stand_in, model=model, vocab_size=vocab_size, is_stand_in=False, own_rows=rows)


def build_own_rows(
    build: Callable[[], LanguageModel], like: LoadedModel, share: Share
) -> tuple[LanguageModel, dict[str, Tensor]]:
    """A model whose blocks' matrices have no values, and this rank's rows of them. All else is whole, as in a step."""
    if share.ranks == 1:
        return build(), {}
    in_blocks = {weight for block in like.model.get_blocks() for weight in block.parameters()}
    shapes = {weight.shape for weight in in_blocks if weight.ndim > 1}
    keeper = hollow.OwnRows(shapes - {w.shape for w in like.model.parameters() if w not in in_blocks}, share)
    with hollow.loading_tensor_by_tensor() if like.config.name else nullcontext(), keeper.building():
        model = build()
    rows = keeper.take(unwrapped(model))
    for name, values in (rows | {n: w for n, w in unwrapped(model).named_parameters() if not w.is_meta}).items():
        if values.isnan().any():
            raise UserError(
                f"The first values of {name} in {describe_model(like.config)} are not numbers. A sharded run needs an "
                "init that finishes one matrix before it turns to the next. Change it, or set train.shard=false."
            )
    return model, rows


def _build_stand_in(config: ModelConfig, tokenizer_size: int, context: int) -> tuple[LanguageModel, int] | None:
    """None for a model that cannot be built without values, which is then built whole, as a user's own always is."""
    if config.factory:
        return None
    logger.disable(__name__)  # The real one gives the same warnings.
    try:
        with hollow.without_matrices():
            model, vocab_size = build_model(config, tokenizer_size, context, shape_only=True)
        if derived := hollow.other_tensor_without_values(model):
            raise RuntimeError(f"{derived} is made from a matrix")
        return model, vocab_size
    except (RuntimeError, TypeError) as error:
        logger.enable(__name__)
        logger.warning(f"Each rank builds the whole model, since its constructor needs values: {first_line(error)}")
        return None
    finally:
        logger.enable(__name__)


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


def check_takes_masks(loaded: LoadedModel) -> None:
    if isinstance(loaded.model, pretrained.Pretrained):
        return pretrained.check_masking(loaded.model, describe_model(loaded.config), loaded.context)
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
