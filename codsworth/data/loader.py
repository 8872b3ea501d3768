"""The one DataLoader, distributed and resumable, for training and for any map-style dataset, and a collator for it."""

import itertools
import random
from collections.abc import Callable, Generator, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, Protocol

import numpy as np
import torch
import torch.distributed as dist
from numpy.typing import ArrayLike
from torch.utils.data import DataLoader, Dataset, default_collate

from codsworth.data.shuffle import permute
from codsworth.distributed import signals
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
    collate_fn = collate_fn or default_collate
    settings = len(dataset), batch_size, shuffle, seed, drop_last, fill, rank, world_size
    if global_batch is None and not same_micro_batches:
        sampler = DistributedBatchSampler(*settings)
    elif global_batch is None or global_batch < 1 or fill:
        raise UserError("Micro-batches need a global_batch of 1 or more, and no `fill`: a rank's list may be empty.")
    else:
        sampler = GlobalBatchSampler(*settings, global_batch, same_micro_batches)
        collate_fn = partial(_collate_micro_batches, collate_fn, batch_size)
    return DistributedLoader(
        _SeededBatches(dataset),
        sampler=sampler,
        batch_size=None,  # The sampler gives whole batches.
        num_workers=num_workers,
        collate_fn=collate_fn,
        pin_memory=torch.cuda.is_available() if pin_memory is None else pin_memory,
        persistent_workers=persistent_workers and num_workers > 0,
        prefetch_factor=prefetch_factor if num_workers else None,
        generator=torch.Generator().manual_seed(seed * world_size + rank),  # It must not draw from the global one.
    )


class DistributedLoader(DataLoader[Any]):
    is_filler = False
    sampler: "DistributedBatchSampler"

    def __iter__(self) -> Iterator[Any]:  # type: ignore[override]
        sampler = self.sampler
        if sampler.started is not None:  # The last pass was left early.
            # One rank often takes a look at a single batch, and must stay in the same epoch as the others.
            peeked = sampler.done <= sampler.started + 1 < len(self)
            sampler.epoch, sampler.done = (sampler.epoch, sampler.started) if peeked else (sampler.epoch + 1, 0)
        sampler.started = sampler.done
        for step, batch in enumerate(super().__iter__(), sampler.done):
            self.is_filler = sampler.fill and not sampler.indices(step)
            sampler.done = step + 1
            yield batch
        sampler.set_epoch(sampler.epoch + 1)

    def set_epoch(self, epoch: int) -> None:
        self.sampler.set_epoch(epoch)

    def state_dict(self) -> dict[str, int]:
        """Counts the batches handed out, not those read ahead."""
        over = self.sampler.done >= len(self) > 0
        return {"epoch": self.sampler.epoch + over, "batches": 0 if over else self.sampler.done}

    def load_state_dict(self, state: Mapping[str, int]) -> None:
        self.sampler.epoch = state["epoch"]
        self.sampler.done = state["batches"]
        self.sampler.started = None


@dataclass
class DistributedBatchSampler:
    """Every rank takes `batch_size` samples a step, so a step's batch grows with the world."""

    size: int
    batch_size: int
    shuffle: bool
    seed: int
    drop_last: bool
    fill: bool
    rank: int
    world_size: int

    def __post_init__(self) -> None:
        self.epoch = self.done = 0  # `done` counts the steps of this epoch that have been handed out.
        self.started: int | None = None  # the step at which an unfinished pass began
        self._full, rest = divmod(self.size, self.batch_size * self.world_size)
        self._steps = self._full + bool(rest and not self.drop_last)
        if self._steps > self._full > 0 and rest < self.world_size and self.batch_size > 1:
            self._full -= 1  # The last two steps split their samples, so that no rank goes without.

    def __len__(self) -> int:
        goes_without = self._steps and not self.fill and not self.indices(self._steps - 1)
        return self._steps - bool(goes_without)

    def __iter__(self) -> Iterator[tuple[list[int], int]]:
        """Each step's indices into the dataset, and a seed for it."""
        epoch = self.epoch
        for step in range(self.done, len(self)):
            indices = np.array(self.indices(step) or ([0] if self.fill else []), np.int64)
            if self.shuffle:
                indices = permute(indices, self.size, (self.seed, epoch))
            yield indices.tolist(), hash((self.seed, epoch, step, self.rank)) % 2**32

    def indices(self, step: int) -> Sequence[int]:
        """This rank's, before shuffling. Steps count from 0."""
        slot = step * self.world_size + self.rank
        if step < self._full:
            return range(slot * self.batch_size, (slot + 1) * self.batch_size)
        # What the full steps leave over is dealt out to the remaining slots in turn.
        full_slots = self._full * self.world_size
        last_slots = (self._steps - self._full) * self.world_size
        return range(full_slots * self.batch_size + slot - full_slots, self.size, last_slots)

    def set_epoch(self, epoch: int) -> None:
        """Never needed, but harmless in a loop written for DistributedSampler."""
        if epoch != self.epoch or self.started is not None:
            self.epoch = epoch
            self.done = 0
            self.started = None


