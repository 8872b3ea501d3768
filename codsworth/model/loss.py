"""Cross-entropy without the full logits tensor, which at these sizes would be most of the memory.

The forward pass stops at the hidden states. The backward pass then takes them a chunk at a time: it makes that chunk's
logits, turns them into their gradient, and passes that on to the head and the hidden states before the next chunk.

The loss is always a sum over real targets. The caller divides by their count in the global batch, so neither padding
nor the way a batch is split can bias it. Shapes: B rows, T tokens, N tokens of a chunk, D width, V vocabulary.
"""

from collections.abc import Callable, Iterator
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.autograd.function import FunctionCtx

from codsworth.model.checks import has_plain_head
from codsworth.model.interface import LanguageModel
from codsworth.model.logits import logit_gradient, target_losses

IGNORE = -100  # the target of a position that is padding


class Outputs(NamedTuple):
    last: Tensor  # hidden states (B, T, D), or logits (B, T, V) if the loss is not chunked
    extra_loss: Tensor | None  # summed over the real targets


class ModelWithLoss(nn.Module):
    """A model with its loss, as one module for DDP or FSDP to wrap."""

    def __init__(self, model: LanguageModel, dtype: torch.dtype = torch.float32, chunk: int = 256) -> None:
        super().__init__()
        self.model, self.dtype, self.chunk = model, dtype, chunk
        self.chunked = has_plain_head(model)
        self._has_extra_loss = type(model).extra_loss is not LanguageModel.extra_loss
        # parallelize() swaps these for compiled ones on a GPU.
        self.logit_gradient: Callable[[Tensor, Tensor, Tensor | None], tuple[Tensor, Tensor]] = logit_gradient
        self.target_losses: Callable[[Tensor, Tensor], Tensor] = target_losses
        self._logits: Tensor | None = None

    def forward(self, inputs: Tensor, targets: Tensor, *layout: Tensor) -> Outputs:
        """Computes no gradient, and changes none."""
        last, real = self._last(inputs, *layout), targets != IGNORE
        # A row of filler counts for nothing below. It passes for real here, so that no mean divides by zero.
        extra = self.model.extra_loss(real | ~real.any(1, keepdim=True)) if self._has_extra_loss else None
        summed_extra = None if extra is None else (extra * real.sum(1)).sum()
        return Outputs(_Reach.apply(last, *self.model.parameters()), summed_extra)

    def backward(self, outputs: Outputs, targets: Tensor, scale: float) -> Tensor:
        """Add `scale` times the gradient of the summed losses to every .grad. Returns the summed cross-entropy."""
        last, targets = outputs.last.flatten(0, 1), targets.flatten()
        if self.chunked:
            loss, grad_hidden = self.backward_through_head(last.detach(), targets, scale)
            roots, grads = [last], [grad_hidden]
        else:
            loss = F.cross_entropy(last.float(), targets, ignore_index=IGNORE, reduction="sum")
            roots, grads = [loss], [torch.full_like(loss, scale)]
        if outputs.extra_loss is not None:
            roots.append(outputs.extra_loss)
            grads.append(torch.full_like(outputs.extra_loss, scale))
        torch.autograd.backward(roots, grads)
        return loss.detach()

    @torch.no_grad()
    def backward_through_head(self, hidden: Tensor, targets: Tensor, scale: float) -> tuple[Tensor, Tensor]:
        """(B*T, D) and (B*T,) -> the summed loss, and the scaled gradient of the hidden states."""
        weight = self._head.weight  # (V, D)
        if weight.grad is None:
            weight.grad = torch.zeros_like(weight)
        head = weight.to(self.dtype)
        real, targets = (targets != IGNORE)[:, None], targets.clamp(min=0)[:, None]
        # fp16 has so little range that the scale must go in before the logits' gradient is rounded to it.
        early_scale = None
        if self.dtype == torch.float16:
            early_scale, scale = hidden.new_full((), scale, dtype=torch.float32), 1.0

        total, grad_hidden = hidden.new_zeros((), dtype=torch.float32), torch.empty_like(hidden)
        buffer = self._logits_buffer(min(self.chunk, len(hidden)), head)
        for start in range(0, len(hidden), self.chunk):
            rows = slice(start, start + self.chunk)
            states = (hidden[rows] * real[rows]).to(self.dtype)  # (N, D); a zero row adds nothing to the head
            logits = torch.mm(states, head.T, out=buffer[: len(states)])  # (N, V)
            losses, grad_logits = self.logit_gradient(logits, targets[rows], early_scale)
            total += (losses * real[rows]).sum()
            grad_hidden[rows] = (grad_logits @ head) * real[rows]
            # Straight into .grad, because a copy of the head's gradient would be the largest tensor of the step.
            _add_product(weight.grad, grad_logits.T, states, scale)
            del grad_logits  # before the next chunk makes its own
        return total, grad_hidden.mul_(scale)

    @torch.no_grad()
    def row_losses(self, inputs: Tensor, targets: Tensor, *layout: Tensor) -> Tensor:
        """(B,): each row's summed cross-entropy. Every shape follows from the inputs', so nothing waits on a count."""
        pieces = self._logits_in_chunks(self._last(inputs, *layout).flatten(0, 1))
        losses = [self.target_losses(next(pieces), one) for one in targets.clamp(min=0).flatten().split(self.chunk)]
        return torch.cat(losses).view(targets.shape).masked_fill(targets == IGNORE, 0).sum(1)

    @torch.no_grad()
    def score(self, inputs: Tensor, at: Tensor, targets: Tensor, *layout: Tensor) -> tuple[Tensor, Tensor]:
        """Each target's log-probability, and whether it is the top prediction. `at` indexes the flattened inputs."""
        pieces = self._logits_in_chunks(self._last(inputs, *layout).flatten(0, 1)[at])
        log_probs, greedy = [], []
        for wanted in targets.split(self.chunk):
            piece = next(pieces).float()
            torch.log_softmax(piece, -1, out=piece)
            log_probs.append(piece.gather(1, wanted[:, None])[:, 0])
            greedy.append(log_probs[-1] == piece.amax(-1))
            del piece
        return torch.cat(log_probs), torch.cat(greedy)

    @property
    def _head(self) -> nn.Linear:
        head = self.model.get_head()
        assert head is not None, "only a model with a plain head is chunked"
        return head

    def _last(self, inputs: Tensor, *layout: Tensor) -> Tensor:
        return self.model.hidden(inputs, *layout) if self.chunked else self.model(inputs, *layout)

    def _logits_in_chunks(self, last: Tensor) -> Iterator[Tensor]:
        self._logits = None  # Scoring takes its place in the memory plan.
        return (self._head(chunk) if self.chunked else chunk for chunk in last.split(self.chunk))

    def _logits_buffer(self, tokens: int, head: Tensor) -> Tensor:
        """On CPU it is kept between calls, because the system zeroes every page of a fresh one."""
        kept = self._logits
        if kept is None or not tokens <= len(kept) <= self.chunk:
            kept = self._logits = None  # The old one goes first.
            kept = head.new_empty(tokens, len(head))
        self._logits = kept if head.device.type == "cpu" else None
        return kept


def _add_product(total: Tensor, left: Tensor, right: Tensor, scale: float) -> None:
    if left.dtype == total.dtype:
        total.addmm_(left, right, alpha=scale)
    elif total.is_cuda:  # Only CUDA can add a half-precision product to fp32 without rounding and storing it first.
        torch.addmm(total, left, right, alpha=scale, out_dtype=total.dtype, out=total)
    else:
        total.add_(left @ right, alpha=scale)


class _Reach(torch.autograd.Function):
    """Passes a tensor through, and lets the backward pass reach the given parameters with no gradient.

    DDP reduces a gradient only when autograd has reached its parameter, and waits for all of them. Autograd would
    never reach the head, nor an expert that no token chose.
    """

    @staticmethod
    def forward(ctx: FunctionCtx, tensor: Tensor, *parameters: Tensor) -> Tensor:
        return tensor

    @staticmethod
    def backward(ctx: FunctionCtx, grad: Tensor) -> tuple[Tensor | None, ...]:
        return grad, *[None] * (len(ctx.needs_input_grad) - 1)  # type: ignore[attr-defined]
