"""Cross-entropy without the full logits tensor, which at these sizes would be most of the memory.

The forward pass stops at the hidden states. The backward pass then takes them a chunk at a time: it makes that chunk's
logits, turns them into their gradient, and passes that on to the head and the hidden states before the next chunk.

The loss is always a sum over real targets. The caller divides by their count in the global batch, so neither padding
nor the way a batch is split can bias it.

Shapes: B sequences, T tokens, N tokens of a chunk, D width, V vocabulary.
"""

from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.autograd.function import FunctionCtx

from codsworth.config.schema import ModelConfig
from codsworth.model.checks import has_plain_head
from codsworth.model.interface import LanguageModel

IGNORE_INDEX = -100  # the target of a position that is padding
CPU_CACHE_BYTES = 1 << 20


def auxiliary_loss(logits: Tensor, targets: Tensor, config: ModelConfig) -> Tensor | None:
    """Your own loss term goes here: fp32 logits (N, V) and targets (N,) -> a loss for each token (N,), or None.

    A z-loss is `1e-4 * logits.logsumexp(-1).square()`. Autograd finds its gradient, and padding is left out. It is
    logged as extra_loss, and is no part of `loss` or of validation. A term on activations is LanguageModel.extra_loss,
    and the log has the sum of the two.
    """
    return None


class Outputs(NamedTuple):
    last: Tensor  # hidden states (B, T, D), or logits (B, T, V) if the loss is not chunked
    extra_loss: Tensor | None  # the model's own, summed over the real targets


