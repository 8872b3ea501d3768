"""Cross-entropy without the full logits tensor, which at these sizes would be most of the memory.

The loss is always a sum over real targets. The caller divides by their count in the global batch, so neither padding
nor the way a batch is split can bias it.
"""

from collections.abc import Callable, Iterator
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

IGNORE = -100


class Objective(nn.Module):
    """A model with its loss, as one module for DDP to wrap."""

    def __init__(self, model: Any, chunk: int, chunked: bool | None = None) -> None:
        super().__init__()
        self.model, self.chunk = model, chunk
        self.chunked = has_plain_head(model) if chunked is None else chunked
        self.logit_gradient: Callable[[Tensor, Tensor], tuple[Tensor, Tensor]] = logit_gradient
        self._logits: Tensor | None = None

    def forward(
        self,
        inputs: Tensor,
        targets: Tensor,
        positions: Tensor | None = None,
        mask: Tensor | None = None,
        scale: float | None = None,
    ) -> Tensor:
        """The summed loss.

        `scale` is a promise to backpropagate exactly `loss * scale`. The head's gradient is then added straight to its
        .grad, since a copy of it would be the largest tensor of the step.
        """
        if not self.chunked:
            logits = self.model(inputs, positions, mask).flatten(0, 1).float()
            return F.cross_entropy(logits, targets.flatten(), ignore_index=IGNORE, reduction="sum")
        hidden = self.model.hidden(inputs, positions, mask).flatten(0, 1)
        return _ChunkedLoss.apply(hidden, self.model.lm_head.weight, targets.flatten(), scale, self)

    def logits_buffer(self, tokens: int, head: Tensor) -> Tensor:
        """On CPU it is kept between calls, because the system zeroes every page of a fresh one."""
        kept = self._logits
        if kept is None or len(kept) < tokens or kept.dtype != head.dtype:
            kept = self._logits = None  # The old one goes first.
            kept = head.new_empty(tokens, len(head))
        self._logits = kept if head.device.type == "cpu" else None
        return kept

    @torch.no_grad()
    def score(
        self, inputs: Tensor, at: Tensor, targets: Tensor, positions: Tensor | None = None, mask: Tensor | None = None
    ) -> tuple[Tensor, Tensor]:
        """Each target's log-probability, and whether it is the top prediction. `at` indexes the flattened inputs."""
        self._logits = None  # Scoring takes its place in the memory plan.
        if self.chunked:
            hidden = self.model.hidden(inputs, positions, mask).flatten(0, 1)
            pieces: Iterator[Tensor] = (self.model.lm_head(hidden[index]) for index in at.split(self.chunk))
        else:
            logits = self.model(inputs, positions, mask).flatten(0, 1)
            pieces = (logits[index] for index in at.split(self.chunk))
        log_probs, greedy = [], []
        for wanted in targets.split(self.chunk):
            piece = next(pieces).float()
            torch.log_softmax(piece, -1, out=piece)
            log_probs.append(piece.gather(1, wanted[:, None])[:, 0])
            greedy.append(log_probs[-1] == piece.amax(-1))
            del piece
        return torch.cat(log_probs), torch.cat(greedy)


@torch.no_grad()
def has_plain_head(model: Any) -> bool:
    """Whether the logits are exactly the hidden states times the head, with no scale, cap, bias or further layer."""
    head = model.lm_head
    if type(head) is not nn.Linear or head.bias is not None:
        return False
    ids, training = torch.arange(4, device=head.weight.device)[None], model.training
    # A cap barely shows on small logits, so make them large.
    hook = head.register_forward_hook(lambda _module, _inputs, logits: logits * 1024)
    try:
        return torch.allclose(model.eval()(ids), F.linear(model.hidden(ids), head.weight) * 1024, atol=1e-2, rtol=1e-4)
    finally:
        hook.remove()
        model.train(training)


def logit_gradient(logits: Tensor, targets: Tensor) -> tuple[Tensor, Tensor]:
    """(N, V) and (N, 1) -> each loss, and its gradient. In fp32 this overwrites the logits and allocates nothing."""
    values = logits.float()
    # The loss is taken relative to the likeliest id, whose probability cannot underflow. That spares a second exp.
    gap = values.amax(-1, keepdim=True) - values.gather(1, targets)
    chances = torch.softmax(values, -1, out=values)
    losses = gap - chances.amax(-1, keepdim=True).log()
    return losses, chances.scatter_add_(1, targets, torch.full_like(losses, -1)).to(logits.dtype)


def fusable_logit_gradient(logits: Tensor, targets: Tensor) -> tuple[Tensor, Tensor]:
    """The same, written so that the compiler makes one kernel of it and no fp32 copy."""
    log_probs = logits.float().log_softmax(-1)
    is_target = torch.arange(logits.shape[1], device=logits.device) == targets
    return -log_probs.gather(1, targets), (log_probs.exp() - is_target.float()).to(logits.dtype)


class _ChunkedLoss(torch.autograd.Function):
    """Makes both gradients in the forward pass, while each chunk's logits exist, so that nothing is recomputed."""

    @staticmethod
    def forward(
        ctx: Any, hidden: Tensor, weight: Tensor, targets: Tensor, scale: float | None, owner: Objective
    ) -> Tensor:
        device = hidden.device.type
        dtype = torch.get_autocast_dtype(device) if torch.is_autocast_enabled(device) else weight.dtype
        real, targets = (targets != IGNORE)[:, None], targets.clamp(min=0)[:, None]
        grad_hidden, total = torch.empty_like(hidden), hidden.new_zeros((), dtype=torch.float32)
        direct = scale is not None and weight.grad is not None
        grad_weight: Any = weight.grad if direct else torch.zeros_like(weight)
        factor: Any = scale if direct else 1
        with torch.autocast(device, enabled=False):
            head = weight.to(dtype)
            buffer = owner.logits_buffer(min(owner.chunk, len(hidden)), head)
            for start in range(0, len(hidden), owner.chunk):
                rows = slice(start, start + owner.chunk)
                states = (hidden[rows] * real[rows]).to(dtype)  # A zero row adds nothing to the head's gradient.
                losses, grad = owner.logit_gradient(torch.mm(states, head.T, out=buffer[: len(states)]), targets[rows])
                total += (losses * real[rows]).sum()
                grad_hidden[rows] = (grad @ head) * real[rows]
                if dtype == weight.dtype:
                    grad_weight.addmm_(grad.T, states, alpha=factor)
                else:
                    grad_weight.add_(grad.T @ states, alpha=factor)
                del grad  # before the next chunk makes its own
        ctx.gradients, ctx.promised = (grad_hidden, None if direct else grad_weight), scale
        return total

    @staticmethod
    def backward(ctx: Any, scale: Tensor) -> tuple[Tensor | None, ...]:
        grad_hidden, grad_weight = ctx.gradients
        del ctx.gradients  # Autograd adds into a gradient in place only if nothing else refers to it.
        if grad_weight is None:
            torch._assert_async(scale == ctx.promised, "Objective was promised another scale for this loss.")
        else:
            grad_weight.mul_(scale)
        return grad_hidden.mul_(scale), grad_weight, None, None, None
