"""A checkpoint, as something to make another model from.

Its weights are read and written a megabyte at a time, so that a model of any size takes little memory. safetensors'
own reader takes a whole tensor even for a slice, and its writer wants every tensor at once. The format is a length, a
JSON header, and the bytes.
"""

import json
import math
import shutil
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import BinaryIO

import torch
from torch import Tensor

from codsworth.checkpoint import checkpoints
from codsworth.data.tokenizer import load_tokenizer
from codsworth.errors import UserError
from codsworth.files import Json, read_json
from codsworth.model.storage import WEIGHTS
from codsworth.model.tensor_files import TensorFiles, write_index

GENERATION = "generation_config.json"

FLOATS = {"F64": torch.float64, "F32": torch.float32, "F16": torch.float16, "BF16": torch.bfloat16}
CHUNK = 2**18  # numbers
Header = dict[str, Json]  # each tensor's dtype, shape and data_offsets


class SavedModel:
    def __init__(self, name: Path) -> None:
        """A run folder stands for its newest checkpoint. The files have passed their checksums."""
        self.path = Path(checkpoints.locate(str(name))).expanduser().resolve()  # A live run moves its latest link on.
        self.state = checkpoints.peek_state(self.path)
        if not self.state:
            raise UserError(
                f"{name} is not a checkpoint. Name a run folder, or one such as RUN/checkpoints/step_00000100."
            )
        self.config = read_json(self.path / "config.json")
        self.weights = TensorFiles(self.path, WEIGHTS)
        self.tokenizer = load_tokenizer(self.path)

    def generation_config(self) -> Json:
        """How a text starts and ends, and any sampling settings that a pretrained model brought."""
        special = {name: self.config.get(name) for name in ("bos_token_id", "eos_token_id")}
        return {"pad_token_id": self.tokenizer.end_id} | special | read_json(self.path / GENERATION, {})

    def copy_side_files(self, folder: Path) -> None:
        """All that makes it a model, apart from tensors: its config, its tokenizer, and any code or licence."""
        for name in self.state["files"]:
            if not name.endswith((".safetensors", ".safetensors.index.json")):
                shutil.copyfile(self.path / name, folder / name)


def read_chunks(weights: TensorFiles, name: str) -> Iterator[Tensor]:
    """Flat. A tensor that holds no floats comes as bytes."""
    with weights.files[name].open("rb") as file:
        entry = _read_header(file)[name]
        dtype = FLOATS.get(entry["dtype"], torch.uint8)
        start, stop = entry["data_offsets"]
        file.seek(file.tell() + start)
        for at in range(start, stop, size := CHUNK * dtype.itemsize):
            yield torch.frombuffer(bytearray(file.read(min(size, stop - at))), dtype=dtype)


def write_weights(
    folder: Path, like: TensorFiles, chunks_of: Callable[[str], Iterable[Tensor]], floats: str | None = None
) -> None:
    """Files with the names and shapes of `like`. `floats` is one of FLOATS; without it each tensor keeps its type."""
    for original in set(like.files.values()):
        with original.open("rb") as file:
            header = _laid_out(_read_header(file), floats)
        encoded = json.dumps({"__metadata__": {"format": "pt"}} | header).encode()
        encoded += b" " * (-len(encoded) % 8)
        with (folder / original.name).open("wb") as output:
            output.write(len(encoded).to_bytes(8, "little") + encoded)
            for name, entry in header.items():
                for chunk in chunks_of(name):
                    output.write(chunk.to(FLOATS.get(entry["dtype"], torch.uint8)).view(torch.uint8).numpy().data)
    write_index(folder, WEIGHTS)


def _read_header(file: BinaryIO) -> Header:
    header = json.loads(file.read(int.from_bytes(file.read(8), "little")))
    return {name: entry for name, entry in header.items() if name != "__metadata__"}


def _laid_out(header: Header, floats: str | None) -> Header:
    """With the floats in their new type. Sizes that a larger power of two divides go first, to align each tensor."""
    sizes = {}
    for name, entry in header.items():
        start, stop = entry["data_offsets"]
        sizes[name] = stop - start
        if floats and entry["dtype"] in FLOATS:
            sizes[name] = math.prod(entry["shape"]) * FLOATS[floats].itemsize
            entry["dtype"] = floats
    names = sorted(header, key=lambda name: -math.gcd(sizes[name], 8))
    stop = 0
    return {name: header[name] | {"data_offsets": [stop, stop := stop + sizes[name]]} for name in names}
