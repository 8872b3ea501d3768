"""Evaluating a sharded model, whose every forward pass needs all ranks, although they have unequal work."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch

from codsworth.distributed.world import World
from codsworth.model.interface import probe_ids
from codsworth.model.loss import ModelWithLoss
from codsworth.model.shards import is_sharded


@contextmanager
def in_lockstep(module: ModelWithLoss, world: World) -> Iterator[None]:
    """In here, ranks may make any number of forward passes, or none, but no other collective. All must enter.

    Each pass is announced. A rank that has finished goes on with passes over padding until nobody announces one.
    """
    if not is_sharded(module):
        yield
        return

    @torch.compiler.disable
    def announce(*_: object) -> None:
        world.sum([1])

    root: Any = module
    root.unshard()  # The embedding and the head, which are used without a call to the module that holds them.
    # The blocks' weights arrive in the precision of the matmuls, so only autocast can run them.
    with torch.autocast(world.device.type, module.dtype, enabled=module.dtype != torch.float32):
        with module.model.get_blocks()[0].register_forward_pre_hook(announce, prepend=True):
            yield
        padding = probe_ids(module)
        while world.sum([0]) != [0]:
            with torch.compiler.set_stance("force_eager"):
                module.sequence_losses(padding, padding)
    root.reshard()
