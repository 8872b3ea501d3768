"""`codsworth bench` as rank 0 of a job whose other ranks do not exist.

Memory and the time of the computation are those of the real job. Nothing travels, so the time of traffic is missing.
Usage: python -m bench.fake_ranks RANKS bench OVERRIDES
"""

import sys
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from types import SimpleNamespace

import torch.distributed as dist
from torch import Tensor
from torch.testing._internal.distributed.fake_pg import FakeStore

from codsworth import connect
from codsworth.cli import main
from codsworth.distributed.world import World

RANKS_ON_A_NODE = 8


@contextmanager
def fake_world(ranks: int) -> Iterator[World]:
    with connect() as world:
        dist.init_process_group("fake", rank=0, world_size=ranks, store=FakeStore())
        world.world_size = ranks
        world.roster = [replace(world.roster[0], rank=n, node_rank=n // RANKS_ON_A_NODE) for n in range(ranks)]
        world.gather, world.broadcast = lambda value: [value] * ranks, lambda value=None: value
        world.sum = lambda numbers: [int(number) for number in numbers]
        yield world


def _echo(output: Tensor, input: Tensor, *_: object, **__: object) -> object:
    """What arrives is what was sent. The fake group would leave it unwritten, and zeros multiply faster."""
    for part in output.view(-1).split(max(input.numel(), 1)):
        part.copy_(input.view(-1)[: len(part)]) if input.numel() else part.normal_()
    return SimpleNamespace(wait=lambda: None)


if __name__ == "__main__":
    dist.reduce_scatter_tensor = dist.reduce_scatter_single = dist.all_to_all_single = _echo
    with fake_world(int(sys.argv[1])):
        main(sys.argv[2:])
