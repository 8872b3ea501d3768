"""How a model is computed here: on which device, in which number format, and whether compiled."""

from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass

import torch
from torch import Tensor

from codsworth.model.kernels import document_mask

DTYPES = {"fp32": torch.float32, "bf16": torch.bfloat16, "fp16": torch.float16}


@dataclass(frozen=True)
class ComputeMode:
    device: torch.device
    precision: str = "fp32"  # of matrix products; weights, gradients and optimizer state are always fp32
    compiled: bool = False
    gpu: bool = False  # Take the ways that suit a GPU. `codsworth plan` and the tests take them on CPU tensors.
    varlen: bool = False  # Attention takes the documents' offsets, which is faster than a mask.

    @property
    def dtype(self) -> torch.dtype:
        return DTYPES[self.precision]

    def autocast(self) -> AbstractContextManager[object]:
        return nullcontext() if self.precision == "fp32" else torch.autocast(self.device.type, self.dtype)

    def eagerly(self) -> AbstractContextManager[object]:
        """For work that comes in many shapes, such as tasks and sampling. Each shape would be compiled anew."""
        return torch.compiler.set_stance("force_eager") if self.compiled else nullcontext()

    def on_device(self, tensor: Tensor) -> Tensor:
        """From pinned memory, the host does not wait for this copy."""
        return tensor.to(self.device, non_blocking=self.device.type == "cuda")

    def layout(self, positions: Tensor | None, starts: Tensor | None) -> tuple[Tensor, ...]:
        """A model's arguments after the ids: nothing, or the positions and the mask that keep documents apart."""
        if positions is None or starts is None:
            return ()
        positions = self.on_device(positions)
        if not self.varlen:
            return positions, document_mask(positions)
        starts = self.on_device(starts).int()
        if self.compiled:
            torch._dynamo.maybe_mark_dynamic(starts, 0)  # Every batch has another number of documents.
        return positions, starts
