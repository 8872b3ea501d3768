"""A model on disk is a transformers folder. Ours calls itself Qwen3 only while it is."""

import copy
import tempfile
from collections.abc import Mapping
from dataclasses import asdict, fields, replace
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn.modules.module import register_module_parameter_registration_hook

from codsworth import hub
from codsworth.config.schema import ModelConfig
from codsworth.config.sizing import SHAPE_KEYS
from codsworth.errors import CodsworthError, UserError
from codsworth.files import read_json, write_json
from codsworth.model import carried, pretrained, tensor_files
from codsworth.model.checks import check_is_causal
from codsworth.model.converted import stored_weights
from codsworth.model.creation import LoadedModel, describe_model, from_factory, matrices_to_meta
from codsworth.model.identity import Identity, identify
from codsworth.model.init import initial_weights
from codsworth.model.pretrained import Pretrained, load_pretrained
from codsworth.model.shards import local
from codsworth.model.tensor_files import Grown, TensorFiles, read_like
from codsworth.model.transformer import Transformer
from codsworth.model.wrapped import as_language_model

WEIGHTS = "model"


def save(
    folder: Path, loaded: LoadedModel, weights: Mapping[str, Tensor], end_id: int, start_id: int | None = None
) -> None:
    """With no `weights`, their files are in the folder already."""
    token_ids = {"bos_token_id": end_id if start_id is None else start_id, "eos_token_id": end_id}
    if isinstance(loaded.model, Pretrained):
        # Under the names that the original has on disk, so that whatever loaded it loads this.
        with tempfile.TemporaryDirectory(dir=folder) as own:  # It deletes the weights that it finds.
            loaded.model.inner.save_pretrained(own, state_dict=dict(weights), max_shard_size=tensor_files.SHARD_BYTES)
            for file in Path(own).iterdir():
                if weights or file.suffix != ".safetensors":
                    file.replace(folder / file.name)
        if not loaded.is_pretrained:
            _set_special_ids(folder, token_ids)
    else:
        write_json(folder / "config.json", _description(folder, loaded) | token_ids)
        if weights:
            tensor_files.write_tensors(folder, WEIGHTS, weights)
    # Even for one file. Without an index, vLLM takes every safetensors file in a folder for weights.
    tensor_files.write_index(folder, WEIGHTS)


def check_finite(loaded: LoadedModel, weights: Mapping[str, Tensor], step: int) -> None:
    """Only the parameters, since a buffer may hold -inf as a mask."""
    names = dict(loaded.module.named_parameters()).keys() & weights.keys()
    # numpy, because torch would start a second pool of threads from the writer's.
    if not all(np.isfinite(weights[name].numpy().sum(dtype="f8")) for name in names):
        raise CodsworthError(f"The weights are not finite after step {step}, so they were not saved. Lower optim.lr.")


def restore(folder: Path, loaded: LoadedModel) -> dict[str, tuple[int, int]]:
    """Load a checkpoint's weights into a model that must compute the same maths, and may know more ids.

    Returns the old and new number of rows of the weights that grew with the vocabulary.
    """
    own, files = loaded.state_dict(), TensorFiles(folder, WEIGHTS)
    stored: Mapping[str, Tensor] = files
    shapes = files.shapes
    if isinstance(loaded.model, Pretrained):
        stored, shapes = stored_weights(loaded, folder, files)
    grown = {
        name: (shapes[name][0], len(tensor))
        for name, tensor in own.items()
        if tensor.shape[:1] == (loaded.vocab_size,) and () < shapes.get(name, ())[:1] < (loaded.vocab_size,)
    }
    shapes = shapes | {name: (new, *shapes[name][1:]) for name, (_, new) in grown.items()}
    saved = read_json(folder / "config.json").get("codsworth", {})
    if differing := shapes.items() ^ {name: tuple(tensor.shape) for name, tensor in own.items()}.items():
        problem = f"its parameters differ from this model's, starting at {min(differing)[0]}"
    elif loaded.identity and not (saved and _has_the_maths_of(loaded.config, saved)):
        problem = "this model's maths gives another output on its probe"
    else:
        stored = Grown(stored, grown) if grown else stored
        for name, tensor in own.items():
            local(tensor).copy_(local(read_like(tensor, stored, name)))
        return grown
    raise UserError(f"{folder} holds a different model: {problem}. {_way_back(loaded, saved)}")


def _way_back(loaded: LoadedModel, saved: dict[str, Any]) -> str:
    theirs, ours = saved.get("model", {}), asdict(loaded.config)
    names = [key.removeprefix("model.") for key in SHAPE_KEYS] if loaded.identity and not theirs.get("factory") else []
    if words := [
        f"model.{name}={theirs[name]}".lower() for name in names if theirs.get(name) not in (None, ours[name])
    ]:
        return f"Add {' '.join(words)}, or take all of its run's settings with --config RUN/config.yaml."
    return (
        "Go back to its model config and code (its run folder has both), or start afresh, with a new run.tag and no "
        "init.checkpoint."
    )


