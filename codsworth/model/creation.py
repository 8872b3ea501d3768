"""From the `model` keys to a model: our own, one of transformers', or the user's.

Its matrices are made on the meta device, so a model that is too large for one rank can be planned for and sharded
before any rank holds it. `init_weights`, or a checkpoint, then fills in each rank's shards.
"""

import inspect
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass

import torch
from torch import Tensor, nn
from torch.nn.modules.module import register_module_parameter_registration_hook
from torch.utils import swap_tensors

from codsworth.config.schema import ModelConfig
from codsworth.errors import UserError
from codsworth.model import pretrained
from codsworth.model.checks import check_is_causal
from codsworth.model.identity import Identity, identify, probe
from codsworth.model.interface import LanguageModel, Wrapped, as_language_model
from codsworth.model.transformer import Transformer
from codsworth.plugins import instantiate


@dataclass
class LoadedModel:
    """A model, with what a checkpoint must say about it. A stage may change its RoPE base and its context length."""

    model: LanguageModel
    config: ModelConfig
    vocab_size: int
    context: int
    identity: Identity | None = None  # only our own model has one
    needs_weights: bool = False  # Its matrices hold placeholders.
    probe: Sequence[float] = ()  # tells the maths of a factory's model

    @property
    def module(self) -> nn.Module:
        """The model as its author wrote it. Checkpoints name the parameters as it does."""
        return self.model.inner if isinstance(self.model, Wrapped) else self.model

    @property
    def callable(self) -> nn.Module:
        """For callbacks: the user's own module, with its own attributes. Whatever it is, it maps ids to logits."""
        return self.module if type(self.model) is Wrapped else self.model

    @property
    def is_qwen3(self) -> bool:
        """Whether it is our own model, with its maths unedited."""
        return bool(self.identity and self.identity.is_qwen3)

    def state_dict(self) -> dict[str, Tensor]:
        """A tied matrix stands once, under its first name."""
        named: dict[int, tuple[str, Tensor]] = {}
        for name, tensor in self.module.state_dict(keep_vars=True).items():
            named.setdefault(id(tensor), (name, tensor.detach()))
        return dict(named.values())


def create_model(
    config: ModelConfig, tokenizer_size: int, seq_len: int, device: torch.device | str = "cpu", may_shard: bool = False
) -> LoadedModel:
    """On the device, and checked for being a causal language model."""
    # A user's constructor is its own init. Trained weights are read at once, unless a rank may keep only a shard.
    needs_weights = not config.factory and (may_shard or not config.is_pretrained)
    loaded = None
    if needs_weights:
        with suppress(RuntimeError), register_module_parameter_registration_hook(matrices_to_meta):
            loaded = construct(config, tokenizer_size, seq_len)
    # A constructor that needs the values of a matrix fails there, or leaves a buffer on meta. It is then built whole.
    if not loaded or any(_has_meta_buffer(module) for module in loaded.model.modules()):
        loaded = construct(config, tokenizer_size, seq_len, read_weights=not needs_weights)
    model = loaded.model
    loaded.needs_weights = needs_weights

    # One random matrix for each shape. So the model takes one block's memory, and still runs for the tuner.
    generator = torch.Generator(device).manual_seed(0)
    placeholders = {}
    for parameter in model.parameters():
        if parameter.is_meta:
            if (shape := parameter.shape) not in placeholders:
                placeholders[shape] = torch.empty(shape, device=device).normal_(
                    0, shape[-1] ** -0.5, generator=generator
                )
            swap_tensors(parameter, nn.Parameter(placeholders[shape], parameter.requires_grad))
    model.to(device)

    if isinstance(model, pretrained.Pretrained):
        pretrained.check_balancing(model, config)
    elif not config.factory:
        loaded.identity = identify(config, seq_len)
    if not loaded.is_qwen3:
        check_is_causal(model, describe_model(config), min(tokenizer_size, loaded.vocab_size), seq_len)
    if config.factory:
        loaded.probe = probe(model, seq_len)
    return loaded


def construct(config: ModelConfig, tokenizer_size: int, seq_len: int, read_weights: bool = False) -> LoadedModel:
    """Call the constructor."""
    vocab_size = tokenizer_size if config.is_pretrained else padded_vocab(config, tokenizer_size)
    if config.name:
        theirs = pretrained.for_training(config, tokenizer_size, vocab_size, seq_len, read_weights)
        return LoadedModel(theirs, config, theirs.vocab_size, seq_len)
    module = from_factory(config, vocab_size) if config.factory else Transformer(config, vocab_size)
    if type(module).__module__.startswith("transformers."):  # A factory may just configure one of theirs.
        module = pretrained.Pretrained(module)
    return LoadedModel(as_language_model(module, vocab_size), config, vocab_size, seq_len)


def _has_meta_buffer(module: nn.Module) -> bool:
    return any(getattr(one, "is_meta", False) for one in (*vars(module).values(), *module.buffers(recurse=False)))


def matrices_to_meta(module: nn.Module, _name: str, parameter: nn.Parameter | None) -> None:
    """Only those that init_weights will fill. Under torch.device("meta"), buffers and gains would lose their values."""
    is_known = isinstance(module, nn.Linear | nn.Embedding) or type(module).__module__.startswith("transformers.")
    if is_known and parameter is not None and parameter.ndim > 1 and not parameter.is_meta:
        swap_tensors(parameter, nn.Parameter(parameter.detach().to("meta"), parameter.requires_grad))


def materialize(loaded: LoadedModel) -> None:
    """Give each placeholder memory of its own. FSDP does that by itself, for this rank's shards."""
    for parameter in loaded.model.parameters() if loaded.needs_weights else ():
        parameter.data = parameter.data.clone()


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
    module = loaded.module
    obstacle = None
    if isinstance(loaded.model, pretrained.Pretrained):
        obstacle = pretrained.obstacle_to_masking(loaded.model, loaded.context)
    else:
        entry = module.hidden if type(module).forward is LanguageModel.forward else module.forward
        try:
            inspect.signature(entry).bind("input_ids", "positions", "mask")  # type: ignore[arg-type]
        except TypeError:
            obstacle = "takes no positions and mask after the ids"
    if obstacle:
        name = describe_model(loaded.config)
        raise UserError(f"data.mask_documents cannot work: {name} {obstacle}. Use data.packing=padded instead.")
