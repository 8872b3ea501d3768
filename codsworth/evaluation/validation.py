"""Validation loss and bits per byte, with every target counted once however many ranks share the work."""

import math
from collections.abc import Iterator
from dataclasses import dataclass

from codsworth.cluster import signals
from codsworth.cluster.world import World
from codsworth.data.batches import Layout
from codsworth.data.corpus import Corpus
from codsworth.data.packing import cut_rows
from codsworth.data.store import Store
from codsworth.model.kernels import document_mask
from codsworth.model.loss import IGNORE, Objective


@dataclass(frozen=True)
class Validation:
    corpus: Corpus
    seq_len: int
    packing: str
    mask_documents: bool
    max_tokens: int
    batch_rows: int

    def run(self, objective: Objective, world: World) -> dict[str, float]:
        """Every rank must call this. It raises Interrupted on all of them if any got a signal."""
        layout = Layout(self.corpus.tokenizer.end_id, mask_documents=self.mask_documents)
        byte_lengths = self.corpus.tokenizer.byte_lengths
        own = []
        for store, spans in list(self._batches())[world.rank :: world.world_size]:
            if signals.received:
                break
            inputs, targets, *masked = layout.tensors([store.read(*span) for span in spans])
            at = (targets != IGNORE).flatten().nonzero()[:, 0]
            targets = targets.flatten()[at]
            positions = masked[0].to(world.device) if masked else None
            mask = None if positions is None else document_mask(positions)
            inputs, at = inputs.to(world.device), at.to(world.device)
            log_probs, _ = objective.score(inputs, at, targets.to(world.device), positions, mask)
            own.append((-log_probs.double().sum().item(), len(targets), int(byte_lengths[targets.numpy()].sum())))
            world.progress()
        if signals.agreed(world):
            raise signals.Interrupted("Validation stopped on a signal.")
        nats, count, size = (
            math.fsum(column) for column in zip(*(row for share in world.gather(own) for row in share))
        )
        return {"val_loss": nats / count, "val_bpb": nats / math.log(2) / max(size, 1), "n": int(count)}

    def _batches(self) -> Iterator[tuple[Store, list[tuple[int, int]]]]:
        """Each store's first rows, up to its weight's share of max_tokens."""
        for store, weight in zip(self.corpus.val, self.corpus.weights):
            rows = cut_rows(store, self.seq_len, self.packing)
            left = max(1, int(self.max_tokens * weight / sum(self.corpus.weights)))
            spans = []
            for row in range(len(rows)):
                start, stop = rows.span(row)
                spans.append((start, min(stop, start + left + 1)))
                if (left := left - (stop - start - 1)) <= 0:
                    break
            for first in range(0, len(spans), self.batch_rows):
                yield store, spans[first : first + self.batch_rows]