def _has_the_maths_of(config: ModelConfig, saved: dict[str, Any]) -> bool:
    """But for the RoPE base, which a stage or a branch may change."""
    as_saved = replace(config, rope_theta=saved["model"]["rope_theta"])
    return identify(as_saved, saved["context"]).matches(saved["probe"])


def load(name: str, trust_code: bool) -> LoadedModel:
    """A checkpoint of ours, or any transformers causal LM, for inference."""
    description = Path(name, "config.json")
    ours = read_json(description).get("codsworth") if description.exists() else None
    if ours and (loaded := _load_ours(Path(name), ours, trust_code)):
        return loaded
    stock = load_pretrained(name, trust_code).eval()
    check_is_causal(stock, name, stock.vocab_size, stock.context)
    return LoadedModel(stock, ModelConfig(name=name), stock.vocab_size, stock.context)


def _load_ours(folder: Path, saved: dict[str, Any], trust_code: bool) -> LoadedModel | None:
    """None for a Qwen3 that this checkout's edited model cannot run."""
    config, vocab_size = _saved_config(saved["model"]), saved["vocab_size"]
    identity = None if config.factory else identify(config, saved["context"])
    if config.factory:
        _require_trust(trust_code, f"{folder} holds a {describe_model(config)}, which only that package can run")
        module = from_factory(config, vocab_size)
    elif identity and identity.matches(saved["probe"]):
        module = Transformer(config, vocab_size)
    elif (folder / carried.MODEL_FILE).exists():
        _require_trust(trust_code, f"{folder} is an edited model, which only its own {carried.MODEL_FILE} can run")
        module, identity = carried.model_class(folder)(config, vocab_size), Identity(False, saved["probe"])
    else:
        return None
    model = as_language_model(module, vocab_size).eval()
    with torch.no_grad():
        restore(folder, LoadedModel(model, config, vocab_size, saved["context"]))
    if not (identity and identity.is_qwen3):
        check_is_causal(model, str(folder), vocab_size, saved["context"])
    return LoadedModel(model, config, vocab_size, saved["context"], identity)


def _saved_config(values: dict[str, Any]) -> ModelConfig:
    """With any keys that its author added to the schema, which the code that it carries will read."""
    known = {field.name for field in fields(ModelConfig)}
    config = ModelConfig(**{name: value for name, value in values.items() if name in known})
    vars(config).update(copy.deepcopy(values))
    return config


def _require_trust(trust_code: bool, reason: str) -> None:
    if not trust_code:
        raise UserError(
            f"{reason}. If you trust that code, set model.trust_remote_code=true "
            "(for codsworth sample, --trust-remote-code)."
        )


def _description(folder: Path, loaded: LoadedModel) -> dict[str, object]:
    """config.json. For an edited model, this also writes the code that it names."""
    config, identity = loaded.config, loaded.identity
    ours = {"model": asdict(config), "vocab_size": loaded.vocab_size, "context": loaded.context}
    description = {
        "vocab_size": loaded.vocab_size,
        "max_position_embeddings": loaded.context,
        "dtype": "float32",
        "codsworth": ours | {"probe": identity.probe if identity else []},
    }
    if not identity:
        return {"model_type": "codsworth-factory"} | description  # unknown to transformers, which says so
    description |= {
        "hidden_size": config.width,
        "num_hidden_layers": config.layers,
        "num_attention_heads": config.heads,
        "tie_word_embeddings": config.tied,
    }
    if not identity.is_qwen3:
        return carried.write(folder) | description
    qwen3 = {
        "model_type": "qwen3",
        "architectures": ["Qwen3ForCausalLM"],
        "intermediate_size": config.ffn,
        "num_key_value_heads": config.kv_heads,
        "head_dim": config.head_dim,
        "hidden_act": "silu",
        "rms_norm_eps": config.norm_eps,
        "rope_theta": config.rope_theta,
        "attention_dropout": config.dropout,
    }
    return qwen3 | description


def _set_special_ids(folder: Path, token_ids: dict[str, int]) -> None:
    """A borrowed architecture names the special ids of its authors' tokenizer, which may not be this run's."""
    for file in filter(Path.exists, (folder / "config.json", folder / "generation_config.json")):
        settings = read_json(file)
        named = settings.get("eos_token_id")
        if token_ids["eos_token_id"] not in (named if isinstance(named, list) else [named]):
            write_json(file, settings | token_ids)


@torch.no_grad()
def init_weights(loaded: LoadedModel, seed: int) -> None:
    """Replace the placeholders by this rank's part of the model's first weights, which depend on the seed alone."""
    if not loaded.needs_weights:
        return
    if loaded.is_pretrained:
        restore(hub.model_folder(str(loaded.config.name), "weights"), loaded)
        return
    if loaded.config.name:
        with register_module_parameter_registration_hook(matrices_to_meta):
            template = pretrained.from_settings(copy.deepcopy(loaded.module.config), loaded.config)
        weights = pretrained.initial_weights(template, seed)
    else:
        weights = initial_weights(loaded.model, loaded.config, seed)
    own = loaded.state_dict()
    for name, weight in weights:
        if name in own:  # A tied head is not.
            local(own[name]).copy_(local(read_like(own[name], {name: weight}, name)))
