"""transformers renames, splits and merges some tensors between a model in memory and its files."""

from collections.abc import Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path

import torch
from torch import Tensor

from codsworth.model.creation import LoadedModel
from codsworth.model.pretrained import Pretrained, load_pretrained
from codsworth.model.tensor_files import TensorFiles


def as_on_disk(loaded: LoadedModel, weights: dict[str, Tensor]) -> dict[str, Tensor]:
    """Some of the weights, as save_pretrained writes them. Those that it merges must come together."""
    if not isinstance(loaded.model, Pretrained):
        return weights
    from transformers.core_model_loading import revert_weight_conversion

    return {name: one.contiguous() for name, one in revert_weight_conversion(loaded.module, weights).items()}


def stored_weights(
    loaded: LoadedModel, folder: Path, files: TensorFiles
) -> tuple[Mapping[str, Tensor], dict[str, tuple[int, ...]]]:
    """The folder's weights and their shapes, under the model's names. Where it can, it reads each when asked for."""
    shapes = {name: tuple(tensor.shape) for name, tensor in loaded.state_dict().items()}
    if shapes.keys() <= files.keys():
        return files, {name: files.shapes[name] for name in shapes}
    with suppress(RuntimeError, ValueError):
        expected = as_on_disk(loaded, {name: torch.empty(shape, device="meta") for name, shape in shapes.items()})
        is_split_only = len(expected) >= len(shapes)
        if is_split_only and all(files.shapes.get(name) == tensor.shape for name, tensor in expected.items()):
            return _Joined(loaded, files, shapes), shapes
    whole = load_pretrained(str(folder), loaded.config.trust_remote_code, dtype="auto")  # maps the files
    weights = replace(loaded, model=whole).state_dict()
    return weights, {name: tuple(tensor.shape) for name, tensor in weights.items()}


@dataclass
class _Joined(Mapping[str, Tensor]):
    """For tensors that are split on disk, as experts are. Splitting a tensor of indices shows where each part goes."""

    loaded: LoadedModel
    files: TensorFiles
    shapes: dict[str, tuple[int, ...]]

    def __getitem__(self, name: str) -> Tensor:
        joined = torch.empty(self.shapes[name])
        for part, indices in as_on_disk(self.loaded, {name: torch.arange(joined.numel()).view_as(joined)}).items():
            joined.view(-1)[indices] = self.files[part].float()
        return joined

    def __iter__(self) -> Iterator[str]:
        return iter(self.shapes)

    def __len__(self) -> int:
        return len(self.shapes)
