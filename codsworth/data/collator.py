"""Rows of different lengths into one batch."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from numpy.typing import ArrayLike

from codsworth.errors import UserError

Row = Mapping[str, Any] | ArrayLike  # its fields, or just its ids, as a TokenStore gives them


@dataclass(frozen=True)
class PaddingCollator:
    """Pads rows of ids, or of {"input_ids", optional "labels"}, on the right into input_ids, labels and attention_mask.

    Labels default to the inputs and are not shifted, as in transformers. Padding is known by each row's length and
    never by a token's value, so the pad id may be a real token.

    Args:
        keep: Other fields to pass on. One that has a number for each token is padded with zeros, one that has a
            number for each row becomes a tensor, and any other becomes a list.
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

    def __call__(self, rows: Sequence[Row]) -> dict[str, Any]:
        records: list[Any] = [row if hasattr(row, "get") else {"input_ids": row} for row in rows]
        inputs = [record["input_ids"] for record in records]
        labels = [record["input_ids"] if record.get("labels") is None else record["labels"] for record in records]
        for index, (ids, own_labels) in enumerate(zip(inputs, labels)):
            if len(own_labels) != len(ids):
                raise UserError(
                    f"Row {index} has {len(ids)} input_ids and {len(own_labels)} labels. Give one for each."
                )
        lengths = np.array([len(ids) for ids in inputs], np.int64)
        width = -(-int(lengths.max(initial=0)) // self.pad_to_multiple_of) * self.pad_to_multiple_of
        batch: dict[str, Any] = {
            "input_ids": _padded(inputs, width, self.pad_token_id),
            "labels": _padded(labels, width, self.label_pad_token_id),
            "attention_mask": torch.from_numpy((np.arange(width) < lengths[:, None]).astype(np.int64)),
        }
        for name in [self.keep] if isinstance(self.keep, str) else self.keep:
            if missing := [index for index, record in enumerate(records) if name not in record]:
                raise UserError(f"Row {missing[0]} has no field {name!r} to keep. Add it, or take it out of `keep`.")
            batch.setdefault(name, _kept([record[name] for record in records], lengths, width))
        return batch


def _padded(rows: Sequence[Any], width: int, value: int, dtype: Any = np.int64) -> torch.Tensor:
    table = np.full((len(rows), width), value, dtype)
    for index, row in enumerate(rows):
        table[index, : len(row)] = row
    return torch.from_numpy(table)


def _kept(values: list[Any], lengths: np.ndarray, width: int) -> torch.Tensor | list[Any]:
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
