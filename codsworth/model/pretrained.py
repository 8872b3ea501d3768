"""Any transformers causal LM as a LanguageModel, with its own weights or with fresh ones."""

import re
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import TYPE_CHECKING, Any

import torch
from loguru import logger
from torch import Tensor, nn

from codsworth import hub
from codsworth.config.schema import ModelConfig
from codsworth.errors import UserError, first_line, some
from codsworth.files import read_json
from codsworth.model.checks import evaluating, preserving_state
from codsworth.model.init import seed_for
from codsworth.model.interface import Wrapped, probe_ids
from codsworth.model.tensor_files import TensorFiles

if TYPE_CHECKING:
    from transformers import PreTrainedConfig, PreTrainedModel

USUAL_CONTEXT = 2048  # the most to fine-tune at by default; also for a model that has no limit, as with ALiBi
_CONTEXT_NAMES = ("n_positions", "max_position_embeddings", "n_ctx", "max_seq_len", "max_target_positions")
WINDOW_NAMES = ("sliding_window", "window_size", "attention_chunk_size")
_TOP_K_NAMES = ("num_experts_per_tok", "moe_top_k", "moe_k", "moe_topk")
_RECOMPUTED = re.compile(r"(inv_freq|position_ids|masked_bias|causal_mask|(attn|attention)\.bias)$")  # mere buffers
_MTP_COUNT = re.compile(r"(?=.*num).*(mtp|nextn)")
_BESIDE_THE_TEXT = re.compile(r"mtp|nextn|vis(ion|ual)|audio|modal|project|pooler|head")
_COEFFICIENT_NAMES = ("router_aux_loss_coef", "aux_loss_coef")


class Pretrained(Wrapped):
    inner: "PreTrainedModel"

    def __init__(self, inner: "PreTrainedModel", router_loss: float | str = "auto") -> None:
        super().__init__(inner, inner.get_input_embeddings().weight.shape[0])
        self.settings = inner.config.get_text_config()
        self.experts_chosen: int | None = _first_of(getattr(self.settings, "ffn_config", self.settings), _TOP_K_NAMES)
        own = getattr(inner, "router_aux_loss_coef", None) or _first_of(self.settings, _COEFFICIENT_NAMES) or 0.0
        self.router_loss = (own if isinstance(router_loss, str) else router_loss) if self.experts_chosen else 0.0
        self.context_limit: int | None = context_limit(self.settings)
        self._router_logits: tuple[Tensor, ...] | None = None

    def get_head(self) -> nn.Linear | None:
        return self.inner.get_output_embeddings()

    def hidden(self, input_ids: Tensor, positions: Tensor | None = None, mask: Tensor | None = None) -> Tensor:
        return self._run(self.inner.base_model, input_ids, positions, mask)

    def forward(self, input_ids: Tensor, positions: Tensor | None = None, mask: Tensor | None = None) -> Tensor:  # type: ignore[override]
        return self._run(self.inner, input_ids, positions, mask)

    def extra_loss(self, real: Tensor) -> Tensor | None:
        logits = self._router_logits
        self._router_logits = None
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

        check_is_plain(hub.model_folder(name, "tokenizer"))
        inner, report = AutoModelForCausalLM.from_pretrained(
            folder := hub.model_folder(name, "weights"),
            config=settings,
            trust_remote_code=trust_code,
            dtype=dtype,
            output_loading_info=True,
        )
        if report["missing_keys"]:
            raise ValueError(f"it has no weights for {sorted(report['missing_keys'])[0]}")
    ignored = "|".join(inner._keys_to_ignore_on_load_unexpected or ())  # The report leaves these out.
    unreported = [key for key in TensorFiles(folder, "model") if ignored and re.search(ignored, key)]
    check_unused(inner, folder, {*report["unexpected_keys"], *unreported} - inner.state_dict().keys())
    return Pretrained(inner)


def read_settings(config: ModelConfig, context: int) -> "PreTrainedConfig":
    """The config.json of model.name, with the changes that the run asks for."""
    assert config.name
    with _explaining(config.name):
        from transformers import AutoConfig

        check_is_plain(folder := hub.model_folder(config.name, "tokenizer"))
        settings = AutoConfig.from_pretrained(folder, trust_remote_code=config.trust_remote_code)
    text = settings.get_text_config()
    for name, count in vars(text).items():  # No causal LM builds the layers for multi-token prediction.
        if type(count) is int and _MTP_COUNT.match(name):
            setattr(text, name, 0)
    rope = _rope(text)
    if new_base := config.rope_theta != ModelConfig.rope_theta:
        if "rope_theta" not in rope:
            raise UserError(f"{config.name} has no rotary positions for model.rope_theta to change. Remove that key.")
        rope["rope_theta"] = config.rope_theta
    limit = context_limit(text)
    if limit and context > limit:
        if config.weights == "trained" and not new_base:
            stretch = ", or stretch it with a larger model.rope_theta" if rope else ""
            raise UserError(f"{config.name} has a context of {limit}. Set train.seq_len to that or less{stretch}.")
        setattr(text, next(name for name in _CONTEXT_NAMES if getattr(text, name, None)), context)
    return settings


def context_limit(text: "PreTrainedConfig") -> int | None:
    """With the model's own RoPE scaling, which not every config's number includes."""
    limit = _first_of(text, _CONTEXT_NAMES)
    if limit and (rope := _rope(text)).get("rope_type") in ("linear", "dynamic", "yarn"):
        return max(limit, int((rope.get("factor") or 1) * rope.get("original_max_position_embeddings", limit)))
    return limit


def _rope(text: "PreTrainedConfig") -> dict[str, Any]:
    rope = getattr(text, "rope_parameters", None) or {}
    return rope.get("full_attention", rope)  # Layers with a sliding window never see further than they did.


