"""GGUF, for llama.cpp and what is built on it.

llama.cpp's own converter knows a tokenizer by its hash, and so refuses one that was learned here. Ours goes by what the
tokenizer does.
"""

import json
import math
from contextlib import closing
from pathlib import Path
from typing import Any

import numpy as np
import torch

from codsworth.data.tokenizer import END, byte_tokenizer
from codsworth.errors import UserError, require
from codsworth.export.saved_model import SavedModel
from codsworth.files import Json
from codsworth.hub import end_ids

gguf = require("gguf", "gguf", "A .gguf file")
ELSEWHERE = "Export a folder instead, and give that to llama.cpp's convert_hf_to_gguf.py, which knows published ones."
SHAPE = {  # GGUF's names, and config.json's
    "context_length": "max_position_embeddings",
    "block_count": "num_hidden_layers",
    "embedding_length": "hidden_size",
    "feed_forward_length": "intermediate_size",
    "head_count": "num_attention_heads",
    "head_count_kv": "num_key_value_heads",
    "key_length": "head_dim",
    "value_length": "head_dim",
    "rope_freq_base": "rope_theta",
    "layer_norm_rms_eps": "rms_norm_eps",
}
EMBEDDINGS = ("model.embed_tokens.weight", "lm_head.weight")  # These have a row for each id.


def write_gguf(model: SavedModel, path: Path, dtype: str) -> None:
    settings = model.config | model.config.get("rope_parameters", {})
    if settings["model_type"].startswith("codsworth"):
        raise UserError(f"{model.path} is a model of your own, whose maths llama.cpp lacks. Export a folder instead.")
    unusual = any(settings.get(name) for name in ("attention_bias", "use_sliding_window", "rope_scaling"))
    unusual |= settings.get("rope_type", "default") != "default"
    if settings["model_type"] != "qwen3" or settings["hidden_act"] != "silu" or unusual:
        raise UserError(
            f"GGUF is written for the plain Qwen3 architecture, and the {settings['model_type']} model in {model.path} "
            f"differs from it. {ELSEWHERE}"
        )
    with closing(gguf.GGUFWriter(path, "qwen3")) as writer:
        writer.add_name(path.stem.encode(errors="replace").decode())
        writer.add_file_type(gguf.LlamaFileType.MOSTLY_BF16 if dtype == "bf16" else gguf.LlamaFileType.ALL_F32)
        for name, key in SHAPE.items():
            getattr(writer, f"add_{name}")(settings[key])
        _add_tokenizer(writer, model)
        _write_tensors(writer, model, dtype)


def _add_tokenizer(writer: Any, model: SavedModel) -> None:
    tokenizer = model.tokenizer
    pipeline = json.loads(tokenizer.backend.to_str())
    if not (splitter := _splitter(pipeline)):
        raise UserError(
            f"GGUF is written for tokenizers that split text as bytes, bpe and GPT-2's do, and that of "
            f"{model.path} does not. {ELSEWHERE}"
        )
    writer.add_tokenizer_model("gpt2")
    writer.add_tokenizer_pre(splitter)
    tokens = [tokenizer.backend.id_to_token(index) for index in range(tokenizer.size)]
    kinds = [gguf.TokenType.UNUSED if token is None else gguf.TokenType.NORMAL for token in tokens]
    for index, added in tokenizer.added.items():
        kinds[index] = gguf.TokenType.CONTROL if added.special else gguf.TokenType.USER_DEFINED
    writer.add_token_list([f"[UNUSED{index}]" if token is None else token for index, token in enumerate(tokens)])
    writer.add_token_types(kinds)
    # llama.cpp insists on a merge, and `bytes` has none. This one never applies, since no single byte spells END.
    writer.add_token_merges([" ".join(pair) for pair in pipeline["model"]["merges"]] or [f"{END} {END}"])

    writer.add_add_bos_token(tokenizer.start_id is not None)
    writer.add_bos_token_id(tokenizer.end_id if tokenizer.start_id is None else tokenizer.start_id)
    ends = dict.fromkeys([tokenizer.end_id, *end_ids(model.generation_config())])
    # llama.cpp stops at each of these: the end of a text, of a turn, and of a message.
    for add, end in zip((writer.add_eos_token_id, writer.add_eot_token_id, writer.add_eom_token_id), ends):
        add(end)
    if tokenizer.template:  # llama.cpp always defines a bos_token, where transformers has none without a start token.
        no_start = '{%- set bos_token = "" %}' if tokenizer.start_id is None else ""
        writer.add_chat_template(no_start + tokenizer.template.text)


def _splitter(pipeline: Json) -> str | None:
    """llama.cpp's name for the pattern that finds the words, if this is byte-level BPE on them and nothing more."""
    splitter = pipeline["pre_tokenizer"] or {}
    bpe = pipeline["model"]
    extras = any(bpe.get(name) for name in ("ignore_merges", "continuing_subword_prefix", "end_of_word_suffix"))
    if bpe["type"] != "BPE" or extras or pipeline["normalizer"]:
        return None
    if splitter == json.loads(byte_tokenizer().backend.to_str())["pre_tokenizer"]:
        return "qwen35"
    is_gpt2s = splitter.get("type") == "ByteLevel" and splitter["use_regex"] and not splitter["add_prefix_space"]
    return "gpt-2" if is_gpt2s else None


def _write_tensors(writer: Any, model: SavedModel, dtype: str) -> None:
    """The header lists them all, and then they follow one at a time."""
    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.QWEN3, model.config["num_hidden_layers"])
    # The rows that pad the vocabulary are left out, or llama.cpp could sample ids that stand for no text.
    shapes = {
        name: (model.tokenizer.size, *shape[1:]) if name in EMBEDDINGS else shape
        for name, shape in model.weights.shapes.items()
    }
    # Norm weights must be fp32. numpy has no bf16, so that goes as its bits.
    in_bf16 = {name for name, shape in shapes.items() if dtype == "bf16" and len(shape) > 1}
    for name, shape in shapes.items():
        held_as = np.dtype(np.int16 if name in in_bf16 else np.float32)
        kind = gguf.GGMLQuantizationType["BF16" if name in in_bf16 else "F32"]
        nbytes = math.prod(shape) * held_as.itemsize
        writer.add_tensor_info(names.get_name(name, try_suffixes=[".weight"]), shape, held_as, nbytes, kind)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_ti_data_to_file()
    for name, shape in shapes.items():
        tensor = model.weights[name][: shape[0]]
        writer.write_tensor_data((tensor.bfloat16().view(torch.int16) if name in in_bf16 else tensor.float()).numpy())
