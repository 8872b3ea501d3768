"""Any transformers causal LM as a LanguageModel, with its own weights or with fresh ones."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, Any

import torch
from loguru import logger
from torch import Tensor, nn

from codsworth import hub
from codsworth.config.schema import ModelConfig
from codsworth.errors import UserError, first_line
from codsworth.model.checks import evaluating, preserving_state
from codsworth.model.experts import balancing_loss
from codsworth.model.init import seed_for
from codsworth.model.interface import device_of
from codsworth.model.kernels import document_mask
from codsworth.model.wrapped import Wrapped

if TYPE_CHECKING:
    from transformers import PreTrainedConfig, PreTrainedModel

USUAL_CONTEXT = 2048  # for scoring a model that has no limit, such as one with ALiBi or no attention
_CONTEXT_NAMES = ("n_positions", "max_position_embeddings", "n_ctx", "max_seq_len", "max_target_positions")
WINDOW_NAMES = ("sliding_window", "window_size", "attention_chunk_size")
_TOP_K_NAMES = ("num_experts_per_tok", "moe_top_k", "moe_k", "moe_topk")
_COEFFICIENT_NAMES = ("router_aux_loss_coef", "aux_loss_coef")


class Pretrained(Wrapped):
    inner: "PreTrainedModel"

    def __init__(self, inner: "PreTrainedModel", router_loss: float | str = "auto") -> None:
        super().__init__(inner, inner.get_input_embeddings().weight.shape[0])
        self.settings = inner.config.get_text_config()
        self.experts_chosen: int | None = _first_of(getattr(self.settings, "ffn_config", self.settings), _TOP_K_NAMES)
        own = getattr(inner, "router_aux_loss_coef", None) or _first_of(self.settings, _COEFFICIENT_NAMES) or 0.0
        self.router_loss = (own if isinstance(router_loss, str) else router_loss) if self.experts_chosen else 0.0
        self._router_logits: tuple[Tensor, ...] | None = None

    @property
    def context_limit(self) -> int | None:
        return _first_of(self.settings, _CONTEXT_NAMES)

    @property
    def context(self) -> int:
        return self.context_limit or USUAL_CONTEXT

    def get_head(self) -> nn.Linear | None:
        return self.inner.get_output_embeddings()

    def hidden(self, input_ids: Tensor, positions: Tensor | None = None, mask: Tensor | None = None) -> Tensor:
        return self._run(self.inner.base_model, input_ids, positions, mask)

    def forward(self, input_ids: Tensor, positions: Tensor | None = None, mask: Tensor | None = None) -> Tensor:
        return self._run(self.inner, input_ids, positions, mask)

    def extra_loss(self, real: Tensor) -> Tensor | None:
        logits, self._router_logits = self._router_logits, None
        if not logits or not self.experts_chosen:
            return None
        return self.router_loss * balancing_loss(logits, self.experts_chosen, real)

    def flops_per_token(self, context: int) -> int:
        """A token passes only through the experts that it chose."""
        experts = [p for p, role in self.roles().items() if role == "hidden" and p.ndim == 3]
        passed_over = sum(p.shape[1:].numel() * (len(p) - (self.experts_chosen or len(p))) for p in experts)
        return super().flops_per_token(context) - 6 * passed_over

    def _run(self, module: nn.Module, input_ids: Tensor, positions: Tensor | None, mask: Tensor | None) -> Tensor:
        arguments: dict[str, object] = {"use_cache": False}
        if mask is not None:
            additive = torch.where(mask, 0.0, torch.finfo(torch.bfloat16).min)
            arguments |= {"position_ids": positions, "attention_mask": additive}
        balancing = bool(self.router_loss) and self.training
        if balancing or getattr(self.settings, "output_router_logits", False):
            arguments["output_router_logits"] = balancing
        output = module(input_ids, **arguments)
        self._router_logits = getattr(output, "router_logits", None) if balancing else None
        return output.logits if module is self.inner else output[0]


def load_pretrained(
    name: str, trust_code: bool, settings: "PreTrainedConfig | None" = None, dtype: object = torch.float32
) -> Pretrained:
    with _explaining(name):
        from transformers import AutoModelForCausalLM

        inner, report = AutoModelForCausalLM.from_pretrained(
            hub.model_folder(name, "weights"),
            config=settings,
            trust_remote_code=trust_code,
            dtype=dtype,
            output_loading_info=True,
        )
        if report["missing_keys"]:
            raise ValueError(f"it has no weights for {sorted(report['missing_keys'])[0]}")
    return Pretrained(inner)


def read_settings(config: ModelConfig, context: int) -> "PreTrainedConfig":
    """The config.json of model.name, with the changes that the run asks for."""
    assert config.name
    with _explaining(config.name):
        from transformers import AutoConfig

        folder = hub.model_folder(config.name, "tokenizer")
        settings = AutoConfig.from_pretrained(folder, trust_remote_code=config.trust_remote_code)
    text = settings.get_text_config()
    new_base = config.rope_theta != ModelConfig.rope_theta
    if new_base:
        _set_rope_base(text, config.name, config.rope_theta)
    limit = _first_of(text, _CONTEXT_NAMES)
    if limit and context > limit:
        if config.weights == "trained" and not new_base:
            has_rope = getattr(text, "rope_parameters", None)
            stretch = ", or stretch it with a larger model.rope_theta" if has_rope else ""
            raise UserError(f"{config.name} has a context of {limit}. Set train.seq_len to that or less{stretch}.")
        setattr(text, next(name for name in _CONTEXT_NAMES if getattr(text, name, None)), context)
    return settings


def for_training(
    config: ModelConfig, tokenizer_size: int, padded_size: int, seq_len: int, read_weights: bool
) -> Pretrained:
    """With an embedding for every id, every dropout probability at model.dropout, and the router's loss as asked."""
    assert config.name
    settings = read_settings(config, seq_len)
    text, fresh = settings.get_text_config(), config.weights == "fresh"
    if read_weights:
        inner = load_pretrained(config.name, config.trust_remote_code, settings).inner
        if tokenizer_size > (rows := len(inner.get_input_embeddings().weight)):
            logger.info(f"{config.name} has {rows} embeddings for {tokenizer_size} ids. Adding the rest.")
            inner.resize_token_embeddings(tokenizer_size)
    else:
        # The architecture keeps its own number of ids, unless the tokenizer has more or model.vocab_size is set.
        if tokenizer_size > text.vocab_size or (fresh and config.vocab_size != "auto"):
            text.vocab_size = padded_size
        elif fresh and text.vocab_size > 2 * padded_size:
            logger.warning(
                f"{config.name} has {text.vocab_size:,} embeddings, and the tokenizer only {tokenizer_size:,} ids. "
                f"Set model.vocab_size={padded_size} to spare the rest."
            )
        if (getattr(text, "pad_token_id", None) or 0) >= text.vocab_size:
            text.pad_token_id = None
        inner = from_settings(settings, config)
    for module in inner.modules():
        if isinstance(module, nn.Dropout):
            module.p = config.dropout
        for attribute, rate in vars(module).items():
            if attribute.endswith("dropout") and isinstance(rate, float):
                setattr(module, attribute, config.dropout)
    return Pretrained(inner, config.router_loss)


