"""Rows of different lengths into one batch."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch

from codsworth.errors import UserError


@dataclass(frozen=True)
class PaddingCollator:
    """Pads {"input_ids", optional "labels"} on the right, into input_ids, labels and attention_mask.

    Labels default to the inputs and are not shifted, as in transformers. Padding is known by each row's length and
    never by a token's value, so the pad id may be a real token.
    """

    pad_token_id: int
    label_pad_token_id: int = -100
    pad_to_multiple_of: int = 1

    def __post_init__(self) -> None:
        if self.pad_token_id is None or self.pad_to_multiple_of < 1:
            raise UserError(
                "PaddingCollator needs a pad_token_id (any id will do) and pad_to_multiple_of of 1 or more."
            )

    def __call__(self, rows: Sequence[Mapping[str, Any]]) -> dict[str, torch.Tensor]:
        lengths = np.array([len(row["input_ids"]) for row in rows], np.int64)
        width = -(-int(lengths.max(initial=0)) // self.pad_to_multiple_of) * self.pad_to_multiple_of
        inputs = np.full((len(rows), width), self.pad_token_id, np.int64)
        labels = np.full((len(rows), width), self.label_pad_token_id, np.int64)
        for index, (row, length) in enumerate(zip(rows, lengths)):
            own_labels = row["input_ids"] if row.get("labels") is None else row["labels"]
            if len(own_labels) != length:
                raise UserError(f"Row {index} has {length} input_ids and {len(own_labels)} labels. Give one for each.")
            inputs[index, :length], labels[index, :length] = row["input_ids"], own_labels
        mask = (np.arange(width) < lengths[:, None]).astype(np.int64)
        arrays = {"input_ids": inputs, "labels": labels, "attention_mask": mask}
        return {name: torch.from_numpy(array) for name, array in arrays.items()}
