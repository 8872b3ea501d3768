"""From tokenized blocks to a store's two splits, cut into shards of one size."""

from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

import numpy as np

from codsworth.config.schema import DataConfig
from codsworth.data.store import SPLITS, shard_name
from codsworth.data.tokenizer import Tokenizer
from codsworth.errors import UserError
from codsworth.files import sha256, writing
from codsworth.prepare.parts import ALWAYS_TRAIN, ALWAYS_VAL, RUN

SHARD_TOKENS = 1 << 27
FEW_DOCUMENTS = 20  # With fewer, or mostly long ones, no whole document is a fair validation set.


class Block(NamedTuple):
    """A file that parts.tokenize wrote."""

    path: Path
    edited: np.ndarray | None = None  # its runs, if a cap or the held-out tails have changed them

    def load(self, array: str) -> np.ndarray:
        with np.load(self.path) as arrays:
            return arrays[array]

    def runs(self) -> np.ndarray:
        return self.load("runs") if self.edited is None else self.edited


class Split(NamedTuple):
    name: str
    threshold: float  # A run whose draw is below it is held out.

    def holds(self, runs: np.ndarray) -> np.ndarray:
        return (runs["draw"] < self.threshold) == (self.name == "val")

    def select(self, block: Block, array: str, at_ends: int) -> np.ndarray:
        """One of a block's per-token arrays, cut down to this split's documents, with `at_ends` after each."""
        runs = block.runs()
        chosen = self.holds(runs)
        values = block.load(array)[: runs["length"].sum()][np.repeat(chosen, runs["length"])]
        return np.insert(values, runs["length"][chosen].cumsum()[runs["closed"][chosen]], at_ends)


class Shard(NamedTuple):
    split: Split
    blocks: list[Block]
    skip: int  # tokens of the first block that belong to earlier shards


def plan_shards(blocks: list[Block], data: DataConfig, tokenizer: Tokenizer, folder: Path) -> dict[str, Shard]:
    """Decides each document's split, writes the offsets and masks, and says which blocks make which shard file."""
    if data.max_tokens:
        blocks = list(_capped(blocks, data.max_tokens, tokenizer))
    documents = 0
    lowest = ALWAYS_TRAIN
    long_excess = 0
    for runs in map(Block.runs, blocks):
        documents = documents + runs["closed"].sum()
        lowest = min(lowest, runs["draw"].min())
        long_excess += runs["length"] @ np.where(runs["draw"] == ALWAYS_TRAIN, 1, -1)
    threshold = data.val_fraction
    if data.val_source:
        threshold = 0.0
    elif tokenizer.template or (documents >= FEW_DOCUMENTS and long_excess <= 0):  # A conversation is never cut.
        threshold = max(threshold, np.nextafter(lowest, 1))  # at least one document
    else:
        blocks = _with_tails(blocks, data.val_fraction, tokenizer, documents < FEW_DOCUMENTS)
    splits = [Split(name, threshold) for name in SPLITS]
    train, val = (_lay_out(split, blocks, folder) for split in splits)
    if data.val_source and not val:
        raise UserError(f"data.val_source={data.val_source} holds no text. Check it and data.text_field.")
    if not train and (data.val_source or not val):
        raise UserError(f"data.source={data.source} holds no text. Check it and data.text_field.")
    if not train or not val:
        raise UserError(
            f"data.source={data.source} has too little distinct text to hold some out. Set data.val_source."
        )
    # Where each span of targets starts and stops. No document's end token is a target, so none crosses two blocks.
    for split in splits if tokenizer.template else ():
        position = 0
        with writing(folder / f"{split.name}.mask") as file:
            for block in blocks:
                trained = split.select(block, "trained", False)
                file.write((position + np.flatnonzero(np.diff(trained, prepend=False))).astype("<i8").data)
                position += len(trained)
    return train | val


def write_shard(shard: Shard, end_id: int, path: Path) -> str:
    """Returns its checksum."""
    skip = shard.skip
    left = SHARD_TOKENS
    with writing(path) as file:
        for block in shard.blocks:
            tokens = shard.split.select(block, "tokens", end_id)[skip : skip + left]
            file.write(tokens.data)
            skip = 0
            left = left - len(tokens)
    return sha256(path)


