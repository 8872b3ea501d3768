"""Tensors of which a rank holds only a shard. FSDP2 cuts each parameter along its first dimension."""

from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn


def is_sharded(thing: Any) -> bool:
    """Of a tensor or a model. It asks for no DTensor class, whose import would slow down every launch."""
    if isinstance(thing, nn.Module):
        return any(map(is_sharded, thing.parameters()))
    return isinstance(thing, Tensor) and hasattr(thing, "device_mesh")


def local(tensor: Any) -> Tensor:
    """This rank's shard, as a plain tensor that shares its memory."""
    return tensor.detach().to_local() if is_sharded(tensor) else tensor


def shard_group(tensor: Any) -> dist.ProcessGroup:
    """The ranks that split one copy. The mesh is (ranks in a group,), or (groups, ranks in a group)."""
    return tensor.device_mesh.get_group(tensor.device_mesh.ndim - 1)


def shard_height(tensor: Tensor) -> int:
    """The rows of a full shard. The last ranks may get fewer, or none."""
    return -(-len(tensor) // shard_group(tensor).size())


def full_norm(norms: Tensor, like: Tensor) -> Tensor:
    """From norms of this rank's shards to those of the whole tensors, which are sharded as `like` is."""
    if not is_sharded(like):
        return norms
    squares = norms.square()
    dist.all_reduce(squares, group=shard_group(like))
    return squares.sqrt()


def padded(rows: Tensor, height: int) -> Tensor:
    """Collectives want every rank's part to be of one size."""
    return rows if len(rows) == height else torch.cat([rows, rows.new_zeros(height - len(rows), *rows.shape[1:])])
