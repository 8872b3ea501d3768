"""The protocol between training and a model. Ours and transformers' implement it, and so can yours: as a subclass, or
as any module that has some of these methods.

Shapes: B sequences, T tokens, D width, V vocabulary.
"""

from collections.abc import Sequence
from inspect import ismethod
from typing import Literal

import torch
from torch import Tensor, nn

# Which optimizer and learning rate a parameter gets. Biases, and whatever else is no matrix, count as gains.
Role = Literal["hidden", "embedding", "head", "gain"]


class LanguageModel(nn.Module):
    """A causal language model. Write `hidden` and give it an `lm_head`; the other methods have defaults.

    `positions` (B, T) and `mask` (B, 1, T, T), true where a query may see a key, are passed only when documents are
    masked. A model that never trains that way may leave them out.
    """

    def hidden(self, input_ids: Tensor, positions: Tensor | None = None, mask: Tensor | None = None) -> Tensor:
        """(B, T) -> (B, T, D): the head's input. With it, the loss never needs all the logits at once."""
        raise NotImplementedError(f"{type(self).__name__} has no hidden()")

    def forward(self, input_ids: Tensor, positions: Tensor | None = None, mask: Tensor | None = None) -> Tensor:
        """(B, T) -> (B, T, V)."""
        layout = () if mask is None else (positions, mask)
        return self.get_submodule("lm_head")(self.hidden(input_ids, *layout))

    def get_head(self) -> nn.Linear | None:
        """The layer that turns hidden states into logits."""
        return getattr(self, "lm_head", None)

    def get_blocks(self) -> Sequence[nn.Module]:
        """The repeated layers, each compiled, checkpointed and sharded by itself. By default, the largest list."""
        lists = [module for module in self.modules() if isinstance(module, nn.ModuleList)]
        return [*max(lists, key=parameter_count, default=nn.ModuleList())]

    def roles(self) -> dict[nn.Parameter, Role]:
        """Each parameter's role. A matrix that is both the embedding and the head counts as the head."""
        head = self.get_head()
        embeddings = {module.weight for module in self.modules() if isinstance(module, nn.Embedding)}
        filters = {module.weight for module in self.modules() if isinstance(module, nn.Conv1d)}
        roles: dict[nn.Parameter, Role] = {}
        for name, parameter in self.named_parameters():
            is_matrix = parameter.ndim == 2 and not name.endswith("bias")  # Experts' biases lie in a matrix.
            is_experts = parameter.ndim == 3 and min(parameter.shape) > 1 and parameter not in filters
            if head is not None and parameter is head.weight:
                roles[parameter] = "head"
            elif parameter in embeddings:
                roles[parameter] = "embedding"
            else:
                roles[parameter] = "hidden" if is_matrix or is_experts else "gain"
        return roles

    def extra_loss(self, real: Tensor) -> Tensor | None:
        """What the last forward pass adds to the loss of each target: one number, or one for each sequence (B,).

        `real` (B, T) is false on padding. A loss that is taken per sequence is the same however the batch is split.
        """
        return None

    def flops_per_token(self, context: int) -> int:
        """Forward and backward. Attention is counted in full, not halved for being causal, as MFU usually is."""
        multiplied = sum(parameter.numel() for parameter, role in self.roles().items() if role in ("hidden", "head"))
        # Heads times head size, which is what an output projection takes in. It need not be the width.
        widths = [getattr(one, "in_features", 0) for name, one in self.named_modules() if name.endswith(".o_proj")]
        return 6 * multiplied + 12 * (sum(widths) or len(self.get_blocks()) * hidden_size(self)) * context


def parameter_count(module: nn.Module) -> int:
    return sum(parameter.numel() for parameter in module.parameters())


def hidden_size(model: LanguageModel) -> int:
    """D, from the head, or else from the first parameter, which is nearly always the embedding."""
    head = model.get_head()
    return (next(model.parameters()) if head is None else head.weight).shape[-1]


def device_of(module: nn.Module) -> torch.device:
    return next(module.parameters()).device


class Wrapped(LanguageModel):
    """Around a module that maps ids (B, T) to logits (B, T, V). Whichever of the methods above it has too are used."""

    def __init__(self, inner: nn.Module, vocab_size: int) -> None:
        super().__init__()
        self.inner = inner
        self.vocab_size = vocab_size
        for name in "hidden", "get_head", "get_blocks", "roles", "extra_loss", "flops_per_token":
            if ismethod(own := getattr(inner, name, None)):
                setattr(self, name, own)

    def forward(self, input_ids: Tensor, *masking: Tensor) -> Tensor:  # type: ignore[override]
        output = self.inner(input_ids, *masking)
        return getattr(output, "logits", output)

    def get_head(self) -> nn.Linear | None:
        heads = (one for one in self.modules() if isinstance(one, nn.Linear) and one.out_features == self.vocab_size)
        return getattr(self.inner, "lm_head", [None, *heads][-1])

    def get_blocks(self) -> Sequence[nn.Module]:
        named = getattr(self.inner, "blocks", None)
        return list(named) if isinstance(named, nn.ModuleList | nn.Sequential) else super().get_blocks()


def as_language_model(module: nn.Module, vocab_size: int) -> LanguageModel:
    return module if isinstance(module, LanguageModel) else Wrapped(module, vocab_size)


def probe_ids(module: nn.Module, length: int = 2) -> Tensor:
    """(1, length), for a dry run."""
    return torch.arange(length, device=device_of(module))[None]
