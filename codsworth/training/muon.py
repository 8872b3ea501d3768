"""Muon: momentum, with each matrix's update replaced by the nearest orthogonal one. One class for one rank or many.

A gradient's few largest singular directions dwarf the rest, so plain momentum learns little else. Setting every
singular value to about 1 moves all directions equally far.
"""

from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import NamedTuple

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import Tensor

ITERATIONS = 5
A, B, C = 3.4445, -4.7750, 2.0315  # Keller Jordan's quintic, which trades exact convergence for a steep start
COLD_START = 0.14  # A momentum that warms up begins this fraction lower.
MOST_MATRICES, MOST_ELEMENTS = 8, 1 << 23  # in one stack
Stack = list[Tensor]  # parameters of one shape, which are orthogonalised in one batched matmul


def orthogonalize(x: Tensor) -> Tensor:
    """Newton-Schulz on a stack of matrices (S, rows, columns): pushes every singular value towards 1.

    Each iteration applies A*s + B*s^3 + C*s^5 to every singular value s, by matmuls alone.
    """
    tall = x.shape[1] > x.shape[2]
    x = x / (torch.linalg.vector_norm(x, dim=(1, 2), keepdim=True) + 1e-7)  # No singular value is now above 1.
    x = x.mT if tall else x  # so that the Gram matrix has the shorter side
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
        higher_terms = torch.baddbmm(gram, gram, gram, beta=B, alpha=C)  # B*G + C*G^2
        x = torch.baddbmm(x, higher_terms, x, beta=A)  # A*X + (B*G + C*G^2) X
    return x.mT.contiguous() if tall else x


def orthogonalize_evenly(x: Tensor) -> Tensor:
    """Gives every neuron an equal say in the update, and an equal part of it, as NorMuon does, but with no state."""
    x = orthogonalize(F.normalize(F.normalize(x, dim=2), dim=1))
    lengths = torch.linalg.vector_norm(x, dim=2 if x.shape[1] >= x.shape[2] else 1, keepdim=True)
    return x * (lengths.square().mean((1, 2), keepdim=True).sqrt() / (lengths + 1e-7))


def _factor(gram: Tensor) -> Tensor:
    """A + B*G + C*G^2."""
    factor = torch.baddbmm(gram, gram, gram, beta=B, alpha=C)
    factor.diagonal(dim1=1, dim2=2).add_(A)
    return factor


class Transfer(NamedTuple):
    stacks: list[Stack]
    updates: Iterable[Tensor]  # one for each stack, once the work is done
    works: list[dist.Work]


