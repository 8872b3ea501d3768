"""Reading a checkpoint of format 1 as today's. The files on disk stay as they are."""

from collections.abc import Iterator, Mapping
from typing import Any

from torch import Tensor


def upgrade(state: dict[str, Any]) -> dict[str, Any]:
    """Format 1 had no parts: state.json held the trainer's history and one data position itself."""
    history = state["history"]
    spikes = {name: history[name] for name in ("usual_norm", "norms_seen")}
    trainer = {"tokens": history["tokens"], "bad_in_a_row": 0, "spikes": spikes, "loss_scale": None}
    data = {"step": state["step"], "samples": state["position"], "seq_len": state["seq_len"]}
    return state | {"conventions": 1, "parts": {"trainer": trainer, "data": data, "optimizer": {}, "callbacks": {}}}


class OptimizerState(Mapping[str, Any]):
    """Format 1 put "inner." before a transformers model's names, and stored a number as a tensor named ".../number"."""

    def __init__(self, tensors: Mapping[str, Tensor]) -> None:
        self._tensors = tensors
        self._stored = {name.removeprefix("inner.").removesuffix("/number"): name for name in tensors}

    def __getitem__(self, key: str) -> Any:
        tensor = self._tensors[self._stored[key]]
        return tensor.item() if self._stored[key].endswith("/number") else tensor

    def __iter__(self) -> Iterator[str]:
        return iter(self._stored)

    def __len__(self) -> int:
        return len(self._stored)
