"""A LanguageModel around a module that was written without us in mind."""

from collections.abc import Sequence
from inspect import ismethod

from torch import Tensor, nn

from codsworth.model.interface import LanguageModel


class Wrapped(LanguageModel):
    """`inner` maps ids (B, T) to logits (B, T, V). If it also has `hidden` and an `lm_head`, those are used."""

    def __init__(self, inner: nn.Module, vocab_size: int) -> None:
        super().__init__()
        self.inner, self.vocab_size = inner, vocab_size

    def hidden(self, input_ids: Tensor, positions: Tensor | None = None, mask: Tensor | None = None) -> Tensor:
        own = getattr(self.inner, "hidden", None)
        layout = () if mask is None else (positions, mask)
        return own(input_ids, *layout) if ismethod(own) else super().hidden(input_ids)

    def forward(self, input_ids: Tensor, positions: Tensor | None = None, mask: Tensor | None = None) -> Tensor:
        output = self.inner(input_ids) if mask is None else self.inner(input_ids, positions, mask)
        return getattr(output, "logits", output)

    def get_head(self) -> nn.Linear | None:
        if isinstance(named := getattr(self.inner, "lm_head", None), nn.Linear):
            return named
        linears = [module for module in self.inner.modules() if isinstance(module, nn.Linear)]
        return next((linear for linear in reversed(linears) if linear.out_features == self.vocab_size), None)

    def get_blocks(self) -> Sequence[nn.Module]:
        named = getattr(self.inner, "blocks", None)
        return list(named) if isinstance(named, nn.ModuleList | nn.Sequential) else super().get_blocks()


def as_language_model(module: nn.Module, vocab_size: int) -> LanguageModel:
    return module if isinstance(module, LanguageModel) else Wrapped(module, vocab_size)


def unwrapped(model: nn.Module) -> nn.Module:
    """The module as its author wrote it. Checkpoints name the parameters as it does."""
    return model.inner if isinstance(model, Wrapped) else model


def as_written(model: LanguageModel) -> nn.Module:
    """For callbacks: the user's own module, with its own attributes. Whatever it is, it maps ids to logits."""
    return model.inner if type(model) is Wrapped else model
