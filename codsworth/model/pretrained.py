"""Any transformers causal LM, behind the same few methods as our own model."""

from typing import Any

import torch
from torch import Tensor, nn

from codsworth import hub
from codsworth.errors import UserError, first_line


class Pretrained(nn.Module):
    def __init__(self, inner: Any) -> None:
        super().__init__()
        self.inner = inner

    @property
    def lm_head(self) -> Any:
        return self.inner.get_output_embeddings()

    @property
    def blocks(self) -> Any:
        """The largest list of modules, which in every decoder is its layers."""
        lists = [module for module in self.inner.modules() if isinstance(module, nn.ModuleList)]
        return max(lists, key=lambda layers: sum(p.numel() for p in layers.parameters()), default=[])

    @property
    def context(self) -> int:
        config = self.inner.config.get_text_config()
        names = ("n_positions", "max_position_embeddings", "n_ctx")
        return next((size for name in names if (size := getattr(config, name, None))), 2048)

    def hidden(self, input_ids: Tensor, positions: Tensor | None = None, mask: Tensor | None = None) -> Tensor:
        return self.inner.base_model(input_ids, **_arguments(positions, mask))[0]

    def forward(self, input_ids: Tensor, positions: Tensor | None = None, mask: Tensor | None = None) -> Tensor:
        return self.inner(input_ids, **_arguments(positions, mask)).logits


def _arguments(positions: Tensor | None, mask: Tensor | None) -> dict[str, Any]:
    if mask is None:
        return {"use_cache": False}
    additive = torch.where(mask, 0.0, torch.finfo(torch.bfloat16).min)
    return {"use_cache": False, "position_ids": positions, "attention_mask": additive}


def load_pretrained(name: str, trust_code: bool, dropout: float = 0.0, weights: bool = True) -> Pretrained:
    """In fp32, with every dropout rate set to `dropout`. Without `weights`, only the shape is loaded."""
    import transformers

    transformers.logging.disable_progress_bar()
    transformers.logging.set_verbosity_error()
    folder = hub.model_folder(name, "weights" if weights else "tokenizer")
    options = {"trust_remote_code": trust_code, "dtype": torch.float32}
    try:
        if weights:
            inner, report = transformers.AutoModelForCausalLM.from_pretrained(
                folder, output_loading_info=True, **options
            )
            if report["missing_keys"]:
                raise ValueError(f"it has no weights for {sorted(report['missing_keys'])[0]}")
        else:
            shape = transformers.AutoConfig.from_pretrained(folder, trust_remote_code=trust_code)
            inner = transformers.AutoModelForCausalLM.from_config(shape, **options)
    except (OSError, ValueError) as error:
        if "trust_remote_code" in str(error):
            raise UserError(
                f"{name} brings its own code. If you trust it, set model.trust_remote_code=true."
            ) from error
        raise UserError(f"{name} does not load as a causal LM: {first_line(error)}. Name another model.") from error
    for module in inner.modules():
        if isinstance(module, nn.Dropout):
            module.p = dropout
        for attribute, rate in vars(module).items():
            if attribute.endswith("dropout") and isinstance(rate, float):
                setattr(module, attribute, dropout)
    return Pretrained(inner)