class ModelWithLoss(nn.Module):
    """A model with its loss, as one module for DDP or FSDP to wrap. Without a `config` it has no auxiliary loss."""

    def __init__(
        self,
        model: LanguageModel,
        dtype: torch.dtype = torch.float32,
        chunk: int = 256,
        config: ModelConfig | None = None,
    ) -> None:
        super().__init__()
        self.model = model
        self.dtype = dtype
        self.chunk = chunk
        self.config = config
        self.chunked = has_plain_head(model)  # Otherwise only the model knows how to make its logits.
        self.has_auxiliary_loss = config and auxiliary_loss(torch.zeros(1, 256), torch.tensor([0]), config) is not None
        self._has_extra_loss = model.extra_loss.__func__ is not LanguageModel.extra_loss  # type: ignore[attr-defined]
        self._head: tuple[Any] = (model.get_head(),)  # in a tuple, so that it is not registered under a second name
        # parallelize() swaps these for compiled ones on a GPU.
        self.cross_entropy = cross_entropy
        self.cross_entropy_grad = cross_entropy_grad
        self._logits: Tensor | None = None

    def forward(self, inputs: Tensor, targets: Tensor, *masking: Tensor) -> Outputs:
        """Computes no gradient, and changes none. `masking` is nothing, or the positions and mask of documents."""
        last = self._last(inputs, *masking)
        real = targets != IGNORE_INDEX
        # A sequence of padding counts for nothing below. It passes for real here, so that no mean divides by zero.
        extra = self.model.extra_loss(real | ~real.any(1, keepdim=True)) if self._has_extra_loss else None
        summed_extra = None if extra is None else (extra * real.sum(1)).sum()
        return Outputs(_MarkUsed.apply(last, *self.model.parameters()), summed_extra)

    def backward(self, outputs: Outputs, targets: Tensor, scale: float) -> Tensor:
        """Add `scale` times the gradient of the summed losses to each .grad. Returns (cross-entropy, all the rest)."""
        last = outputs.last.flatten(0, 1)
        targets = targets.flatten()
        if self.chunked:
            loss, extra, grad_hidden = self.backward_through_head(last.detach(), targets, scale)
            roots = [last]
            grads = [grad_hidden]
        else:
            logits = last.float()
            loss = F.cross_entropy(logits, targets, ignore_index=IGNORE_INDEX, reduction="sum")
            extra = self._auxiliary_loss(logits, targets) if self.has_auxiliary_loss else torch.zeros_like(loss)
            roots = [loss + extra]
            grads = [torch.full_like(loss, scale)]
            del logits
        if outputs.extra_loss is not None:
            extra = extra + outputs.extra_loss
            roots.append(outputs.extra_loss)
            grads.append(torch.full_like(outputs.extra_loss, scale))
        torch.autograd.backward(roots, grads)
        return torch.stack([loss, extra]).detach()

    @torch.no_grad()
    def backward_through_head(self, hidden: Tensor, targets: Tensor, scale: float) -> tuple[Tensor, Tensor, Tensor]:
        """(B*T, D) and (B*T,) -> the summed cross-entropy and auxiliary loss, and the hidden states' gradient."""
        weight = self._head[0].weight  # (V, D)
        if weight.grad is None:
            weight.grad = torch.zeros_like(weight)
        head = weight.to(self.dtype)
        real = (targets != IGNORE_INDEX)[:, None]
        ids = targets.clamp(min=0)[:, None]
        # fp16 has so little range that the scale must go in before the logits' gradient is rounded to it.
        early_scale = None
        if self.dtype == torch.float16:
            early_scale = hidden.new_full((), scale, dtype=torch.float32)
            scale = 1.0

        loss, extra = hidden.new_zeros(2, dtype=torch.float32)
        grad_hidden = torch.empty_like(hidden)
        buffer = self._logits_buffer(min(self.chunk, len(hidden)), head)
        for start in range(0, len(hidden), self.chunk):
            chunk = slice(start, start + self.chunk)
            states = (hidden[chunk] * real[chunk]).to(self.dtype)  # (N, D); zeros add nothing to the head's gradient
            logits = torch.mm(states, head.T, out=buffer[: len(states)])  # (N, V)
            grad_extra = None
            if self.has_auxiliary_loss:
                with torch.enable_grad():
                    leaf = logits.detach().float().requires_grad_()
                    term = self._auxiliary_loss(leaf, targets[chunk])
                (grad_extra,) = torch.autograd.grad(term, leaf, early_scale)
                extra += term
            losses, grad_logits = self.cross_entropy_grad(logits, ids[chunk], early_scale)
            if grad_extra is not None:
                grad_logits += grad_extra
            loss += (losses * real[chunk]).sum()
            grad_hidden[chunk] = (grad_logits @ head) * real[chunk]
            # Straight into .grad, because a copy of the head's gradient would be the largest tensor of the step.
            _addmm_fp32(weight.grad, grad_logits.T, states, scale)
            del grad_logits  # before the next chunk makes its own
        return loss, extra, grad_hidden.mul_(scale)

    @torch.no_grad()
    def sequence_losses(self, inputs: Tensor, targets: Tensor, *masking: Tensor) -> Tensor:
        """(B,): each sequence's summed cross-entropy. All shapes follow from the inputs', so the host never waits."""
        chunks = self._logits_in_chunks(self._last(inputs, *masking).flatten(0, 1))
        losses = [self.cross_entropy(next(chunks), ids) for ids in targets.clamp(min=0).flatten().split(self.chunk)]
        return torch.cat(losses).view(targets.shape).masked_fill(targets == IGNORE_INDEX, 0).sum(1)

    @torch.no_grad()
    def score(self, inputs: Tensor, at: Tensor, targets: Tensor, *masking: Tensor) -> tuple[Tensor, Tensor]:
        """Each target's log-probability, and whether it is the top prediction. `at` indexes the flattened inputs."""
        chunks = self._logits_in_chunks(self._last(inputs, *masking).flatten(0, 1)[at])
        log_probs = []
        greedy = []
        for ids in targets.split(self.chunk):
            logits = next(chunks)
            greedy.append(logits.argmax(-1) == ids)
            log_probs.append(-cross_entropy(logits, ids))
            del logits
        return torch.cat(log_probs), torch.cat(greedy)

    def _last(self, inputs: Tensor, *masking: Tensor) -> Tensor:
        return self.model.hidden(inputs, *masking) if self.chunked else self.model(inputs, *masking)

    def _auxiliary_loss(self, logits: Tensor, targets: Tensor) -> Tensor:
        assert self.config
        return (auxiliary_loss(logits, targets.clamp(min=0), self.config) * (targets != IGNORE_INDEX)).sum()  # type: ignore[operator]

    def _logits_in_chunks(self, last: Tensor) -> Iterator[Tensor]:
        self._logits = None  # Evaluation takes its place in the memory plan.
        return (self._head[0](chunk) if self.chunked else chunk for chunk in last.split(self.chunk))

    def _logits_buffer(self, tokens: int, head: Tensor) -> Tensor:
        """On CPU it is kept between calls, because the system zeroes every page of a fresh one."""
        kept = self._logits
        if kept is None or not tokens <= len(kept) <= self.chunk:
            kept = self._logits = None  # The old one goes first.
            kept = head.new_empty(tokens, len(head))
        self._logits = kept if head.is_cpu else None
        return kept


