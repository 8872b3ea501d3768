"""Muon: momentum, with each matrix's update replaced by the nearest orthogonal one. One class for one rank or many."""

from collections import defaultdict
from collections.abc import Iterator
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from codsworth.cluster.world import World

ITERATIONS = 5
A, B, C = 3.4445, -4.7750, 2.0315  # Keller Jordan's quintic, which trades exact convergence for a steep start
MOST_MATRICES, MOST_ELEMENTS = 8, 1 << 23  # in one stack


def orthogonalize(x: Tensor) -> Tensor:
    """Newton-Schulz on a stack of matrices: pushes every singular value towards 1."""
    tall = x.shape[1] > x.shape[2]
    x = x / (torch.linalg.vector_norm(x, dim=(1, 2), keepdim=True) + 1e-7)
    x = x.mT if tall else x
    gram = x @ x.mT
    if x.dtype == torch.float32 and ITERATIONS <= 6 and x.shape[2] >= 2 * x.shape[1]:
        # The same product, iterated on the small Gram matrix and applied once. Too ill-conditioned for bf16,
        # or for many more iterations.
        product = factor = _factor(gram)
        for _ in range(ITERATIONS - 1):
            gram = factor @ gram @ factor
            factor = _factor(gram)
            product = factor @ product
        return x.mT @ product.mT if tall else product @ x
    for iteration in range(ITERATIONS):
        gram = x @ x.mT if iteration else gram
        x = torch.baddbmm(x, torch.baddbmm(gram, gram, gram, beta=B, alpha=C), x, beta=A)
    return x.mT.contiguous() if tall else x


def _factor(gram: Tensor) -> Tensor:
    factor = torch.baddbmm(gram, gram, gram, beta=B, alpha=C)
    factor.diagonal(dim1=1, dim2=2).add_(A)
    return factor


class Muon:
    """Matrices of one shape are stacked. Each stack has one owner, who alone keeps its momentum and orthogonalises it.

    The stacks don't depend on the world size, because a library may choose its kernel by their height.
    """

    def __init__(
        self, matrices: list[Any], lr: float, weight_decay: float, momentum: float, dtype: torch.dtype, world: World
    ) -> None:
        self.param_groups: list[dict[str, Any]] = [{"params": matrices, "lr": lr}]
        self.state: dict[Tensor, dict[str, Tensor]] = defaultdict(dict)
        self.momentum, self.weight_decay, self.dtype = momentum, weight_decay, dtype
        self.rank, self.world_size = world.rank, world.world_size
        by_shape = defaultdict(list)
        for matrix in matrices:
            by_shape[matrix.shape].append(matrix)
        self.stacks: list[list[Tensor]] = []
        # In order of cost, so that the stacks which ranks work on side by side take equally long.
        for shape in sorted(by_shape, key=lambda shape: (shape.numel() * min(shape), shape)):
            height, alike = max(1, min(MOST_MATRICES, MOST_ELEMENTS // shape.numel())), by_shape[shape]
            self.stacks += [alike[start : start + height] for start in range(0, len(alike), height)]
        self._own = {matrix for stack in self.stacks[self.rank :: self.world_size] for matrix in stack}

    @torch.no_grad()
    def step(self) -> None:
        lr = self.param_groups[0]["lr"]
        for start in range(0, len(self.stacks), self.world_size):
            stacks = self.stacks[start : start + self.world_size]  # one for each rank
            updates = [
                self._update(stack)
                if owner == self.rank
                else stack[0].new_empty(len(stack), *stack[0].shape, dtype=self.dtype)
                for owner, stack in enumerate(stacks)
            ]
            if self.world_size > 1:
                for transfer in [dist.broadcast(update, owner, async_op=True) for owner, update in enumerate(updates)]:
                    transfer.wait()
            for stack, update in zip(stacks, updates):
                rows, columns = stack[0].shape
                torch._foreach_mul_(stack, 1 - lr * self.weight_decay)
                torch._foreach_add_(stack, update.float().unbind(), alpha=-lr * max(1, rows / columns) ** 0.5)

    def _update(self, stack: list[Any]) -> Tensor:
        grads, momenta = [matrix.grad for matrix in stack], [self._momentum(matrix) for matrix in stack]
        torch._foreach_lerp_(momenta, grads, 1 - self.momentum)
        nesterov = torch._foreach_lerp(grads, momenta, self.momentum)
        return orthogonalize(torch.stack(nesterov).to(self.dtype))

    def _momentum(self, matrix: Tensor) -> Tensor:
        if not self.state[matrix]:
            self.state[matrix]["momentum"] = torch.zeros_like(matrix)
        return self.state[matrix]["momentum"]

    def owns(self, matrix: Tensor) -> bool:
        return matrix in self._own

    def whole_state(self) -> Iterator[tuple[Tensor, dict[str, Tensor]]]:
        """Every matrix's state in turn, wherever it is kept. Every rank must go through this."""
        for index, stack in enumerate(self.stacks):
            for matrix in stack:
                momentum = self._momentum(matrix) if self.owns(matrix) else torch.empty_like(matrix)
                if self.world_size > 1:
                    dist.broadcast(momentum, index % self.world_size)
                yield matrix, {"momentum": momentum}

    def memory(self) -> tuple[int, int, int]:
        """Bytes of state on the fullest rank, of state in all, and of scratch."""
        sizes = [sum(matrix.nbytes for matrix in stack) for stack in self.stacks]
        fullest = max(sum(sizes[rank :: self.world_size]) for rank in range(self.world_size))
        return fullest, sum(sizes), max(sizes, default=0) * (6 + min(self.world_size, len(sizes)))