def check_is_plain(folder: Path) -> None:
    """That its tensors are the weights themselves."""
    if (folder / "adapter_config.json").exists():
        raise UserError(
            f"{folder} holds an adapter, such as LoRA. Merge it into its base with PEFT's merge_and_unload."
        )
    settings = read_json(folder / "config.json", {})
    if settings.get("quantization_config") or settings.get("text_config", {}).get("quantization_config"):
        raise UserError(f"{folder} holds a quantized model. Name its original, or a dequantized copy.")


def check_unused(model: nn.Module, folder: Path, unused: Iterable[str]) -> None:
    """A stored tensor that the model has no place for. Only an extra head or tower changes nothing, and is dropped."""
    names = sorted(name for name in unused if not _RECOMPUTED.search(name))
    prefix = f"{getattr(model, 'base_model_prefix', '')}."  # which a file's names may lack
    layers = {name.rpartition(".")[0] for name, _ in model.named_parameters(remove_duplicate=False)}
    layers |= {block[0] for name in layers if (block := re.match(r".*?\.\d+(?=\.)", name))}
    inside = tuple(f"{name}.".removeprefix(prefix) for name in layers)
    has_mtp = any(count and _MTP_COUNT.match(key) for key, count in read_json(folder / "config.json").items())

    def is_extra(name: str) -> bool:
        is_head = (
            _BESIDE_THE_TEXT.search(name) or (has_mtp and ".layers." in name) or name.startswith(("score.", "cls."))
        )
        return bool(is_head) and not name.removeprefix(prefix).startswith(inside)

    if misplaced := [name for name in names if not is_extra(name)]:
        raise UserError(
            f"{folder} holds {some(misplaced, 1)}, which its architecture has no place for. If it is quantized, name "
            "its original or a dequantized copy. If it has an adapter, merge that. Otherwise mend its config.json."
        )
    if names:
        logger.warning(f"Leaving out tensors of {folder} that next-token prediction does not use: {some(names)}.")


def for_training(
    config: ModelConfig, tokenizer_size: int, padded_size: int, seq_len: int, read_weights: bool
) -> Pretrained:
    """With an embedding for every id, every dropout probability at model.dropout, and the router's loss as asked."""
    assert config.name
    settings = read_settings(config, seq_len)
    text = settings.get_text_config()
    fresh = config.weights == "fresh"
    if read_weights:
        inner = load_pretrained(config.name, config.trust_remote_code, settings).inner
        if tokenizer_size > len(inner.get_input_embeddings().weight):
            inner.resize_token_embeddings(tokenizer_size)
    else:
        # The architecture keeps its own number of ids, unless the tokenizer has more or model.vocab_size is set.
        if tokenizer_size > text.vocab_size or (fresh and config.vocab_size != "auto"):
            text.vocab_size = padded_size
        elif fresh and text.vocab_size > 2 * padded_size:
            logger.warning(f"Most of {config.name}'s embeddings have no token. Set model.vocab_size={padded_size}.")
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
    asked = (
        getattr(model.settings, "router_aux_loss_coef", None) if config.router_loss == "auto" else config.router_loss
    )
    if asked == 0 or not (asked or model.experts_chosen):
        return
    ids = probe_ids(model)
    with preserving_state(model.train()):
        model(ids)
    if model.extra_loss(ids >= 0) is None:
        logger.warning("The model has no balancing loss: it shows no router's logits, or needs model.router_loss.")


@torch.no_grad()
def obstacle_to_masking(model: Pretrained, context: int) -> str | None:
    """Our mask takes the place of the model's own, so it must have no window of its own, and no other path in time."""
    windowed = any("full" not in kind for kind in getattr(model.settings, "layer_types", None) or ["unknown"])
    if windowed and (window := _first_of(model.settings, WINDOW_NAMES)) and window < context:
        return f"has a sliding window of {window}, which a mask would replace"
    # Five tokens must come out as they do without the three in their midst, which the mask hides from them.
    ids = probe_ids(model, 8) + 1
    kept = (ids[0] < 3) | (ids[0] > 5)
    mask = (kept | ~kept[:, None]).tril()[None, None]
    with suppress(RuntimeError, TypeError, ValueError), evaluating(model):
        masked = model(ids, ids.new_tensor([[0, 1, 2, 3, 4, 2, 3, 4]]), mask)[:, kept]
        alone = model(ids[:, kept])
        if (masked - alone).abs().max() <= 1e-4 * alone.abs().max():
            return None
    return "does not follow a mask"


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


def balancing_loss(router_logits: Sequence[Tensor], chosen: int, real: Tensor) -> Tensor:
    """The Switch Transformer's loss, which keeps a router from sending every token to the same few experts.

    Every layer's (B*T, E) and the (B, T) real tokens -> (B,).

    An expert's fraction of the tokens has no gradient, so it weights the router's mean probability for that expert.
    transformers takes both over whatever it is given at once, which would make a run depend on its micro-batch. For
    one sequence at a time, the two agree.
    """
    probs = torch.stack(list(router_logits)).float().softmax(-1)
    probs = probs.view(len(router_logits), *real.shape, -1)  # (layers, B, T, E)
    picked = torch.zeros_like(probs).scatter_(-1, probs.topk(chosen, -1).indices, 1.0)
    weights = (real / real.sum(1, keepdim=True).clamp(min=1))[:, :, None]  # (B, T, 1): a mean over real tokens
    token_fraction = (picked * weights).sum(2).mean(0)  # (B, E)
    mean_prob = (probs * weights).sum(2).mean(0)  # (B, E)
    return probs.shape[-1] * (token_fraction * mean_prob).sum(1)
