"""Lets transformers run an edited model. Checkpoints carry a copy of this file; Codsworth never imports it."""

from contextlib import ExitStack
from types import SimpleNamespace
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from transformers import GenerationMixin, PreTrainedConfig, PreTrainedModel
from transformers.modeling_outputs import CausalLMOutput

from codsworth.model.transformer import Transformer


class EditedConfig(PreTrainedConfig):
    model_type = "codsworth-edited"


class EditedForCausalLM(PreTrainedModel, GenerationMixin):
    config_class = EditedConfig
    base_model_prefix = "net"  # transformers puts this before the names in the checkpoint

    def __init__(self, config: EditedConfig) -> None:
        super().__init__(config)
        shape: Any = SimpleNamespace(**config.codsworth["model"])
        with torch.device("cpu"):  # and not on the meta device, where a buffer would lose its values
            self.net = Transformer(shape, config.vocab_size)
        self._as_built = {module: dict(module.named_buffers(recurse=False)) for module in self.net.modules()}
        # A parameter that has several names is stored under the first.
        first_names = {parameter: name for name, parameter in self.named_parameters()}
        names = self.named_parameters(remove_duplicate=False)
        self._tied_weights_keys = {name: first_names[p] for name, p in names if first_names[p] != name}
        config.tie_word_embeddings = bool(self._tied_weights_keys)
        self.post_init()

    def _init_weights(self, module: nn.Module) -> None:
        """transformers empties the buffers that a checkpoint does not hold, and calls this to fill them."""
        for name, value in self._as_built.get(module, {}).items():
            if name in module._non_persistent_buffers_set:
                module.get_buffer(name).copy_(value)

    def get_input_embeddings(self) -> nn.Module:
        return next(module for module in self.net.modules() if isinstance(module, nn.Embedding))

    def get_output_embeddings(self) -> nn.Module:
        return self.net.lm_head

    def forward(
        self,
        input_ids: Tensor,
        attention_mask: Tensor | None = None,
        labels: Tensor | None = None,
        output_hidden_states: bool | None = None,
        **_: object,
    ) -> CausalLMOutput:
        masking: tuple[Tensor, ...] = ()
        if attention_mask is not None and not attention_mask.all():
            index = torch.arange(input_ids.shape[1], device=input_ids.device)
            earlier = attention_mask.bool()[:, None, :] & (index < index[:, None])
            # Padding sees itself, because a softmax over nothing is NaN.
            masking = (attention_mask.cumsum(1) - 1).clamp(min=0), (earlier | (index == index[:, None]))[:, None]
        states: list[Tensor] = []  # each block's input and then the head's, as in transformers
        with ExitStack() as hooks:
            for module in (*self.net.get_blocks(), self.net.lm_head) if output_hidden_states else ():
                hooks.enter_context(module.register_forward_pre_hook(lambda _, inputs: states.append(inputs[0])))
            logits = self.net(input_ids, *masking)
        loss = None if labels is None else F.cross_entropy(logits[:, :-1].flatten(0, 1), labels[:, 1:].flatten())
        return CausalLMOutput(loss=loss, logits=logits, hidden_states=tuple(states) or None)

    def prepare_inputs_for_generation(
        self, input_ids: Tensor, attention_mask: Tensor | None = None, **_: object
    ) -> dict[str, Tensor | None]:
        """There is no key-value cache, so every token goes in again."""
        return {"input_ids": input_ids, "attention_mask": attention_mask}
