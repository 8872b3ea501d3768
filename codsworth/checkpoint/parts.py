"""A part's state on disk, with no pickle: its tensors in safetensors files, and all else in state.json."""

import base64
import math
from collections.abc import Iterator, Mapping
from typing import Any, Protocol

import numpy as np
import torch
from torch import Tensor

from codsworth.errors import UserError

NESTED = "#"  # starts the name of a tensor that lies inside a value, and is not a value itself


class Stateful(Protocol):
    def state_dict(self) -> Mapping[str, Any]: ...

    def load_state_dict(self, state: Mapping[str, Any]) -> None: ...


def pack(part: str, state: Mapping[str, Any]) -> tuple[dict[str, Any], dict[str, Tensor]]:
    """The state as JSON values and as tensors. What JSON would turn into something else is tagged with its type."""
    tensors = {key: value for key, value in state.items() if isinstance(value, Tensor)}

    def encode(value: Any) -> Any:
        if isinstance(value, Tensor | np.ndarray | np.generic):
            name = f"{NESTED}{len(tensors)}"
            tensors[name] = value if isinstance(value, Tensor) else torch.from_numpy(np.array(value))
            return {"$numpy" if not isinstance(value, Tensor) else "$tensor" if value.is_cpu else "$on_device": name}
        if isinstance(value, float) and not math.isfinite(value):
            return {"$float": repr(value)}
        if value is None or isinstance(value, str | int | float):
            return value
        if isinstance(value, list):
            return [encode(item) for item in value]
        if isinstance(value, tuple | set):
            return {"$tuple" if isinstance(value, tuple) else "$set": [encode(item) for item in value]}
        if isinstance(value, bytes):
            return {"$bytes": base64.b64encode(value).decode()}
        if isinstance(value, Mapping):
            if all(isinstance(key, str) and not key.startswith("$") for key in value):
                return {key: encode(item) for key, item in value.items()}
            return {"$dict": [[encode(key), encode(item)] for key, item in value.items()]}
        raise UserError(
            f"The state of the {part} holds a {type(value).__name__}, which a checkpoint cannot store. "
            "Make state_dict() return tensors, arrays, numbers and text, in lists, tuples and dicts."
        )

    return {key: encode(value) for key, value in state.items() if not isinstance(value, Tensor)}, tensors


class Unpacked(Mapping[str, Any]):
    """The state that was packed. A value is read when it is asked for, so that a rank holds only what it keeps."""

    def __init__(
        self, values: Mapping[str, Any], tensors: Mapping[str, Tensor], device: torch.device | str = "cpu"
    ) -> None:
        """A tensor inside a value goes to `device` if it was on an accelerator."""
        self._values, self.tensors, self._device = values, tensors, device
        self._keys = [*values, *(name for name in tensors if not name.startswith(NESTED))]

    def __getitem__(self, key: str) -> Any:
        return self._decode(self._values[key]) if key in self._values else self.tensors[key]

    def __iter__(self) -> Iterator[str]:
        return iter(self._keys)

    def __len__(self) -> int:
        return len(self._keys)

    def _decode(self, value: Any) -> Any:
        match value:
            case list():
                return [self._decode(item) for item in value]
            case {"$tensor": name}:
                return self.tensors[name]
            case {"$on_device": name}:
                return self.tensors[name].to(self._device)
            case {"$numpy": name}:
                return self.tensors[name].numpy()[()]
            case {"$float": text}:
                return float(text)
            case {"$tuple": items}:
                return tuple(self._decode(items))
            case {"$set": items}:
                return set(self._decode(items))
            case {"$bytes": text}:
                return base64.b64decode(text)
            case {"$dict": pairs}:
                return dict(self._decode(pairs))
            case dict():
                return {key: self._decode(item) for key, item in value.items()}
        return value
