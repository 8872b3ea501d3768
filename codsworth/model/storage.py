"""A model on disk is a transformers folder. Ours calls itself Qwen3 only while it is."""

import copy
import runpy
import tempfile
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import asdict, replace
from pathlib import Path

import numpy as np
import torch
from torch import Tensor
from torch.nn.modules.module import register_module_parameter_registration_hook

from codsworth import bucket
from codsworth.config.schema import ModelConfig
from codsworth.config.sizing import Shape
from codsworth.errors import CodsworthError, UserError
from codsworth.files import Json, read_json, write_json
from codsworth.hub import end_ids, model_folder
from codsworth.model import pretrained
from codsworth.model.checks import check_is_causal
from codsworth.model.creation import LoadedModel, describe_model, from_factory, matrices_to_meta
from codsworth.model.identity import MODEL_FILE, TOLERANCE, Identity, identify, probe, write_code
from codsworth.model.init import initial_weights
from codsworth.model.interface import as_language_model
from codsworth.model.pretrained import Pretrained, load_pretrained
from codsworth.model.shards import local
from codsworth.model.tensor_files import (
    SHARD_BYTES,
    LazyDict,
    TensorFiles,
    Tensors,
    read_like,
    with_new_ids,
    write_index,
    write_tensors,
)
from codsworth.model.transformer import Transformer

WEIGHTS = "model"


def save(folder: Path, loaded: LoadedModel, weights: Tensors, end_id: int, start_id: int | None = None) -> None:
    """With no `weights`, other ranks write those."""
    token_ids = {"bos_token_id": end_id if start_id is None else start_id, "eos_token_id": end_id}
    if isinstance(loaded.model, Pretrained):
        # Under the names that the original has on disk, so that whatever loaded it loads this.
        with tempfile.TemporaryDirectory(dir=folder) as own:  # It deletes the weights that it finds.
            loaded.model.inner.save_pretrained(own, state_dict=dict(weights), max_shard_size=SHARD_BYTES)
            for file in Path(own).iterdir():
                if weights or file.suffix != ".safetensors":
                    file.replace(folder / file.name)
        # A borrowed architecture names the special ids of its authors' tokenizer, which may not be this run's.
        for file in () if loaded.config.is_pretrained else folder.glob("*config.json"):
            if end_id not in end_ids(settings := read_json(file)):
                write_json(file, settings | token_ids)
    else:
        write_json(folder / "config.json", _description(folder, loaded) | token_ids)
        if weights:
            write_tensors(folder, WEIGHTS, weights)
    if weights:  # Even for one file. Without an index, vLLM takes every safetensors file in a folder for weights.
        write_index(folder, WEIGHTS)


def check_finite(loaded: LoadedModel, weights: Tensors, step: int) -> None:
    """Only the parameters, since a buffer may hold -inf as a mask."""
    names = dict(loaded.module.named_parameters()).keys() & weights.keys()
    # numpy, because torch would start a second pool of threads from the writer's.
    if not all(np.isfinite(weights[name].cpu().numpy().sum(dtype="f8")) for name in names):
        raise CodsworthError(f"The weights are not finite after step {step}, so they were not saved. Lower optim.lr.")


def restore(folder: Path, loaded: LoadedModel) -> dict[str, tuple[int, int]]:
    """Load a checkpoint's weights into a model that must compute the same maths, and may know more ids.

    Returns the old and new number of rows of the weights that grew with the vocabulary.
    """
    own = loaded.state_dict()
    stored, shapes = _stored_weights(loaded, folder)
    grown = {
        name: (shapes[name][0], len(tensor))
        for name, tensor in own.items()
        if tensor.shape[:1] == (loaded.vocab_size,) and () < shapes.get(name, ())[:1] < (loaded.vocab_size,)
    }
    shapes = shapes | {name: (new, *shapes[name][1:]) for name, (_, new) in grown.items()}
    saved = read_json(folder / "config.json").get("codsworth", {})
    theirs = saved.get("model", {})
    if differing := shapes.items() ^ _shapes(own).items():
        keys = " ".join(f"model.{name}={theirs[name]}".lower() for name in Shape._fields if name in theirs)
        raise UserError(
            f"{folder} holds a different model: its parameters differ from this model's, starting at "
            f"{min(differing)[0]}. Take its run's settings with --config RUN/config.yaml, or add {keys or 'its keys'}. "
            "Or start afresh, with a new run.tag."
        )
    is_same = True
    if loaded.identity:  # But for the RoPE base, which a stage or a branch may change.
        as_saved = replace(loaded.config, rope_theta=theirs.get("rope_theta"))
        is_same = bool(saved) and identify(as_saved, saved["context"]).matches(saved["probe"])
    elif theirs.get("factory") == loaded.config.factory and (pairs := list(zip(loaded.probe, saved.get("probe", ())))):
        is_same = max(abs(now - then) for now, then in pairs) <= TOLERANCE * max(abs(then) for _, then in pairs)
    if not is_same:
        raise UserError(
            f"{folder} holds a different model: this model's maths gives another output on its probe. Go back to "
            "its model config and code (its run folder has both), or start afresh, with a new run.tag and no "
            "init.checkpoint."
        )
    stored = with_new_ids(stored, grown)
    for name, tensor in own.items():
        local(tensor).copy_(local(read_like(tensor, stored, name)))
    return grown


