"""`codsworth export`: a checkpoint as a folder to share, or as a file for llama.cpp."""

from functools import partial
from pathlib import Path

from codsworth import bucket
from codsworth.config.checks import format_size
from codsworth.errors import UserError
from codsworth.export.model_card import write_card
from codsworth.export.saved_model import GENERATION, SavedModel, read_chunks, write_weights
from codsworth.files import atomic_output, write_json
from codsworth.process import import_function

DTYPES = {"fp32": ("F32", "float32"), "bf16": ("BF16", "bfloat16")}  # as safetensors and config.json call them
OTHER_FORMATS = (".onnx", ".pt", ".pth", ".bin", ".ckpt", ".safetensors", ".ggml", ".zip", ".tar", ".gz")


def export(checkpoint: Path, output: Path, dtype: str) -> None:
    if (suffix := output.suffix.lower()) in OTHER_FORMATS:
        raise UserError(f"export writes no {suffix} file. Name a .gguf file, or a folder for transformers.")
    model = SavedModel(checkpoint)
    write = import_function("export.gguf_file:write_gguf") if suffix == ".gguf" else _write_folder
    with atomic_output(output) as path:
        write(model, path, dtype)
    size = sum(file.stat().st_size for file in [output, *output.glob("*")] if file.is_file())
    print(f"Wrote {output} ({format_size(size)}, {dtype}) from {bucket.to_url(model.path)}.")


def _write_folder(model: SavedModel, folder: Path, dtype: str) -> None:
    """For transformers: the model and its card, with none of the state of training."""
    in_tensors, in_config = DTYPES[dtype]
    folder.mkdir()
    model.copy_side_files(folder)
    write_weights(folder, model.weights, partial(read_chunks, model.weights), in_tensors)
    write_json(folder / "config.json", model.config | {"dtype": in_config})
    # A padded vocabulary has ids that the tokenizer lacks, and that must never be sampled.
    padding = list(range(model.tokenizer.size, model.config.get("vocab_size", 0)))
    write_json(folder / GENERATION, ({"suppress_tokens": padding} if padding else {}) | model.generation_config())
    write_card(model, folder, dtype)
