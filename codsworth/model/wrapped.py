"""A LanguageModel around a module that was written without us in mind."""

from collections.abc import Sequence
from inspect import ismethod
from typing import TypeVar, cast

from torch import Tensor, nn

from codsworth.model.interface import LanguageModel, Role

Method = TypeVar("Method")


class Wrapped(LanguageModel):
    """`inner` maps ids (B, T) to logits (B, T, V). Whichever of LanguageModel's methods it has too are used."""

    def __init__(self, inner: nn.Module, vocab_size: int) -> None:
        super().__init__()
        self.inner, self.vocab_size = inner, vocab_size

    def hidden(self, input_ids: Tensor, positions: Tensor | None = None, mask: Tensor | None = None) -> Tensor:
        layout = () if mask is None else (positions, mask)
        return self._method("hidden", super().hidden)(input_ids, *layout)

    def forward(self, input_ids: Tensor, positions: Tensor | None = None, mask: Tensor | None = None) -> Tensor:
        output = self.inner(input_ids) if mask is None else self.inner(input_ids, positions, mask)
        return getattr(output, "logits", output)

    def get_head(self) -> nn.Linear | None:
        return self._method("get_head", self._likely_head)()

    def get_blocks(self) -> Sequence[nn.Module]:
        return self._method("get_blocks", self._likely_blocks)()

    def roles(self) -> dict[nn.Parameter, Role]:
        return self._method("roles", super().roles)()

    def extra_loss(self, real: Tensor) -> Tensor | None:
        return self._method("extra_loss", super().extra_loss)(real)

    def flops_per_token(self, context: int) -> int:
        return self._method("flops_per_token", super().flops_per_token)(context)

    def _method(self, name: str, default: Method) -> Method:
        own = getattr(self.inner, name, None)
        return cast(Method, own) if ismethod(own) else default

    def _likely_head(self) -> nn.Linear | None:
        if isinstance(named := getattr(self.inner, "lm_head", None), nn.Linear):
            return named
        linears = [module for module in self.inner.modules() if isinstance(module, nn.Linear)]
        return next((linear for linear in reversed(linears) if linear.out_features == self.vocab_size), None)

    def _likely_blocks(self) -> Sequence[nn.Module]:
        named = getattr(self.inner, "blocks", None)
        return list(named) if isinstance(named, nn.ModuleList | nn.Sequential) else super().get_blocks()


def as_language_model(module: nn.Module, vocab_size: int) -> LanguageModel:
    return module if isinstance(module, LanguageModel) else Wrapped(module, vocab_size)
