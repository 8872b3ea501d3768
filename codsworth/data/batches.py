"""From samples to the tensors of a micro-batch, and reading them ahead of the step."""

import itertools
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from codsworth.config.schema import DataConfig
from codsworth.data.collator import PaddingCollator
from codsworth.data.loader import DistributedLoader
from codsworth.distributed import signals
from codsworth.errors import UserError


class MicroBatch(NamedTuple):
    inputs: Tensor  # (B, T)
    targets: Tensor  # (B, T), and -100 on padding
    positions: Tensor | None  # (B, T), counted from each document's start, if documents are masked
    starts: Tensor | None  # where those documents start when the rows are laid end to end
    place: int  # of its first row in the global batch
    hash: int


class Batch(NamedTuple):
    micro_batches: list[MicroBatch]  # this rank's share
    targets: int  # real targets in the whole global batch


@dataclass(frozen=True)
class RowCollator:
    end_id: int
    mask_documents: bool = False
    multiple: int = 1  # of the width
    rows: int = 0  # Filler rows without targets make up this many.

    def in_fixed_shapes(self, rows: int, seq_len: int, widths: int = 4) -> "RowCollator":
        """For compiled blocks, which compile anew for each shape: always `rows` rows, in one of a few widths."""
        count = max(count for count in (1, 2, 4) if count <= widths and seq_len % count == 0)
        return RowCollator(self.end_id, self.mask_documents, seq_len // count, rows)

    def __call__(self, samples: Sequence[Mapping[str, Any]]) -> MicroBatch:
        filler = [np.empty(0, np.int64)] * (self.rows - len(samples))
        batch = PaddingCollator(self.end_id, pad_to_multiple_of=self.multiple)([*samples, *filler])
        inputs, positions, starts = batch["input_ids"], None, None
        if self.mask_documents:
            ends_document = (inputs == self.end_id) & batch["attention_mask"].bool()
            for ends, sample in zip(ends_document, samples):
                if (known := sample.get("ends_document")) is not None:
                    ends[: len(known)] = torch.from_numpy(known)
            is_start = ends_document.roll(1, 1)
            is_start[:, 0] = True
            index = torch.arange(inputs.shape[1])
            positions = index - (index * is_start).cummax(1).values  # the distance to the latest start
            starts = torch.cat([is_start.flatten().nonzero()[:, 0], torch.tensor([inputs.numel()])])
        summed_hash = sum(sample["hash"] for sample in samples)
        return MicroBatch(inputs, batch["labels"], positions, starts, samples[0]["place"], summed_hash)


def worker_options(data: DataConfig, device: torch.device) -> dict[str, Any]:
    """The loader's arguments that the data keys set. On CPU, a worker would only take a core from the model."""
    cuda = device.type == "cuda"
    workers = (2 if cuda else 0) if data.num_workers == "auto" else data.num_workers
    return {"num_workers": workers, "prefetch_factor": data.prefetch_factor, "pin_memory": cuda and data.pin_memory}


@contextmanager
def read_ahead(loader: DistributedLoader, steps: range, targets: Callable[[int], int]) -> Iterator[Iterator[Batch]]:
    """The batches of `steps`, from workers that outlive no job and ignore the signals that are meant for it."""
    stream = _with_plain_errors(loader)
    try:
        if loader.num_workers and steps:
            loader.worker_init_fn, loader.multiprocessing_context = signals.die_with_parent, "fork"
            with signals.shielding_children():
                stream = itertools.chain([next(stream)], stream)  # The first batch starts the workers.
        yield (Batch(micro_batches, targets(step)) for step, micro_batches in zip(steps, stream))
    finally:
        if workers := getattr(loader, "_iterator", None):  # torch has no public way to stop them.
            for worker in workers._workers:
                worker.terminate = worker.kill  # They are deaf to the TERM that Python sends them at exit.
            workers._shutdown_workers()


def _with_plain_errors(loader: DistributedLoader) -> Iterator[list[MicroBatch]]:
    """torch puts a worker's whole traceback into the message of its error."""
    try:
        yield from loader
    except UserError as error:
        raise UserError(str(error).rpartition("UserError: ")[2].strip()) from None
