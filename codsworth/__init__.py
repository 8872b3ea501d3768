"""Language model pretraining. The names exported here are the whole public Python interface."""

from importlib import import_module
from typing import Any

__version__ = "0.1.0"

# Exported lazily, so that `codsworth --help` does not wait for torch.
_HOMES = {
    "PaddingCollator": "data.collator",
    "TokenStore": "data.store",
    "connect": "cluster.session",
    "create_distributed_dataloader": "data.loader",
    "train": "training.loop",
    "tune_batch_size": "tuning.tune_any",
}
__all__ = list(_HOMES)


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module 'codsworth' has no attribute {name!r}")
    return getattr(import_module(f"codsworth.{_HOMES[name]}"), name)


def __dir__() -> list[str]:
    return __all__
