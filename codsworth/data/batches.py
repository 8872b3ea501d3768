"""One rank's share of each step's global batch, cut into micro-batches and read ahead."""

import hashlib
import math
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.utils.data import DataLoader, Dataset

from codsworth.cluster import signals
from codsworth.config.schema import Config, DataConfig
from codsworth.data.collator import PaddingCollator
from codsworth.data.corpus import Corpus
from codsworth.data.order import SampleOrder
from codsworth.data.packing import cut_rows
from codsworth.errors import UserError

ORDER_AHEAD = 256  # Finding this many samples takes hardly longer than finding one.
HASH_BITS = 48  # A sum of these over 2**15 ranks still fits a 64-bit integer.


class Batch(NamedTuple):
    """All of a rank's micro-batches in one tensor, so that a step takes one transfer between processes or devices."""

    flat: Tensor
    shapes: list[list[list[int]]]  # for each micro-batch, the shapes of its tensors
    targets: int  # real targets in the global batch
    hash: int  # of this rank's rows and their places; the ranks' hashes add up to the global batch's

    def micro_batches(self, device: torch.device) -> list[list[Tensor]]:
        sizes = [math.prod(shape) for shapes in self.shapes for shape in shapes]
        pieces = iter(self.flat.to(device, non_blocking=True).split(sizes) if sizes else ())
        return [[next(pieces).view(shape) for shape in shapes] for shapes in self.shapes]


@dataclass(frozen=True)
class Layout:
    """How rows become tensors."""

    end_id: int
    multiple: int = 1  # of the width
    rows: int = 0  # Filler rows without targets make up this many, so that a short micro-batch compiles nothing new.
    mask_documents: bool = False

    def tensors(self, rows: Sequence[np.ndarray]) -> list[Tensor]:
        """inputs and targets; with document masks also positions, and where documents start in the flattened rows."""
        filler = [np.empty(0, np.int64)] * (self.rows - len(rows))
        collate = PaddingCollator(self.end_id, pad_to_multiple_of=self.multiple)
        batch = collate([{"input_ids": row[:-1], "labels": row[1:]} for row in (*rows, *filler)])
        inputs, targets = batch["input_ids"], batch["labels"]
        if not self.mask_documents:
            return [inputs, targets]
        starts = ((inputs == self.end_id) & batch["attention_mask"].bool()).roll(1, 1)
        starts[:, 0] = True
        index = torch.arange(inputs.shape[1])
        positions = index - (index * starts).cummax(1).values
        offsets = torch.cat([starts.flatten().nonzero()[:, 0], torch.tensor([inputs.numel()])])
        return [inputs, targets, positions, offsets]


def share(global_batch: int, micro_batch: int, rank: int, world_size: int, bitwise: bool) -> list[range]:
    """The places in the global batch that make up each of this rank's micro-batches."""
    if bitwise:  # The same micro-batches on any world size, dealt out in turn.
        starts = range(0, global_batch, micro_batch)[rank::world_size]
        return [range(global_batch)[start : start + micro_batch] for start in starts]
    own = range(global_batch * rank // world_size, global_batch * (rank + 1) // world_size)
    return [own[start : start + micro_batch] for start in range(0, len(own), micro_batch)]


class Samples:
    """The global batch at any step."""

    def __init__(self, corpus: Corpus, config: Config, offset: int = 0) -> None:
        """`offset` is how many samples a branched run is ahead of a fresh one."""
        seq_len = config.train.seq_len
        self.rows = [cut_rows(store, seq_len, config.data.packing) for store in corpus.train]
        for rows in self.rows:
            if not len(rows):
                raise UserError(
                    f"The corpus in {rows.store.path} has {rows.store.tokens} training tokens, too few for one "
                    f"sequence of train.seq_len={seq_len}. Add text, or lower train.seq_len."
                )
        self.order = SampleOrder([len(rows) for rows in self.rows], corpus.weights, config.seed)
        self.global_batch, self.offset = config.train.global_batch, offset
        self._ahead: tuple[int, list[tuple[int, int]]] = 0, []  # a first sample, and the rows from there on

    def position(self, step: int) -> int:
        """Samples consumed once `step` is done."""
        return self.offset + step * self.global_batch

    def spans(self, step: int) -> list[tuple[int, int, int]]:
        """(corpus, start, stop) of each row."""
        start, (first, ahead) = self.position(step - 1), self._ahead
        if not first <= start <= first + len(ahead) - self.global_batch:
            count = max(self.global_batch, ORDER_AHEAD)
            first, ahead = self._ahead = start, self.order.rows(np.arange(start, start + count))
        chosen = ahead[start - first :][: self.global_batch]
        return [(corpus, *self.rows[corpus].span(row)) for corpus, row in chosen]

    def read(self, span: tuple[int, int, int]) -> np.ndarray:
        return self.rows[span[0]].store.read(*span[1:])


class Batches(Dataset[Batch]):
    """Indexed by step."""

    def __init__(self, samples: Samples, places: list[range], layout: Layout) -> None:
        self.samples, self.places, self.layout = samples, places, layout

    def __getitem__(self, step: int) -> Batch:
        spans, tensors, total = self.samples.spans(step), [], 0
        for places in self.places:
            rows = [self.samples.read(spans[place]) for place in places]
            tensors.append(self.layout.tensors(rows))
            for place, row in zip(places, rows):
                total += int.from_bytes(hashlib.sha256(place.to_bytes(8) + row.tobytes()).digest()[:8])
        flat = torch.cat(
            [tensor.flatten() for micro in tensors for tensor in micro] or [torch.empty(0, dtype=torch.long)]
        )
        shapes = [[list(tensor.shape) for tensor in micro] for micro in tensors]
        return Batch(flat, shapes, sum(stop - start - 1 for _, start, stop in spans), total % 2**HASH_BITS)


@contextmanager
def read_ahead(batches: Batches, steps: range, data: DataConfig, device: torch.device) -> Iterator[Iterator[Batch]]:
    cuda = device.type == "cuda"
    workers = (2 if cuda else 0) if data.num_workers == "auto" else data.num_workers
    options: dict[str, Any] = {}
    if workers:
        options = {"prefetch_factor": data.prefetch_factor, "persistent_workers": True}
        options |= {"worker_init_fn": signals.die_with_parent, "multiprocessing_context": "fork"}
    # With a generator of its own, the loader draws nothing from the global one.
    loader = DataLoader(
        batches,
        None,
        sampler=steps,
        num_workers=workers,
        pin_memory=cuda and data.pin_memory,
        generator=torch.Generator(),
        **options,
    )
    with signals.shielding_children():
        stream: Any = iter(loader)
    try:
        yield stream
    finally:
        for worker in getattr(stream, "_workers", ()):  # They are deaf to the TERM that Python sends them at exit.
            worker.terminate = worker.kill
        if workers:
            stream._shutdown_workers()
