"""Named tensors on disk: NAME.safetensors, or numbered shards with an index, as transformers lays them out."""

from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import torch
from safetensors import safe_open
from safetensors.torch import save_file
from torch import Tensor

from codsworth.files import write_json
from codsworth.model.shards import is_sharded, local, own_rows

SHARD_BYTES = 5 * 10**9


def write_tensors(folder: Path, name: str, tensors: Mapping[str, Tensor]) -> None:
    shards: list[dict[str, Tensor]] = [{}]
    filled = 0
    for key, tensor in tensors.items():
        if shards[-1] and filled + tensor.nbytes > SHARD_BYTES:
            shards.append({})
            filled = 0
        shards[-1][key] = tensor
        filled += tensor.nbytes
    for number, shard in enumerate(shards, 1):
        write_shard(folder, name, number, len(shards), shard)
    if len(shards) > 1:
        write_index(folder, name)


def write_shard(folder: Path, name: str, number: int, count: int, tensors: dict[str, Tensor]) -> Path:
    path = folder / (f"{name}.safetensors" if count == 1 else f"{name}-{number:05d}-of-{count:05d}.safetensors")
    save_file(tensors, path, metadata={"format": "pt"})
    return path


def write_index(folder: Path, name: str) -> None:
    files = TensorFiles(folder, name).files
    size = sum(file.stat().st_size for file in set(files.values()))
    index = {"metadata": {"total_size": size}, "weight_map": {key: file.name for key, file in files.items()}}
    write_json(folder / f"{name}.safetensors.index.json", index)


class TensorFiles(Mapping[str, Tensor]):
    """Reads a tensor when it is asked for, so that a rank holds only what it keeps."""

    def __init__(self, folder: Path, name: str) -> None:
        self.files: dict[str, Path] = {}
        self.shapes: dict[str, tuple[int, ...]] = {}
        self._open = {}
        for path in sorted([*folder.glob(f"{name}.safetensors"), *folder.glob(f"{name}-*-of-*.safetensors")]):
            # Read and not mapped, because a mapping of the whole file would count against a memory limit.
            file = self._open[path] = safe_open(path, "pt", backend="pread")
            for key in file.keys():  # noqa: SIM118
                self.files[key], self.shapes[key] = path, tuple(file.get_slice(key).get_shape())

    def __getitem__(self, key: str) -> Tensor:
        # A copy, for torch's own alignment: kernels may round differently on another.
        return self._open[self.files[key]].get_tensor(key).clone()

    def rows(self, key: str, rows: slice) -> Tensor:
        if rows.start == rows.stop:  # safetensors refuses an empty slice.
            return torch.empty(0, *self.shapes[key][1:])
        return self._open[self.files[key]].get_slice(key)[rows]

    def __iter__(self) -> Iterator[str]:
        return iter(self.files)

    def __len__(self) -> int:
        return len(self.files)


def read_like(like: Tensor, stored: Mapping[str, Any], key: str) -> Any:
    """The stored value. If it has the shape of a sharded `like`, it is sharded so too, and no more of it is read."""
    if not is_sharded(like):
        return stored[key]
    files = getattr(stored, "tensors", stored)  # A part's state has its files under that name.
    if isinstance(files, TensorFiles) and files.shapes.get(key) == like.shape:
        rows = files.rows(key, own_rows(like))
    elif getattr(rows := stored[key], "shape", None) == like.shape:
        rows = rows[own_rows(like)]
    else:
        return rows
    result = like.detach().clone()
    local(result).copy_(rows)
    return result


class Grown(Mapping[str, Any]):
    """What was stored for a smaller vocabulary, with rows for the new ids.

    Those of a weight are the mean of its others, which keeps the new logits ordinary. Those of its state are zero.
    """

    def __init__(self, stored: Mapping[str, Any], rows: Mapping[str, tuple[int, int]]) -> None:
        """`rows` has their old and new number, by parameter. Its state goes by "NAME/KEY"."""
        self._stored, self._rows = stored, rows

    def __getitem__(self, key: str) -> Any:
        name, _, of_state = key.partition("/")
        value, (old, new) = self._stored[key], self._rows.get(name, (None, 0))
        if not isinstance(value, Tensor) or value.shape[:1] != (old,):
            return value
        row = torch.zeros_like(value[0]) if of_state else value.mean(0)
        return torch.cat([value, row.expand(new - len(value), *row.shape)])

    def __iter__(self) -> Iterator[str]:
        return iter(self._stored)

    def __len__(self) -> int:
        return len(self._stored)