def _lay_out(split: Split, blocks: list[Block], folder: Path) -> dict[str, Shard]:
    shards: dict[str, Shard] = {}
    position = text_position = 0
    with writing(folder / f"{split.name}.offsets") as offsets, writing(folder / f"{split.name}.bytes") as text_offsets:
        offsets.write(bytes(8))
        text_offsets.write(bytes(8))
        for block in blocks:
            runs = block.runs()
            if not len(runs := runs[split.holds(runs)]):
                continue
            ends = position + np.cumsum(runs["length"] + runs["closed"])
            text_ends = text_position + np.cumsum(runs["bytes"])
            offsets.write(ends[runs["closed"]].astype("<i8").data)
            text_offsets.write(text_ends[runs["closed"]].astype("<i8").data)
            for index in range(position // SHARD_TOKENS, -(-ends[-1] // SHARD_TOKENS)):
                shard = Shard(split, [], index * SHARD_TOKENS - position)
                shards.setdefault(shard_name(split.name, index), shard).blocks.append(block)
            position = ends[-1]
            text_position = text_ends[-1]
    return shards


def _capped(blocks: list[Block], left: int, tokenizer: Tokenizer) -> Iterator[Block]:
    """Up to the end of the document that reaches `left` tokens. A long document is cut at the cap itself."""
    for block in blocks:
        if (runs := block.runs())["draw"][0] != ALWAYS_VAL:
            ends = np.cumsum(runs["length"] + runs["closed"])
            if ends[-1] >= left:
                runs = runs[: ends.searchsorted(left) + 1]
                length, draw, closed, size = runs[-1].tolist()
                if draw == ALWAYS_TRAIN:
                    kept = min(length, left - (ends[len(runs) - 1] - length - closed))
                    ids = block.load("tokens")[runs["length"][:-1].sum() :][:length]
                    runs[-1] = (kept, draw, True, _bytes_before(kept, ids, size, tokenizer))
                yield Block(block.path, runs)
                return
            left -= ends[-1]
        yield block


def _with_tails(blocks: list[Block], fraction: float, tokenizer: Tokenizer, of_all: bool) -> list[Block]:
    """Holds out the end of each long document, or of all, from the start of a character on."""
    lengths = _document_lengths(blocks)
    rewritten = []
    head: int | None = None  # tokens of this document still to go to training; negative once past the cut
    for block in blocks:
        runs = []
        start = 0
        tokens = block.load("tokens")
        for length, draw, closed, size in block.runs().tolist():
            if head is None:
                total = next(lengths)
                if draw != ALWAYS_TRAIN and not of_all:
                    runs.append((length, draw, closed, size))
                    start += length
                    continue
                head = max(1, total - max(4, round(total * fraction))) if total > 8 else total
            while 0 <= head < length - 1 and tokenizer.decode(tokens[start + head :][:8]).startswith("\ufffd"):
                head += 1
            if 0 <= head < length:
                head_size = _bytes_before(head, tokens[start : start + length], size, tokenizer)
                runs += [(head, ALWAYS_TRAIN, True, head_size), (length - head, ALWAYS_VAL, closed, size - head_size)]
            else:
                runs.append((length, ALWAYS_VAL if head < 0 else ALWAYS_TRAIN, closed, size))
            start = start + length
            head = None if closed else head - length
        rewritten.append(Block(block.path, np.array(runs, RUN)))
    return rewritten


def _bytes_before(cut: int, ids: np.ndarray, size: int, tokenizer: Tokenizer) -> int:
    """The part of a run's `size` bytes that its first `cut` tokens stand for."""
    return round(size * tokenizer.weight(ids[:cut]) / max(1, tokenizer.weight(ids)))


def _document_lengths(blocks: list[Block]) -> Iterator[int]:
    total = 0
    for block in blocks:
        for length, _, closed, _ in block.runs().tolist():
            total += length
            if closed:
                yield total
                total = 0
