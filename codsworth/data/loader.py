"""The one loader: distributed and resumable, for the training loop and for any map-style dataset."""

import random
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any, Protocol

import numpy as np
import torch
import torch.distributed as dist
from torch.utils.data import DataLoader, Dataset, default_collate

from codsworth.data.order import permute
from codsworth.data.shares import GlobalBatches, RankBatches, Shares
from codsworth.distributed.launch import detect
from codsworth.errors import UserError


class MapDataset(Protocol):
    def __len__(self) -> int: ...

    def __getitem__(self, index: int, /) -> Any: ...


def create_distributed_dataloader(
    dataset: MapDataset,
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
    global_batch: int | None = None,
    same_micro_batches: bool = False,
) -> "DistributedLoader":
    """Each pass gives every sample to exactly one rank, in a new order.

    The last batches are made smaller so that all ranks get equally many. Only where that is impossible (a batch size
    of 1, or fewer samples than ranks) does a rank get one batch less; with `fill` it gets a repeated sample instead,
    and `loader.is_filler` is true while it holds that batch.

    Args:
        batch_size: For each rank.
        pin_memory: By default, wherever there is a GPU.
        rank, world_size: By default those of the process group, or else of the launcher.
        global_batch: Makes each step the same samples on any number of ranks. The loader then gives a list for each
            step: this rank's share, in micro-batches of at most `batch_size`.
        same_micro_batches: With `global_batch`, even the micro-batches don't depend on the number of ranks.
    """
    if not hasattr(dataset, "__len__") or not hasattr(dataset, "__getitem__"):
        raise UserError("The dataset needs __len__ and __getitem__. Turn a stream into a list or a datasets.Dataset.")
    if rank is None:
        rank = dist.get_rank() if dist.is_initialized() else detect().rank
    if world_size is None:
        world_size = dist.get_world_size() if dist.is_initialized() else detect().world_size
    if batch_size < 1 or not 0 <= rank < world_size:
        raise UserError(f"Need batch_size >= 1 and 0 <= rank < world_size, not {batch_size}, {rank} and {world_size}.")
    shares: Shares
    if global_batch is None and not same_micro_batches:
        shares = RankBatches(len(dataset), batch_size, drop_last, fill, rank, world_size)
    elif global_batch is None or global_batch < 1 or fill:
        raise UserError("Micro-batches need a global_batch of 1 or more, and no `fill`: a rank's list may be empty.")
    else:
        shares = GlobalBatches(len(dataset), global_batch, batch_size, same_micro_batches, drop_last, rank, world_size)
        collate_fn = _InMicroBatches(collate_fn or default_collate, batch_size)
    return DistributedLoader(
        _Seeded(dataset),
        batch_sampler=_Sampler(shares, len(dataset), shuffle, seed, fill, rank),
        num_workers=num_workers,
        collate_fn=collate_fn,
        pin_memory=torch.cuda.is_available() if pin_memory is None else pin_memory,
        persistent_workers=persistent_workers and num_workers > 0,
        prefetch_factor=prefetch_factor if num_workers else None,
        generator=torch.Generator().manual_seed(
            seed * world_size + rank
        ),  # so that it draws nothing from the global one
    )


class DistributedLoader(DataLoader[Any]):
    is_filler = False
    batch_sampler: "_Sampler"

    def __iter__(self) -> Iterator[Any]:  # type: ignore[override]
        sampler = self.batch_sampler
        if sampler.started is not None:  # The last pass was left early.
            # One rank often takes a look at a single batch, and must stay in the same epoch as the others.
            peeked = sampler.done <= sampler.started + 1 < len(self)
            sampler.epoch, sampler.done = (sampler.epoch, sampler.started) if peeked else (sampler.epoch + 1, 0)
        sampler.started = sampler.done
        for step, batch in enumerate(super().__iter__(), sampler.done):
            self.is_filler = sampler.fill and not sampler.shares.places(step)
            sampler.done = step + 1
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

    def load_state_dict(self, state: Mapping[str, int]) -> None:
        self.batch_sampler.epoch, self.batch_sampler.done = state["epoch"], state["batches"]
        self.batch_sampler.started = None


@dataclass
class _Sampler:
    shares: Shares
    size: int
    shuffle: bool
    seed: int
    fill: bool
    rank: int
    epoch: int = 0
    done: int = 0  # steps of this epoch that have been handed out
    started: int | None = None  # the step at which an unfinished pass began

    def __len__(self) -> int:
        return len(self.shares)

    def __iter__(self) -> Iterator[list[tuple[int, int]]]:
        """Each step's indices, each with the step's seed."""
        epoch = self.epoch
        for step in range(self.done, len(self)):
            indices = np.array(self.shares.places(step) or [0] * self.fill, np.int64)
            if self.shuffle:
                indices = permute(indices, self.size, (self.seed, epoch))
            step_seed = hash((self.seed, epoch, step, self.rank)) % 2**32
            yield [(index, step_seed) for index in indices.tolist()]


@dataclass(frozen=True)
class _InMicroBatches:
    collate: Callable[[list[Any]], Any]
    size: int

    def __call__(self, rows: list[Any]) -> list[Any]:
        return [self.collate(rows[start : start + self.size]) for start in range(0, len(rows), self.size)]


class _Seeded(Dataset[Any]):
    """In a worker, seeds every batch by its place, so that random augmentation resumes too."""

    def __init__(self, dataset: MapDataset) -> None:
        self.dataset = dataset

    def __len__(self) -> int:
        return len(self.dataset)

    def __getitems__(self, keys: list[tuple[int, int]]) -> list[Any]:
        if not keys:
            return []
        if torch.utils.data.get_worker_info():
            for seed in (random.seed, np.random.seed, torch.default_generator.manual_seed):
                seed(keys[0][1])
        indices = [index for index, _ in keys]
        batched = getattr(self.dataset, "__getitems__", None)
        return batched(indices) if batched else [self.dataset[index] for index in indices]
