"""Which places in an epoch's order make up a rank's batch at each step. Pure arithmetic."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Protocol


class Shares(Protocol):
    def __len__(self) -> int:
        """This rank's steps in one epoch."""

    def places(self, step: int) -> Sequence[int]:
        """Steps count from 0."""


class RankBatches:
    """Every rank takes `batch_size` samples a step, so a step's batch grows with the world."""

    def __init__(self, size: int, batch_size: int, drop_last: bool, fill: bool, rank: int, world_size: int) -> None:
        self.size, self.batch_size, self.fill, self.rank, self.world_size = size, batch_size, fill, rank, world_size
        self.full, rest = divmod(size, batch_size * world_size)
        self.steps = self.full + bool(rest and not drop_last)
        if self.steps > self.full > 0 and rest < world_size and batch_size > 1:
            self.full -= 1  # The last two steps share their samples, so that no rank goes without.

    def __len__(self) -> int:
        goes_without = self.steps and not self.fill and not self.places(self.steps - 1)
        return self.steps - bool(goes_without)

    def places(self, step: int) -> range:
        slot = step * self.world_size + self.rank
        if step < self.full:
            return range(slot * self.batch_size, (slot + 1) * self.batch_size)
        # What the full steps leave over is dealt out to the remaining slots in turn.
        full_slots, last_slots = self.full * self.world_size, (self.steps - self.full) * self.world_size
        return range(full_slots * self.batch_size + slot - full_slots, self.size, last_slots)


@dataclass(frozen=True)
class GlobalBatches:
    """A step takes the next `global_batch` samples, however many ranks share them."""

    size: int
    global_batch: int
    micro_batch: int
    same_micro_batches: bool
    drop_last: bool
    rank: int
    world_size: int

    def __len__(self) -> int:
        return self.size // self.global_batch if self.drop_last else -(-self.size // self.global_batch)

    def places(self, step: int) -> Sequence[int]:
        batch = range(self.size)[step * self.global_batch : (step + 1) * self.global_batch]
        if self.same_micro_batches:  # Cut first, and then dealt out in turn.
            own_starts = range(0, len(batch), self.micro_batch)[self.rank :: self.world_size]
            return [place for start in own_starts for place in batch[start : start + self.micro_batch]]
        return batch[len(batch) * self.rank // self.world_size : len(batch) * (self.rank + 1) // self.world_size]