def from_settings(settings: "PreTrainedConfig", config: ModelConfig) -> "PreTrainedModel":
    with _explaining(str(config.name)):
        from transformers import AutoModelForCausalLM

        inner = AutoModelForCausalLM.from_config(
            settings, trust_remote_code=config.trust_remote_code, dtype=torch.float32
        )
    if config.weights == "fresh":
        inner.get_input_embeddings().padding_idx = None  # Here that id may be a real token, which must learn.
    return inner


def initial_weights(template: "PreTrainedModel", seed: int) -> Iterator[tuple[str, Tensor]]:
    """The architecture's own init, a module at a time, each seeded by its name. `template`'s matrices are on meta."""
    for path, module in template.named_modules():
        own = dict(module.named_parameters(recurse=False))
        if not own:
            continue
        for name in (name for name, parameter in own.items() if parameter.is_meta):
            setattr(module, name, nn.Parameter(torch.zeros_like(own[name], device="cpu")))
        torch.default_generator.manual_seed(seed_for(seed, path))
        if isinstance(module, nn.Linear | nn.Embedding):
            module.reset_parameters()
        # A module's init may be overruled by that of any module around it, as where GPT-2 scales its projections.
        names = path.split(".")
        chain = [template.get_submodule(".".join(names[:depth])) for depth in range(len(names), -1, -1)]
        for index, outer in enumerate(chain):
            next(one for one in chain[index:] if hasattr(one, "initialize_weights"))._init_weights(outer)  # type: ignore[operator]
        yield from module.named_parameters(path, recurse=False)
        for name, parameter in own.items():
            setattr(module, name, parameter)


