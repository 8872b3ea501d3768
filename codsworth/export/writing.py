"""Writing a model: a tensor at a time, and whole or not at all."""

import json
import math
import os
import re
import shutil
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path

import torch
from safetensors import safe_open
from torch import Tensor

from codsworth.errors import UserError
from codsworth.files import aside, sync
from codsworth.model.storage import WEIGHTS
from codsworth.model.tensor_files import TensorFiles, write_index

FLOATS = {"F64": torch.float64, "F32": torch.float32, "F16": torch.float16, "BF16": torch.bfloat16}


def check_unused(output: Path) -> None:
    """An empty folder holds nothing to lose."""
    if os.path.lexists(output) and (output.is_symlink() or not output.is_dir() or any(output.iterdir())):
        raise UserError(f"{output} already exists. Choose another --output, or remove it first.")


@contextmanager
def appearing_whole(output: Path) -> Iterator[Path]:
    """A path to make a file or a folder at, which becomes `output` if all goes well."""
    output = output.resolve()
    scratch = aside(output)
    try:
        scratch.mkdir(parents=True)
        yield (made := scratch / output.name)
        for file in [*made.glob("*"), made]:
            sync(file)
        made.rename(output)
    except OSError as error:
        if error.errno is None or (error.filename and not str(error.filename).startswith(str(scratch))):
            raise
        raise OSError(error.errno, error.strerror, str(output)) from error
    finally:
        shutil.rmtree(scratch, ignore_errors=True)


def write_weights(folder: Path, like: TensorFiles, make: Callable[[str], Tensor], floats: str | None = None) -> None:
    """Files with the names and shapes of `like`. `floats` is one of FLOATS; without it each tensor keeps its type."""
    for original in set(like.files.values()):
        with safe_open(original, "pt", backend="pread") as file:
            kinds = {name: file.get_slice(name).get_dtype() for name in file.keys()}  # noqa: SIM118
        kinds = {name: floats if floats and kind in FLOATS else kind for name, kind in kinds.items()}
        _write_safetensors(folder / original.name, kinds, like.shapes, make)
    write_index(folder, WEIGHTS)


def _write_safetensors(
    path: Path, kinds: dict[str, str], shapes: dict[str, tuple[int, ...]], make: Callable[[str], Tensor]
) -> None:
    """The library's own writer wants every tensor in memory. The format is a length, a JSON header, and the bytes."""
    names = sorted(kinds, key=lambda name: -_item_bytes(kinds[name]))  # The widest first, so that each is aligned.
    header: dict[str, object] = {"__metadata__": {"format": "pt"}}
    stop = 0
    for name in names:
        start, stop = stop, stop + math.prod(shapes[name]) * _item_bytes(kinds[name])
        header[name] = {"dtype": kinds[name], "shape": shapes[name], "data_offsets": [start, stop]}
    encoded = json.dumps(header).encode()
    encoded += b" " * (-len(encoded) % 8)
    with path.open("wb") as file:
        file.write(len(encoded).to_bytes(8, "little") + encoded)
        for name in names:
            tensor = make(name)
            tensor = tensor.to(FLOATS.get(kinds[name], tensor.dtype))
            file.write(tensor.flatten().view(torch.uint8).numpy().data)


def _item_bytes(kind: str) -> int:
    bits = re.search(r"\d+", kind)
    return int(bits[0]) // 8 if bits else 1  # BOOL
