"""The public collate function, for a user's own loop. Training has its own, in dataset.py."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from numpy.typing import ArrayLike

from codsworth.errors import UserError


@dataclass(frozen=True)
class PaddingCollator:
    """Pads samples on the right into input_ids, labels and attention_mask.

    A sample is its ids, as a TokenStore gives them, or {"input_ids", optional "labels"}. Labels default to the inputs
    and are not shifted, as in transformers. Padding is known by each sample's length and never by a token's value, so
    the pad id may be a real token.

    Args:
        keep: Other fields to pass on. One that has a number for each token is padded with zeros, one that has a
            number for each sample becomes a tensor, and any other becomes a list.
    """

    pad_token_id: int
    label_pad_token_id: int = -100
    pad_to_multiple_of: int = 1
    keep: Sequence[str] = ()

    def __post_init__(self) -> None:
        if self.pad_token_id is None or self.pad_to_multiple_of < 1:
            raise UserError(
                "PaddingCollator needs a pad_token_id (any id will do) and pad_to_multiple_of of 1 or more."
            )

    def __call__(self, rows: Sequence[Mapping[str, Any] | ArrayLike]) -> dict[str, Any]:
        samples: list[Any] = [row if hasattr(row, "get") else {"input_ids": row} for row in rows]
        inputs = [sample["input_ids"] for sample in samples]
        labels = [sample["input_ids"] if sample.get("labels") is None else sample["labels"] for sample in samples]
        for index, (ids, own) in enumerate(zip(inputs, labels)):
            if len(own) != len(ids):
                raise UserError(f"Sample {index} has {len(ids)} input_ids and {len(own)} labels. Give one for each.")
        lengths = list(map(len, inputs))
        width = -(-max(lengths, default=0) // self.pad_to_multiple_of) * self.pad_to_multiple_of
        batch: dict[str, Any] = {
            "input_ids": _padded(inputs, width, self.pad_token_id),
            "labels": _padded(labels, width, self.label_pad_token_id),
            "attention_mask": (torch.arange(width) < torch.tensor(lengths)[:, None]).long(),
        }
        for name in [self.keep] if isinstance(self.keep, str) else self.keep:
            if any(name not in sample for sample in samples):
                raise UserError(f"A sample has no field {name!r} to keep. Add it, or take it out of `keep`.")
            batch.setdefault(name, _kept([sample[name] for sample in samples], lengths, width))
        return batch


def _padded(sequences: Sequence[Any], width: int, value: int, dtype: Any = np.int64) -> torch.Tensor:
    table = np.full((len(sequences), width), value, dtype)
    for index, sequence in enumerate(sequences):
        table[index, : len(sequence)] = sequence
    return torch.from_numpy(table)


def _kept(values: list[Any], lengths: list[int], width: int) -> torch.Tensor | list[Any]:
    try:
        tensors = [torch.as_tensor(value) for value in values]
    except (TypeError, ValueError, RuntimeError):  # not numbers
        return values
    if tensors and all(tensor.ndim == 0 for tensor in tensors):
        return torch.stack(tensors)
    if tensors and all(tensor.shape == (length,) for tensor, length in zip(tensors, lengths)):
        arrays = [tensor.numpy() for tensor in tensors]
        return _padded(arrays, width, 0, np.result_type(bool, *(array for array in arrays if len(array))))
    return values