@torch.no_grad()
def check_balancing(model: Pretrained, config: ModelConfig) -> None:
    """Say so if experts go unbalanced, unless model.router_loss=0 or the model's own config asks for that."""
    declined = getattr(model.settings, "router_aux_loss_coef", None) == 0 and config.router_loss == "auto"
    has_experts = model.experts_chosen or any(p.ndim == 3 and r == "hidden" for p, r in model.roles().items())
    if declined or config.router_loss == 0 or not (has_experts or config.router_loss != "auto"):
        return
    ids = torch.zeros(1, 2, dtype=torch.long, device=device_of(model))
    with preserving_state(model.train()):
        model(ids)
    if model.extra_loss(ids == 0) is None:
        cause = "it shows no router's logits" if model.router_loss else "its config gives none, or it has no router"
        logger.warning(f"{config.name or 'The model'} trains with no balancing loss: {cause}. See model.router_loss.")


@torch.no_grad()
def check_masking(model: Pretrained, name: str, context: int) -> None:
    """Our mask takes the place of the model's own, so it must have no window of its own, and no other path in time."""
    windowed = any("full" not in kind for kind in getattr(model.settings, "layer_types", None) or ["unknown"])
    window = _first_of(model.settings, WINDOW_NAMES) if windowed else None
    ids = 1 + torch.arange(8, device=device_of(model))[None] % (model.vocab_size - 1)
    positions = torch.arange(8, device=ids.device)[None] % 4
    try:
        with evaluating(model):
            second, alone = model(ids, positions, document_mask(positions))[:, 4:], model(ids[:, 4:])
        obeys = bool((second - alone).abs().max() <= 1e-4 * alone.abs().max())
    except (RuntimeError, TypeError, ValueError):
        obeys = False
    if not obeys or (window and window < context):
        cause = f"has a sliding window of {window}, which a mask would replace" if obeys else "does not follow a mask"
        raise UserError(f"data.mask_documents cannot work: {name} {cause}. Use data.packing=padded instead.")


def side_files(name: str) -> dict[str, bytes]:
    """What lies beside a model's weights and tokenizer, and its checkpoints keep as it is."""
    folder: Path = hub.model_folder(name, "tokenizer")
    patterns = ("*processor*.json", "generation_config.json", "chat_template*", "LICENSE*")
    return {path.name: path.read_bytes() for pattern in patterns for path in folder.glob(pattern) if path.is_file()}


def _set_rope_base(text: "PreTrainedConfig", name: str, base: float) -> None:
    rope = getattr(text, "rope_parameters", None) or {}
    rope = rope.get("full_attention", rope)  # Layers with a sliding window never see further than they did.
    if "rope_theta" not in rope:
        raise UserError(f"{name} has no rotary positions for model.rope_theta to change. Remove that key.")
    rope["rope_theta"] = base


def _first_of(settings: "PreTrainedConfig", names: tuple[str, ...]) -> Any:
    """Architectures call one thing by many names."""
    values = (getattr(settings, name, None) for name in names)
    return next((value for value in values if isinstance(value, int | float) and value > 0), None)


@contextmanager
def _explaining(name: str) -> Iterator[None]:
    import transformers

    transformers.logging.disable_progress_bar()
    transformers.logging.set_verbosity_error()
    try:
        yield
    except UserError:
        raise
    except (OSError, ValueError) as error:
        if "trust_remote_code" in str(error):
            raise UserError(
                f"{name} brings its own code. If you trust it, set model.trust_remote_code=true."
            ) from error
        raise UserError(f"{name} does not load as a causal LM: {first_line(error)}. Name another model.") from error