def cross_entropy_grad(logits: Tensor, targets: Tensor, scale: Tensor | None) -> tuple[Tensor, Tensor]:
    """(N, V) and (N, 1) -> each loss (N, 1), and the gradient times any `scale`, which overwrites the logits.

    That gradient is softmax(logits), less 1 at the target.
    """
    # The softmax needs fp32. A CPU converts a few tokens at a time, so that the copy never leaves its cache.
    in_place = logits.dtype == torch.float32
    tokens = max(2, CPU_CACHE_BYTES // (4 * logits.shape[1])) if logits.is_cpu and not in_place else len(logits)
    losses = []
    for part, ids in zip(logits.split(tokens), targets.split(tokens)):
        probs = part.float()
        # -log p(target) could be infinite once p underflows. The likeliest id's p never does, and the two differ by
        # the gap between their logits.
        gap = probs.amax(-1, keepdim=True) - probs.gather(1, ids)
        torch.softmax(probs, -1, out=probs)
        losses.append(gap - probs.amax(-1, keepdim=True).log())
        probs.scatter_add_(1, ids, torch.full_like(gap, -1))
        if not in_place:
            part.copy_(probs if scale is None else probs.mul_(scale))
    return torch.cat(losses), logits


def cross_entropy(logits: Tensor, targets: Tensor) -> Tensor:
    """(N, V) and (N,) -> each loss (N,). This may overwrite the logits."""
    values = logits.float()
    return -torch.log_softmax(values, -1, out=values).gather(1, targets[:, None])[:, 0]


def fusable_cross_entropy_grad(logits: Tensor, targets: Tensor, scale: Tensor | None) -> tuple[Tensor, Tensor]:
    """The same two, written so that torch.compile makes one kernel of each, and no fp32 copy."""
    log_probs = logits.float().log_softmax(-1)
    is_target = torch.arange(logits.shape[1], device=logits.device) == targets
    gradient = log_probs.exp() - is_target.float()
    return -log_probs.gather(1, targets), (gradient if scale is None else gradient * scale).to(logits.dtype)


def fusable_cross_entropy(logits: Tensor, targets: Tensor) -> Tensor:
    return logits.float().logsumexp(-1) - logits.gather(1, targets[:, None])[:, 0].float()


def _addmm_fp32(total: Tensor, left: Tensor, right: Tensor, scale: float) -> None:
    if left.dtype == total.dtype:
        total.addmm_(left, right, alpha=scale)
    elif total.is_cuda:  # Only CUDA can add a half-precision matmul to fp32 without rounding and storing it first.
        torch.addmm(total, left, right, alpha=scale, out_dtype=total.dtype, out=total)
    else:
        total.add_(left @ right, alpha=scale)


class _MarkUsed(torch.autograd.Function):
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