class Muon(torch.optim.Optimizer):
    """Matrices of one shape are stacked. Each stack has one owner, who alone keeps its momentum and orthogonalises it.

    The stacks don't depend on the world size, because a library may choose its kernel by their height. A parameter of
    three dimensions holds one matrix for each expert.
    """

    _local: Callable[..., list[Tensor]] = list  # This rank's part of each tensor, which here is all of it.

    def __init__(
        self,
        matrices: list[Tensor],
        lr: float,
        weight_decay: float,
        momentum: float,
        dtype: torch.dtype = torch.float32,
        rank: int = 0,
        world_size: int = 1,
        warmup: int = 0,
        balance: bool = False,
        head_sizes: Mapping[Tensor, int] | None = None,
    ) -> None:
        """The momentum rises over the first `warmup` steps, in which a gradient is soon out of date.

        A matrix in `head_sizes` counts as one matrix for each head, of that many rows.
        """
        super().__init__(matrices, {"lr": lr, "weight_decay": weight_decay, "momentum": momentum, "warm_steps": 0})
        self.dtype = dtype
        self.rank = rank
        self.world_size = world_size
        self.warmup = warmup
        self._method = orthogonalize_evenly if balance else orthogonalize
        self._rows = {matrix: (head_sizes or {}).get(matrix, matrix.shape[-2]) for matrix in matrices}
        by_shape = defaultdict(list)
        for matrix in matrices:
            by_shape[matrix.shape, self._rows[matrix]].append(matrix)
        self.stacks: list[Stack] = []
        # In order of cost, so that the stacks which ranks work on side by side take equally long.
        for shape, rows in sorted(by_shape, key=lambda kind: (kind[0].numel() * min(kind[1], kind[0][-1]), kind)):
            height = max(1, min(MOST_MATRICES, MOST_ELEMENTS // shape.numel()))
            alike = by_shape[shape, rows]
            self.stacks += [alike[start : start + height] for start in range(0, len(alike), height)]
        self._own = {matrix for stack in self.stacks[rank::world_size] for matrix in stack}

    @torch.no_grad()
    def step(self) -> None:  # type: ignore[override]
        (group,) = self.param_groups
        group["warm_steps"] = min(group["warm_steps"] + 1, self.warmup)
        cold = 1 - group["warm_steps"] / self.warmup if self.warmup else 0
        self._momentum = group["momentum"] * (1 - COLD_START * cold)
        if self.world_size == 1:
            for stack in self.stacks:
                self._apply(stack, self._update(stack))
            return
        # In each round every rank works on one stack. A round's updates travel while the next round is computed.
        in_flight = self._send(self.stacks[: self.world_size])
        for start in range(self.world_size, len(self.stacks), self.world_size):
            sent = self._send(self.stacks[start : start + self.world_size])
            self._receive(in_flight)
            in_flight = sent
        self._receive(in_flight)

    def _update(self, stack: Stack) -> Tensor:
        return self._orthogonalize(stack, torch.stack(self._directions(stack)).to(self.dtype))

    def _orthogonalize(self, stack: Stack, directions: Tensor) -> Tensor:
        return self._method(directions.reshape(-1, self._rows[stack[0]], directions.shape[-1]))

    def _directions(self, stack: Stack) -> list[Tensor]:
        """Fold the gradients into the momentum buffers, and look one step ahead (Nesterov)."""
        grads = self._local(matrix.grad for matrix in stack)
        means = self._local(map(self._momentum_buffer, stack))
        torch._foreach_lerp_(means, grads, 1 - self._momentum)
        return list(torch._foreach_lerp(grads, means, self._momentum))  # the mean after one more such gradient

    def _apply(self, stack: Stack, update: Tensor) -> None:
        lr = self.param_groups[0]["lr"]
        weight_decay = self.param_groups[0]["weight_decay"]
        rows = self._rows[stack[0]]
        columns = stack[0].shape[-1]
        # An orthogonal matrix that is tall has smaller entries. This gives each output the same change at any shape.
        size = lr * max(1, rows / columns) ** 0.5
        weights = self._local(stack)
        torch._foreach_mul_(weights, 1 - lr * weight_decay)
        torch._foreach_add_(weights, update.float().reshape(len(stack), *weights[0].shape).unbind(), alpha=-size)

    def _send(self, stacks: list[Stack]) -> Transfer:
        """An all-gather would pad every rank's part to the largest, also for ranks that own no stack."""
        updates = [stack[0].new_empty(len(stack) * stack[0].numel(), dtype=self.dtype) for stack in stacks]
        if self.rank < len(stacks):
            updates[self.rank].copy_(self._update(stacks[self.rank]).flatten())
        return Transfer(stacks, updates, [dist.broadcast(x, owner, async_op=True) for owner, x in enumerate(updates)])

    def _receive(self, transfer: Transfer) -> None:
        for stack, update, work in zip(*transfer):
            work.wait()  # On a GPU this holds up the stream, and not the host.
            self._apply(stack, update)

    def _momentum_buffer(self, matrix: Tensor) -> Tensor:
        if not self.state[matrix]:
            self.state[matrix]["momentum"] = torch.zeros_like(matrix)
        return self.state[matrix]["momentum"]

    def owns(self, matrix: Tensor) -> bool:
        return matrix in self._own

    def whole_state(self) -> Iterator[tuple[Tensor, dict[str, Tensor]]]:
        """On rank 0, every matrix's state in turn, wherever it is kept. Every rank must go through this."""
        for index, stack in enumerate(self.stacks):
            for matrix in stack:
                mean = self._momentum_buffer(matrix) if self.owns(matrix) else torch.empty_like(matrix)
                if self.world_size > 1:
                    dist.broadcast(mean, index % self.world_size)
                if self.rank == 0:
                    yield matrix, {"momentum": mean}

    def memory(self) -> tuple[int, ...]:
        """The fields of OptimizerMemory."""
        sizes = [sum(matrix.nbytes for matrix in stack) for stack in self.stacks]
        fullest = max(sum(sizes[rank :: self.world_size]) for rank in range(self.world_size))
        under_way = min(2 * self.world_size, len(sizes)) if self.world_size > 1 else 1  # two rounds' stacks
        return fullest, sum(sizes), max(sizes) * (6 + under_way), sum(sizes), max(sizes)
