"""A transformers folder to share: the model and its card, with none of the state of training."""

from functools import partial
from pathlib import Path

from codsworth.files import write_json
from codsworth.tools.export.card import write_card
from codsworth.tools.export.pieces import read_pieces, write_weights
from codsworth.tools.export.source import GENERATION, Source

DTYPES = {"fp32": ("F32", "float32"), "bf16": ("BF16", "bfloat16")}  # as safetensors and config.json call them


def write_folder(source: Source, folder: Path, dtype: str) -> None:
    in_tensors, in_config = DTYPES[dtype]
    folder.mkdir()
    source.copy_side_files(folder)
    write_weights(folder, source.weights, partial(read_pieces, source.weights), in_tensors)
    write_json(folder / "config.json", source.description | {"dtype": in_config})
    # A padded vocabulary has ids that the tokenizer lacks, and that must never be sampled.
    padding = list(range(source.tokenizer.size, source.description.get("vocab_size", 0)))
    write_json(folder / GENERATION, ({"suppress_tokens": padding} if padding else {}) | source.generation)
    write_card(source, folder, dtype)
