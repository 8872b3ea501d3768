"""Language model pretraining. The names exported here are the whole public Python interface."""

from importlib import import_module
from typing import TYPE_CHECKING

__version__ = "0.3.0"
__all__ = [
    "LanguageModel",
    "PaddingCollator",
    "TokenStore",
    "connect",
    "create_distributed_dataloader",
    "train",
    "tune_batch_size",
]

if TYPE_CHECKING:
    from codsworth.api import train
    from codsworth.data.loader import PaddingCollator, create_distributed_dataloader
    from codsworth.data.store import TokenStore
    from codsworth.distributed.world import connect
    from codsworth.model.interface import LanguageModel
    from codsworth.tuning.batch_size import tune_batch_size
else:  # The same names, imported at first use, so that `codsworth --help` does not wait for torch.
    _HOMES = {
        "LanguageModel": "model.interface",
        "PaddingCollator": "data.loader",
        "TokenStore": "data.store",
        "connect": "distributed.world",
        "create_distributed_dataloader": "data.loader",
        "train": "api",
        "tune_batch_size": "tuning.batch_size",
    }

    def __getattr__(name: str) -> object:
        if name not in _HOMES:
            raise AttributeError(f"module 'codsworth' has no attribute {name!r}")
        return getattr(import_module(f"codsworth.{_HOMES[name]}"), name)

    __dir__ = __all__.copy
