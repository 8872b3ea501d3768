"""Named tensors on disk: NAME.safetensors, or numbered shards with an index, as transformers lays them out."""

from collections.abc import Iterator, Mapping
from pathlib import Path

from safetensors import safe_open
from safetensors.torch import save_file
from torch import Tensor

from codsworth.files import write_json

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
        stem = name if len(shards) == 1 else f"{name}-{number:05d}-of-{len(shards):05d}"
        save_file(shard, folder / f"{stem}.safetensors", metadata={"format": "pt"})
    if len(shards) > 1:
        write_index(folder, name)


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

    def __iter__(self) -> Iterator[str]:
        return iter(self.files)

    def __len__(self) -> int:
        return len(self.files)
