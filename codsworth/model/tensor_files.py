"""Named tensors on disk: NAME.safetensors, or numbered shards with an index, as transformers lays them out."""

from collections.abc import Callable, Collection, Iterator, Mapping
from pathlib import Path
from typing import Any

import torch
from safetensors import safe_open
from safetensors.torch import save_file
from torch import Tensor

from codsworth.files import write_json
from codsworth.model.shards import is_sharded, local, shard_group, shard_height

SHARD_BYTES = 2 * 10**9

Tensors = dict[str, Tensor]
Contents = dict[str, tuple[str, int]]  # for each tensor, the name and the size of its file
StateDict = Mapping[str, Any]  # tensors and plain values, by name


class LazyDict(StateDict):
    """Reads a value when it is asked for, so that a rank holds only what it keeps."""

    def __init__(self, keys: Collection[str], read: Callable[[str], Any]) -> None:
        self._keys = keys
        self._read = read

    def __getitem__(self, key: str) -> Any:
        return self._read(key)

    def __iter__(self) -> Iterator[str]:
        return iter(self._keys)

    def __len__(self) -> int:
        return len(self._keys)


def write_tensors(folder: Path, name: str, tensors: Mapping[str, Tensor]) -> None:
    shards: list[Tensors] = [{}]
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


def write_shard(folder: Path, name: str, number: int, count: int, tensors: Tensors) -> Path:
    path = folder / (f"{name}.safetensors" if count == 1 else f"{name}-{number:05d}-of-{count:05d}.safetensors")
    save_file(tensors, path, metadata={"format": "pt"})
    return path


def write_index(folder: Path, name: str, contents: Contents | None = None) -> None:
    """`contents` is for files that lie elsewhere."""
    if not contents:
        contents = {key: (file.name, file.stat().st_size) for key, file in TensorFiles(folder, name).files.items()}
    size = sum(size for _, size in set(contents.values()))
    index = {"metadata": {"total_size": size}, "weight_map": {key: file for key, (file, _) in contents.items()}}
    write_json(folder / f"{name}.safetensors.index.json", index)


class TensorFiles(LazyDict):
    def __init__(self, folder: Path, name: str) -> None:
        paths = sorted([*folder.glob(f"{name}.safetensors"), *folder.glob(f"{name}-*-of-*.safetensors")])
        # Read and not mapped, because a mapping of the whole file would count against a memory limit.
        opened = {path: safe_open(path, "pt", backend="pread") for path in paths}
        self.files = files = {key: path for path in paths for key in opened[path].keys()}  # noqa: SIM118
        self.slices = {key: opened[path].get_slice(key) for key, path in files.items()}
        self.shapes = {key: tuple(view.get_shape()) for key, view in self.slices.items()}
        # A copy, for torch's own alignment: kernels may round differently on another.
        super().__init__(files, lambda key: opened[files[key]].get_tensor(key).clone())


def read_like(like: Tensor, stored: StateDict, key: str) -> Any:
    """The stored value. If it has the shape of a sharded `like`, it is sharded so too, and no more of it is read."""
    if not is_sharded(like):
        return stored[key]
    files = getattr(stored, "tensors", stored)  # A part's state has its files under that name.
    if isinstance(files, TensorFiles) and files.shapes.get(key) == like.shape:
        whole = files.slices[key]
    elif getattr(whole := stored[key], "shape", None) != like.shape:
        return whole
    result = like.detach().clone()
    if rows := len(local(like)):  # The last ranks may have none.
        start = shard_group(like).rank() * shard_height(like)
        local(result).copy_(whole[start : start + rows])
    return result


def with_new_ids(stored: StateDict, rows: Mapping[str, tuple[int, int]]) -> StateDict:
    """What was stored for a smaller vocabulary. `rows` has the old and new number of rows, by parameter.

    A weight's new rows are the mean of its others, which keeps the new logits ordinary. Those of its state are zero.
    """

    def read(key: str) -> Any:
        name, _, of_state = key.partition("/")
        value = stored[key]
        old, new = rows.get(name, (None, 0))
        if not isinstance(value, Tensor) or value.shape[:1] != (old,):
            return value
        row = torch.zeros_like(value[0]) if of_state else value.mean(0)
        return torch.cat([value, row.expand(new - len(value), *row.shape)])

    return LazyDict(stored, read) if rows else stored
