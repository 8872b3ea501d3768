"""A distributed, resumable loader for a user's own map-style dataset."""

import random
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import torch
import torch.distributed as dist
from torch.utils.data import DataLoader, Dataset

from codsworth.cluster.launch import detect
from codsworth.data.order import permute
from codsworth.errors import UserError


def create_distributed_dataloader(
    dataset: Any,
    batch_size: int = 1,
    *,
    shuffle: bool = True,
    seed: int = 0,
    num_workers: int = 0,
    pin_memory: bool | None = None,
    persistent_workers: bool = True,
    prefetch_factor: int = 2,
    drop_last: bool = False,
    collate_fn: Callable[[list[Any]], Any] | None = None,
    fill: bool = False,
    rank: int | None = None,
    world_size: int | None = None,
) -> "DistributedLoader":
    """Each pass gives every sample to exactly one rank, in a new order.

    The last batches are made smaller so that all ranks get equally many. Only where that is impossible (a batch size
    of 1, or fewer samples than ranks) does a rank get one batch less; with `fill` it gets a repeated sample instead,
    and `loader.is_filler` is true while it holds that batch.

    Args:
        batch_size: For each rank.
        pin_memory: By default, wherever there is a GPU.
        rank, world_size: By default those of the process group, or else of the launcher.
    """
    if not hasattr(dataset, "__len__") or not hasattr(dataset, "__getitem__"):
        raise UserError("The dataset needs __len__ and __getitem__. Turn a stream into a list or a datasets.Dataset.")
    found = (dist.get_rank(), dist.get_world_size()) if dist.is_initialized() else (detect().rank, detect().world_size)
    rank, world_size = found[0] if rank is None else rank, found[1] if world_size is None else world_size
    if batch_size < 1 or not 0 <= rank < world_size:
        raise UserError(f"Need batch_size >= 1 and 0 <= rank < world_size, not {batch_size}, {rank} and {world_size}.")
    sampler = _Sampler(len(dataset), batch_size, shuffle, seed, drop_last, fill, rank, world_size)
    return DistributedLoader(
        _Seeded(dataset),
        batch_sampler=sampler,
        num_workers=num_workers,
        collate_fn=collate_fn,
        pin_memory=torch.cuda.is_available() if pin_memory is None else pin_memory,
        persistent_workers=persistent_workers and num_workers > 0,
        prefetch_factor=prefetch_factor if num_workers else None,
        generator=torch.Generator().manual_seed(seed * world_size + rank),
    )


class DistributedLoader(DataLoader):
    is_filler = False
    batch_sampler: Any

    def __iter__(self) -> Any:
        sampler = self.batch_sampler
        if sampler.started is not None:  # The last pass was left early.
            # One rank often takes a look at a single batch, and must stay in the same epoch as the others.
            peeked = sampler.done <= sampler.started + 1 < len(self)
            sampler.epoch, sampler.done = (sampler.epoch, sampler.started) if peeked else (sampler.epoch + 1, 0)
        sampler.started = sampler.done
        for number, batch in enumerate(super().__iter__(), sampler.done):
            self.is_filler, sampler.done = not sampler.places(number), number + 1
            yield batch
        self.set_epoch(sampler.epoch + 1)

    def set_epoch(self, epoch: int) -> None:
        """Never needed, but harmless in a loop written for DistributedSampler."""
        if epoch != self.batch_sampler.epoch or self.batch_sampler.started is not None:
            self.load_state_dict({"epoch": epoch, "batches": 0})

    def state_dict(self) -> dict[str, int]:
        """Counts the batches handed out, not those read ahead."""
        over = self.batch_sampler.done >= len(self) > 0
        return {"epoch": self.batch_sampler.epoch + over, "batches": 0 if over else self.batch_sampler.done}

    def load_state_dict(self, state: dict[str, int]) -> None:
        self.batch_sampler.epoch, self.batch_sampler.done = state["epoch"], state["batches"]
        self.batch_sampler.started = None


class _Sampler:
    def __init__(
        self,
        size: int,
        batch_size: int,
        shuffle: bool,
        seed: int,
        drop_last: bool,
        fill: bool,
        rank: int,
        world_size: int,
    ) -> None:
        self.size, self.shuffle, self.seed, self.fill = size, shuffle, seed, fill
        self.batch_size, self.rank, self.world_size = batch_size, rank, world_size
        self.epoch, self.done = 0, 0
        self.started: int | None = None  # the batch at which an unfinished pass began
        self.full, rest = divmod(size, batch_size * world_size)
        self.steps = self.full + bool(rest and not drop_last)
        if self.steps > self.full > 0 and rest < world_size and batch_size > 1:
            self.full -= 1  # The last two steps share their samples, so that no rank goes without.

    def places(self, number: int) -> range:
        """Where in the epoch's order this rank's batch lies."""
        slot = number * self.world_size + self.rank
        if number < self.full:
            return range(slot * self.batch_size, (slot + 1) * self.batch_size)
        before, slots = self.full * self.world_size, (self.steps - self.full) * self.world_size
        return range(before * self.batch_size + slot - before, self.size, slots)

    def __len__(self) -> int:
        return self.steps - bool(self.steps and not self.fill and not self.places(self.steps - 1))

    def __iter__(self) -> Iterator[list[tuple[int, int]]]:
        epoch = self.epoch
        for number in range(self.done, len(self)):
            indices = np.array(self.places(number) or [0])
            indices = permute(indices, self.size, (self.seed, epoch)) if self.shuffle else indices
            batch_seed = hash((self.seed, epoch, number, self.rank)) % 2**32
            yield [(index, batch_seed) for index in indices.tolist()]


class _Seeded(Dataset[Any]):
    """In a worker, seeds every batch by its place, so that random augmentation resumes too."""

    def __init__(self, dataset: Any) -> None:
        self.dataset = dataset

    def __len__(self) -> int:
        return len(self.dataset)

    def __getitems__(self, keys: list[tuple[int, int]]) -> list[Any]:
        if torch.utils.data.get_worker_info():
            for seed in (random.seed, np.random.seed, torch.default_generator.manual_seed):
                seed(keys[0][1])
        indices = [index for index, _ in keys]
        batched = getattr(self.dataset, "__getitems__", None)
        return batched(indices) if batched else [self.dataset[index] for index in indices]
