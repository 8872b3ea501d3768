"""Tensors of which a rank holds only some rows. FSDP2 cuts each parameter along its first dimension."""

from typing import Any, NamedTuple

import torch.distributed as dist
from torch import Tensor, nn


class Share(NamedTuple):
    """A rank's place in its shard group."""

    place: int = 0
    ranks: int = 1

    def height(self, rows: int) -> int:
        """The rows of a full shard. The last ranks may get fewer, or none."""
        return -(-rows // self.ranks)

    def rows(self, rows: int) -> slice:
        return slice(min(self.place * self.height(rows), rows), min((self.place + 1) * self.height(rows), rows))


def is_sharded(thing: Any) -> bool:
    """Of a tensor or a model. It asks for no DTensor class, whose import would slow down every launch."""
    if isinstance(thing, nn.Module):
        return any(map(is_sharded, thing.parameters()))
    return isinstance(thing, Tensor) and hasattr(thing, "device_mesh")


def local(tensor: Any) -> Tensor:
    """This rank's rows, as a plain tensor that shares their memory."""
    return tensor.detach().to_local() if is_sharded(tensor) else tensor


def share_of(tensor: Any) -> Share:
    if not is_sharded(tensor):
        return Share()
    mesh = tensor.device_mesh  # (ranks in a group,), or (groups, ranks in a group)
    return Share(mesh.get_local_rank(mesh.ndim - 1), mesh.shape[-1])


def own_rows(tensor: Tensor) -> slice:
    return share_of(tensor).rows(len(tensor))


def sharded_like(parameter: Tensor, rows: Tensor) -> Tensor:
    """A tensor in the parameter's layout, of which `rows` are this rank's."""
    result = parameter.detach().clone()
    local(result).copy_(rows)
    return result


def group_of(tensor: Any) -> dist.ProcessGroup:
    return tensor.device_mesh.get_group(tensor.device_mesh.ndim - 1)


def over_all_shards(norms: Tensor, like: Tensor) -> Tensor:
    """From norms of this rank's rows to those of the whole tensors, which are sharded as `like` is."""
    if not is_sharded(like):
        return norms
    squares = norms.square()
    dist.all_reduce(squares, group=group_of(like))
    return squares.sqrt()


def padded(rows: Tensor, height: int) -> Tensor:
    """Collectives want every rank's part to be of one size."""
    if len(rows) == height:
        return rows
    result = rows.new_zeros(height, *rows.shape[1:])
    result[: len(rows)] = rows
    return result
