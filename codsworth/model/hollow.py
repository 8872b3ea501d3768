"""Building a model that is too large for one rank: as a stand-in to plan with, or keeping only one rank's rows.

Both run the model's own constructor and loader, so a seed gives the same weights in any layout, whoever wrote it.
"""

import os
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from typing import Any
from unittest import mock

import torch
from safetensors import safe_open
from torch import Tensor, nn
from torch.nn.modules.module import register_module_parameter_registration_hook
from torch.utils import _pytree, swap_tensors
from torch.utils._python_dispatch import TorchDispatchMode

from codsworth.model.shards import Share


@contextmanager
def without_matrices() -> Iterator[None]:
    """The matrices of modules that are made in here have a shape and no values. Buffers and gains are real."""

    def drop(_module: nn.Module, _name: str, parameter: nn.Parameter | None) -> None:
        if parameter is not None and parameter.ndim > 1 and not parameter.is_meta:
            swap_tensors(parameter, nn.Parameter(parameter.detach().to("meta"), parameter.requires_grad))

    with register_module_parameter_registration_hook(drop):
        yield


def other_tensor_without_values(model: nn.Module) -> str | None:
    """The name of a buffer or attribute that took after such a matrix, if there is one."""
    for path, module in model.named_modules():
        for name, value in (vars(module) | dict(module.named_buffers(recurse=False))).items():
            if isinstance(value, Tensor) and value.is_meta:
                return f"{path}.{name}"
    return None


def move(model: nn.Module, device: torch.device) -> None:
    """Move a model to the device. Its matrices without values get random ones, in one copy for each shape.

    So it takes about the memory of one block, and still runs with the real kernels, as probes and checks need.
    """
    draw, by_shape = torch.Generator(device).manual_seed(0), {}
    for parameter in model.parameters():
        if parameter.is_meta:
            if (shape := parameter.shape) not in by_shape:
                by_shape[shape] = torch.empty(shape, device=device).normal_(std=shape[-1] ** -0.5, generator=draw)
            swap_tensors(parameter, nn.Parameter(by_shape[shape], parameter.requires_grad))
    model.to(device)


class OwnRows(TorchDispatchMode):
    """In here, a new parameter of one of the given shapes is whole only while an operation works on it.

    In between, this rank keeps its own rows of it. The others come back as NaN, so that an init which makes one row
    depend on another, after it has moved on to the next parameter, shows in the result.
    """

    def __init__(self, shapes: Collection[torch.Size], share: Share) -> None:
        super().__init__()
        self._shapes, self._share = shapes, share
        self._tensors: dict[int, Tensor] = {}  # by storage
        self._rows: dict[int, Tensor] = {}  # of those that are not whole now
        self._whole: set[int] = set()

    @contextmanager
    def building(self) -> Iterator[None]:
        with register_module_parameter_registration_hook(self._adopt), self:
            yield

    def take(self, model: nn.Module) -> dict[str, Tensor]:
        """This rank's rows of those parameters, by name. They are left without values."""
        self._keep_whole(set())
        taken = {}
        for name, parameter in model.named_parameters():
            if _storage(parameter) in self._rows:
                taken[name] = self._rows.pop(_storage(parameter))
                empty = torch.empty(parameter.shape, device="meta")
                swap_tensors(parameter, nn.Parameter(empty, parameter.requires_grad))
        return taken

    def _adopt(self, _module: nn.Module, _name: str, parameter: nn.Parameter | None) -> None:
        if parameter is None or parameter.is_meta or parameter.shape not in self._shapes:
            return
        if _storage(parameter) not in self._tensors:
            parameter.data = parameter.data.clone(memory_format=torch.contiguous_format)  # memory that it has to itself
            self._tensors[_storage(parameter)] = parameter.data
            self._whole.add(_storage(parameter))
            self._keep_whole({_storage(parameter)})

    def __torch_dispatch__(self, operation: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        tensors = [one for one in _pytree.tree_leaves((args, kwargs)) if isinstance(one, Tensor)]
        used = {_storage(tensor) for tensor in tensors} & self._tensors.keys()
        if used and operation is not torch.ops.aten.detach.default:
            self._keep_whole(used)
        return operation(*args, **(kwargs or {}))

    def _keep_whole(self, wanted: set[int]) -> None:
        with torch._C._DisableTorchDispatch():
            for key in self._whole - wanted:
                tensor = self._tensors[key]
                self._rows[key] = tensor[self._share.rows(len(tensor))].clone()
                tensor.untyped_storage().resize_(0)
            for key in wanted - self._whole:
                tensor = self._tensors[key]
                tensor.untyped_storage().resize_(tensor.nbytes)
                tensor.fill_(torch.nan)[self._share.rows(len(tensor))] = self._rows.pop(key)
        self._whole = wanted


@contextmanager
def loading_tensor_by_tensor() -> Iterator[None]:
    """transformers would otherwise map whole files, and read far ahead in other threads."""

    def read(file: str, *_: object, **__: object) -> object:
        return safe_open(file, "pt", backend="pread")

    with mock.patch.dict(os.environ, HF_DEACTIVATE_ASYNC_LOAD="1"):  # noqa: SIM117
        with mock.patch("transformers.modeling_utils.safe_open", read):
            yield


def _storage(tensor: Tensor) -> int:
    return tensor.untyped_storage()._cdata
