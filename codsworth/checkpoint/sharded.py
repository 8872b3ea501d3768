"""Saving a sharded run. Tensors are put together a block at a time, each block on another rank, which writes it.

The result is the same kind of folder as an unsharded run's, with one file for each block. torch's distributed
checkpoint would leave each rank's rows in files of its own, which transformers cannot load until they are merged.
"""

import re
from collections import ChainMap, defaultdict
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import NamedTuple

import torch.distributed as dist
from torch import Tensor

from codsworth.checkpoint import checkpoints
from codsworth.distributed.world import World
from codsworth.files import mkdir_shared
from codsworth.model.creation import LoadedModel
from codsworth.model.shards import is_sharded, local, padded, shard_group, shard_height
from codsworth.model.storage import WEIGHTS, as_on_disk, check_finite
from codsworth.model.tensor_files import Contents, Tensors, write_index, write_shard


class File(NamedTuple):
    part: str
    number: int
    of: int
    tensors: Tensors  # whole, on the host


class ShardWriter:
    _failure: Exception | None = None

    def __init__(self, loaded: LoadedModel, world: World) -> None:
        self._loaded = loaded
        self._world = world
        blocks = set(loaded.model.get_blocks())
        names = [name for name, module in loaded.module.named_modules() if module in blocks]
        self._block = re.compile("|".join(re.escape(f"{name}.") for name in names))
        self._group = dist.new_group(backend="gloo", timeout=world.timeout)  # for the writing threads alone
        self._checksums: dict[str, str] = {}
        self._weights: Contents = {}

    def own_files(self, parts: Mapping[str, Tensors]) -> Iterator[File]:
        """Those that this rank is to write. Every rank must go through this, and may write one before the next."""
        files = []
        for part, tensors in parts.items():
            # Whole blocks, because transformers merges some of a block's tensors as it writes them.
            units: dict[str, Tensors] = defaultdict(dict)
            for name, tensor in tensors.items():
                block = self._block.match(name)
                units[block[0] if block else name.partition("/")[0].rpartition(".")[0]][name] = tensor
            files += [File(part, number, len(units), unit) for number, unit in enumerate(units.values(), 1)]
        files.sort(key=lambda file: -sum(tensor.numel() for tensor in file.tensors.values()))  # for even rounds
        for first in range(0, len(files), self._world.world_size):
            own = None
            for writer, file in enumerate(files[first : first + self._world.world_size]):
                whole = {name: self._gather(tensor, writer) for name, tensor in file.tensors.items()}
                own = file._replace(tensors=whole) if writer == self._world.rank else own
            if own:
                yield own

    def write(self, folder: Path, file: File, step: int) -> None:
        """A failure waits for `finish`, since the other ranks will."""
        try:
            tensors = file.tensors
            if file.part == WEIGHTS:
                check_finite(self._loaded, tensors, step)
                tensors = as_on_disk(self._loaded, tensors)
            mkdir_shared(folder)
            path = write_shard(folder, file.part, file.number, file.of, tensors)
            self._checksums[path.name] = checkpoints.seal(path)
            if file.part == WEIGHTS:
                self._weights |= dict.fromkeys(tensors, (path.name, path.stat().st_size))
        except Exception as error:
            self._failure = self._failure or error
        file.tensors.clear()

    def finish(self, folder: Path) -> dict[str, str]:
        """Once all ranks have written theirs: every file's checksum. Rank 0 raises what went wrong on any."""
        own = (self._checksums, self._weights, self._failure)
        self._checksums = {}
        self._failure = None
        reports = [own] * self._world.world_size
        dist.gather_object(own, reports if self._world.is_main else None, 0, self._group)
        checksums, weights, failures = zip(*reports)
        if self._world.is_main:
            for failure in filter(None, failures):
                raise failure
            write_index(folder, WEIGHTS, dict(sorted(ChainMap(*weights).items())))
        return dict(ChainMap(*checksums))

    def _gather(self, tensor: Tensor, writer: int) -> Tensor:
        """A copy on the writer's host. On other ranks the result means nothing."""
        mine = writer == self._world.rank
        if not is_sharded(tensor):
            return tensor.detach().to("cpu", copy=True).contiguous() if mine else tensor
        group = shard_group(tensor)
        if writer // group.size() != self._world.rank // group.size():  # The writer's own group has all the rows.
            return tensor
        rows = padded(local(tensor), shard_height(tensor))
        whole = rows.new_empty(group.size(), *rows.shape)
        dist.all_gather(list(whole), rows, group)  # For its first plain gather, NCCL would take gigabytes of buffers.
        return whole.flatten(0, 1)[: len(tensor)].cpu() if mine else tensor
