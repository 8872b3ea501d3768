"""Muon for sharded weights. Momentum works row by row, but orthogonalising needs the whole matrix.

So in each round every rank receives one stack from the ranks of its shard group, orthogonalises it, and returns to each
rank of the job its rows. No matrix is done twice, however many replicas there are.
"""

from collections.abc import Iterable, Iterator

import torch
import torch.distributed as dist
from torch import Tensor

from codsworth.model.shards import local, padded, shard_group, shard_height
from codsworth.training.muon import Muon, Stack, Transfer


class ShardedMuon(Muon):
    def _local(self, tensors: Iterable[Tensor]) -> list[Tensor]:
        return list(map(local, tensors))

    def _send(self, stacks: list[Stack]) -> Transfer:
        shards = shard_group(stacks[0][0]).size()
        like = local(stacks[0][0])
        ranks = range(self.world_size)
        first = self.rank - self.rank % shards
        group = range(first, first + shards)
        # A piece is one rank's rows of a whole stack. Rank r owns stacks[r]; the last round may have too few.
        shapes = [(len(stack), shard_height(stack[0]), *stack[0].shape[1:]) for stack in stacks]
        sizes = [torch.Size(shape).numel() for shape in shapes] + [0] * (self.world_size - len(stacks))
        own_size = sizes[self.rank]

        outgoing = [like.new_empty(0, dtype=self.dtype)]
        for owner, stack in enumerate(stacks):
            directions = self._directions(stack)  # Every replica keeps its momentum up, and only the owner's sends.
            if owner in group:
                outgoing += [padded(rows, shapes[owner][1]).flatten().to(self.dtype) for rows in directions]
        pieces = like.new_empty(shards * own_size, dtype=self.dtype)
        receive = [own_size * (rank in group) for rank in ranks]
        send = [sizes[r] * (r in group) for r in ranks]
        dist.all_to_all_single(pieces, torch.cat(outgoing), receive, send)
        del outgoing

        if own_size:
            by_matrix = pieces.view(shards, *shapes[self.rank]).transpose(0, 1)  # (S, ranks, height, ...)
            laid_out = by_matrix.clone(memory_format=torch.contiguous_format)
            whole = laid_out.flatten(1, 2)[:, : len(stacks[self.rank][0])]  # without the last rank's padding
            whole.copy_(self._orthogonalize(stacks[self.rank], whole).reshape(whole.shape))
            by_matrix.copy_(laid_out)
        updates = like.new_empty(sum(sizes), dtype=self.dtype)
        for_all_replicas = pieces.repeat(self.world_size // shards)
        work = dist.all_to_all_single(updates, for_all_replicas, sizes, [own_size] * self.world_size, async_op=True)
        return Transfer(stacks, [part.view(shape) for part, shape in zip(updates.split(sizes), shapes)], [work])

    def _receive(self, transfer: Transfer) -> None:
        transfer.works[0].wait()
        for stack, update in zip(transfer.stacks, transfer.updates):
            self._apply(stack, update[:, : len(local(stack[0]))])

    def owns(self, matrix: Tensor) -> bool:
        """Every rank keeps its rows of every momentum."""
        return True

    def whole_state(self) -> Iterator[tuple[Tensor, dict[str, Tensor]]]:
        return ((matrix, {"momentum": self._momentum_buffer(matrix)}) for stack in self.stacks for matrix in stack)