def load(name: str, trust_code: bool) -> LoadedModel:
    """A checkpoint of ours, or any transformers causal LM, for inference."""
    ours = read_json(bucket.local(name) / "config.json", {}).get("codsworth")
    if ours and (loaded := _load_ours(model_folder(name, "weights"), ours, trust_code)):
        return loaded
    stock = load_pretrained(name, trust_code).eval()
    context = stock.context_limit or pretrained.USUAL_CONTEXT
    check_is_causal(stock, name, stock.vocab_size, context)
    return LoadedModel(stock, ModelConfig(name=name), stock.vocab_size, context)


def _load_ours(folder: Path, saved: Json, trust_code: bool) -> LoadedModel | None:
    """None for a Qwen3 that this checkout's edited model cannot run."""
    config = ModelConfig()
    vocab_size = saved["vocab_size"]
    vars(config).update(saved["model"])  # with any keys that its author added, which the code that it carries reads
    identity = None if config.factory else identify(config, saved["context"])
    if config.factory:
        _require_trust(trust_code, f"{folder} holds a {describe_model(config)}, which only that package can run")
        module = from_factory(config, vocab_size)
    elif identity and identity.matches(saved["probe"]):
        module = Transformer(config, vocab_size)
    elif (folder / MODEL_FILE).exists():
        _require_trust(trust_code, f"{folder} is an edited model, which only its own {MODEL_FILE} can run")
        module = runpy.run_path(str(folder / MODEL_FILE))["Transformer"](config, vocab_size)
        identity = Identity(False, saved["probe"])
    else:
        return None
    loaded = LoadedModel(as_language_model(module, vocab_size).eval(), config, vocab_size, saved["context"])
    if config.factory:
        loaded.probe = probe(loaded.model, loaded.context)
    restore(folder, loaded)
    loaded.identity = identity
    if not loaded.is_qwen3:
        check_is_causal(loaded.model, str(folder), vocab_size, loaded.context)
    return loaded


def _require_trust(trust_code: bool, reason: str) -> None:
    if not trust_code:
        raise UserError(
            f"{reason}. If you trust that code, set model.trust_remote_code=true "
            "(for codsworth sample, --trust-remote-code)."
        )


def _description(folder: Path, loaded: LoadedModel) -> dict[str, object]:
    """config.json. For an edited model, this also writes the code that it names."""
    config = loaded.config
    identity = loaded.identity
    ours = {"model": asdict(config), "vocab_size": loaded.vocab_size, "context": loaded.context}
    description = {
        "vocab_size": loaded.vocab_size,
        "max_position_embeddings": loaded.context,
        "dtype": "float32",
        "codsworth": ours | {"probe": identity.probe if identity else loaded.probe},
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
        return write_code(folder) | description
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


@torch.no_grad()
def init_weights(loaded: LoadedModel, seed: int) -> None:
    """Replace the placeholders by this rank's part of the model's first weights, which depend on the seed alone."""
    if not loaded.needs_weights:
        return
    if loaded.config.is_pretrained:
        restore(model_folder(str(loaded.config.name), "weights"), loaded)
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


def as_on_disk(loaded: LoadedModel, weights: Tensors) -> Tensors:
    """transformers renames, splits and merges some tensors on saving. Those that it merges must come together."""
    if not isinstance(loaded.model, Pretrained):
        return weights
    from transformers.core_model_loading import revert_weight_conversion

    return {name: one.contiguous() for name, one in revert_weight_conversion(loaded.module, weights).items()}


def _stored_weights(loaded: LoadedModel, folder: Path) -> tuple[Mapping[str, Tensor], dict[str, tuple[int, ...]]]:
    """The folder's weights and their shapes, under the model's names. Where it can, it reads each when asked for."""
    files = TensorFiles(folder, WEIGHTS)
    shapes = _shapes(loaded.state_dict())
    if not isinstance(loaded.model, Pretrained):
        return files, files.shapes
    if shapes.keys() <= files.keys():
        pretrained.check_unused(loaded.module, folder, files.keys() - loaded.module.state_dict().keys())
        return files, {name: files.shapes[name] for name in shapes}

    def joined(name: str) -> Tensor:
        """For a tensor that is split on disk, as experts are. Splitting its indices shows where each part goes."""
        whole = torch.empty(shapes[name])
        for part, indices in as_on_disk(loaded, {name: torch.arange(whole.numel()).view_as(whole)}).items():
            whole.view(-1)[indices] = files[part].float()
        return whole

    with suppress(RuntimeError, ValueError):
        expected = as_on_disk(loaded, {name: torch.empty(shape, device="meta") for name, shape in shapes.items()})
        is_split_only = len(expected) >= len(shapes)
        if is_split_only and all(files.shapes.get(name) == tensor.shape for name, tensor in expected.items()):
            pretrained.check_unused(loaded.module, folder, files.keys() - {*expected, *loaded.module.state_dict()})
            return LazyDict(shapes, joined), shapes
    whole = load_pretrained(str(folder), loaded.config.trust_remote_code, dtype="auto")  # maps the files
    weights = replace(loaded, model=whole).state_dict()
    return weights, _shapes(weights)


def _shapes(weights: Tensors) -> dict[str, tuple[int, ...]]:
    return {name: tensor.shape for name, tensor in weights.items()}