@dataclass
class GlobalBatchSampler(DistributedBatchSampler):
    """A step takes the next `global_batch` samples, however many ranks split them. Training uses this one."""

    global_batch: int
    same_micro_batches: bool

    def __len__(self) -> int:
        return self.size // self.global_batch if self.drop_last else -(-self.size // self.global_batch)

    def indices(self, step: int) -> Sequence[int]:
        batch = range(self.size)[step * self.global_batch : (step + 1) * self.global_batch]
        if self.same_micro_batches:  # Cut first, and then dealt out in turn.
            own_starts = range(0, len(batch), self.batch_size)[self.rank :: self.world_size]
            return [index for start in own_starts for index in batch[start : start + self.batch_size]]
        return batch[len(batch) * self.rank // self.world_size : len(batch) * (self.rank + 1) // self.world_size]


def _collate_micro_batches(collate_fn: Callable[[list[Any]], Any], size: int, samples: list[Any]) -> list[Any]:
    return [collate_fn(samples[start : start + size]) for start in range(0, len(samples), size)]


class _SeededBatches(Dataset[Any]):
    """In a worker, seeds every batch by its step, so that random augmentation resumes too."""

    def __init__(self, dataset: MapDataset) -> None:
        self.dataset = dataset

    def __len__(self) -> int:
        return len(self.dataset)

    def __getitem__(self, key: tuple[list[int], int]) -> list[Any]:
        indices, seed = key
        if torch.utils.data.get_worker_info():
            for set_seed in (random.seed, np.random.seed, torch.default_generator.manual_seed):
                set_seed(seed)
        batched = getattr(self.dataset, "__getitems__", None)
        return batched(indices) if batched and indices else [self.dataset[index] for index in indices]


def prefetch(loader: DistributedLoader) -> Generator[Any, None, None]:
    """The loader's batches, from workers that outlive no job and ignore the signals that are meant for it."""
    batches = iter(loader)
    try:
        if loader.num_workers:
            loader.worker_init_fn = signals.die_with_parent
            loader.multiprocessing_context = "fork"
            with signals.shielding_children():
                batches = itertools.chain([next(batches)], batches)  # The first batch starts the workers.
        yield from batches
    except UserError as error:  # torch puts a worker's whole traceback into the message.
        raise UserError(str(error).rpartition("UserError: ")[2].strip()) from None
    finally:
        if workers := getattr(loader, "_iterator", None):  # torch has no public way to stop them.
            for worker in workers._workers:
                worker.terminate = worker.kill  # They are deaf to the TERM that Python sends them at exit.
            workers._shutdown_workers()


@dataclass(frozen=True)
class PaddingCollator:
    """Pads samples on the right into input_ids, labels and attention_mask.

    A sample is its ids, as a TokenStore gives them, or {"input_ids", optional "labels"}. Labels default to the inputs
    and are not shifted, as in transformers. Padding is known by each sample's length and never by a token's value, so
    the pad id may be a real token.

    Args:
        keep: Other fields to pass on. One that has a number for each token is padded with zeros, one that has a
            number for each sample becomes a tensor, and any other becomes a list.
    """

    pad_token_id: int
    label_pad_token_id: int = -100
    pad_to_multiple_of: int = 1
    keep: Sequence[str] = ()

    def __post_init__(self) -> None:
        if self.pad_token_id is None or self.pad_to_multiple_of < 1:
            raise UserError(
                "PaddingCollator needs a pad_token_id (any id will do) and pad_to_multiple_of of 1 or more."
            )

    def __call__(self, rows: Sequence[Mapping[str, Any] | ArrayLike]) -> dict[str, Any]:
        samples: list[Any] = [row if hasattr(row, "get") else {"input_ids": row} for row in rows]
        inputs = [sample["input_ids"] for sample in samples]
        labels = [sample["input_ids"] if sample.get("labels") is None else sample["labels"] for sample in samples]
        for index, (ids, own) in enumerate(zip(inputs, labels)):
            if len(own) != len(ids):
                raise UserError(f"Sample {index} has {len(ids)} input_ids and {len(own)} labels. Give one for each.")
        lengths = list(map(len, inputs))
        width = -(-max(lengths, default=0) // self.pad_to_multiple_of) * self.pad_to_multiple_of
        batch: dict[str, Any] = {
            "input_ids": _padded(inputs, width, self.pad_token_id),
            "labels": _padded(labels, width, self.label_pad_token_id),
            "attention_mask": (torch.arange(width) < torch.tensor(lengths)[:, None]).long(),
        }
        for name in [self.keep] if isinstance(self.keep, str) else self.keep:
            if any(name not in sample for sample in samples):
                raise UserError(f"A sample has no field {name!r} to keep. Add it, or take it out of `keep`.")
            batch.setdefault(name, _kept([sample[name] for sample in samples], lengths, width))
        return batch


def _padded(sequences: Sequence[Any], width: int, value: int, dtype: Any = np.int64) -> torch.Tensor:
    table = np.full((len(sequences), width), value, dtype)
    for index, sequence in enumerate(sequences):
        table[index, : len(sequence)] = sequence
    return torch.from_numpy(table)


def _kept(values: list[Any], lengths: list[int], width: int) -> torch.Tensor | list[Any]:
    try:
        tensors = [torch.as_tensor(value) for value in values]
    except (TypeError, ValueError, RuntimeError):  # not numbers
        return values
    if tensors and all(tensor.ndim == 0 for tensor in tensors):
        return torch.stack(tensors)
    if tensors and all(tensor.shape == (length,) for tensor, length in zip(tensors, lengths)):
        arrays = [tensor.numpy() for tensor in tensors]
        return _padded(arrays, width, 0, np.result_type(bool, *(array for array in arrays if len(array))))
    return values
