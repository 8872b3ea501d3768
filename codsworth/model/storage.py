"""A model on disk is a transformers folder. Ours calls itself Qwen3 only while it is."""

import runpy
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

from safetensors import safe_open
from safetensors.torch import save_file
from torch import Tensor, nn

from codsworth.config.schema import ModelConfig
from codsworth.config.validation import build_section
from codsworth.errors import UserError
from codsworth.files import read_json, write_json
from codsworth.model.identity import MODEL_SOURCE, Identity, identify
from codsworth.model.pretrained import Pretrained, load_pretrained
from codsworth.model.transformer import Transformer

WEIGHTS = "model.safetensors"
CARRIED_CODE = "transformer.py"


@dataclass(frozen=True)
class Loaded:
    model: Any
    config: ModelConfig
    context: int
    identity: Identity | None  # None for a model that transformers runs


def create(config: ModelConfig, vocab_size: int, context: int) -> Loaded:
    if not config.name:
        return Loaded(Transformer(config, vocab_size), config, context, identify(config, context))
    model = load_pretrained(config.name, config.trust_remote_code, config.dropout)
    if context > model.context:
        raise UserError(f"{config.name} has a context of {model.context}. Set train.seq_len to that or less.")
    return Loaded(model, config, context, None)


def padded_vocab(config: ModelConfig, tokenizer_size: int) -> int:
    if config.vocab_size == "auto":
        return -(-tokenizer_size // 64) * 64  # Matmuls are fastest on multiples of 64.
    if config.vocab_size < tokenizer_size:
        raise UserError(
            f"The tokenizer has {tokenizer_size} ids, but model.vocab_size={config.vocab_size}. "
            "Set model.vocab_size=auto."
        )
    return config.vocab_size


def weights(model: nn.Module) -> dict[str, Tensor]:
    """By their names in transformers. A tied matrix stands once, under its first name."""
    named: dict[int, tuple[str, Tensor]] = {}
    for name, tensor in (model.inner if isinstance(model, Pretrained) else model).state_dict(keep_vars=True).items():
        named.setdefault(id(tensor), (name, tensor.detach()))
    return dict(named.values())


def save(folder: Path, loaded: Loaded, tensors: dict[str, Tensor], end_id: int) -> None:
    if loaded.identity is None:
        # One file, under the names that the model has in memory, which is what restore() reads.
        loaded.model.inner.save_pretrained(
            folder, state_dict=dict(tensors), save_original_format=False, max_shard_size="1000GB"
        )
        return
    config, vocab_size = loaded.config, loaded.model.lm_head.out_features
    ours = {
        "model": asdict(config),
        "vocab_size": vocab_size,
        "context": loaded.context,
        "probe": loaded.identity.probe,
    }
    if loaded.identity.is_qwen3:
        description = {
            "model_type": "qwen3",
            "architectures": ["Qwen3ForCausalLM"],
            "vocab_size": vocab_size,
            "hidden_size": config.width,
            "intermediate_size": config.ffn,
            "num_hidden_layers": config.layers,
            "num_attention_heads": config.heads,
            "num_key_value_heads": config.kv_heads,
            "head_dim": config.head_dim,
            "hidden_act": "silu",
            "rms_norm_eps": config.norm_eps,
            "rope_theta": config.rope_theta,
            "max_position_embeddings": loaded.context,
            "attention_dropout": config.dropout,
            "tie_word_embeddings": config.tied,
            "bos_token_id": end_id,
            "eos_token_id": end_id,
            "dtype": "float32",
        }
    else:
        description = {"model_type": "codsworth-edited"}  # Unknown to transformers, so loading it fails loudly.
        (folder / CARRIED_CODE).write_text(MODEL_SOURCE, encoding="utf-8")
    write_json(folder / "config.json", description | {"codsworth": ours})
    save_file(tensors, folder / WEIGHTS, metadata={"format": "pt"})


def restore(folder: Path, loaded: Loaded) -> None:
    """Load a checkpoint's weights into a model that must compute the same maths."""
    own = weights(loaded.model)
    with safe_open(folder / WEIGHTS, "pt", backend="pread") as file:
        stored = {name: tuple(file.get_slice(name).get_shape()) for name in file.keys()}  # noqa: SIM118
        saved = read_json(folder / "config.json").get("codsworth", {})
        if shapes := stored.items() ^ {name: tuple(tensor.shape) for name, tensor in own.items()}.items():
            problem = f"its parameters differ from this model's, starting at {min(shapes)[0]}"
        elif loaded.identity and not (saved and identify(loaded.config, saved["context"]).matches(saved["probe"])):
            problem = "this model's maths gives another output on its probe"
        else:
            for name, tensor in own.items():
                tensor.copy_(file.get_tensor(name))
            return
    raise UserError(
        f"{folder} holds a different model: {problem}. Go back to its model config and code "
        "(its run folder has both), or start afresh, with a new run.tag and no init.checkpoint."
    )


def load(name: str, trust_code: bool) -> Loaded:
    """A checkpoint of ours, or any transformers causal LM, for inference."""
    description = Path(name, "config.json")
    ours = read_json(description).get("codsworth") if description.exists() else None
    if ours:
        config, carried = build_section(ModelConfig, ours["model"], "model."), Path(name, CARRIED_CODE)
        identity, kind = identify(config, ours["context"]), None
        if identity.matches(ours["probe"]):
            kind = Transformer
        elif carried.exists():
            if not trust_code:
                raise UserError(
                    f"{name} is an edited model, which only its own {CARRIED_CODE} can run. If you trust that file, "
                    "set model.trust_remote_code=true (for codsworth sample, --trust-remote-code)."
                )
            kind, identity = runpy.run_path(str(carried))["Transformer"], Identity(False, ours["probe"])
        if kind:
            model = kind(config, ours["vocab_size"]).eval()
            restore(Path(name), Loaded(model, config, ours["context"], None))
            return Loaded(model, config, ours["context"], identity)
    stock = load_pretrained(name, trust_code).eval()
    return Loaded(stock, ModelConfig(name=name), stock.context, None)
