"""From tokenized blocks to a store's two splits, cut into shards of one size."""

from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from codsworth.config.schema import DataConfig
from codsworth.data.manifest import SPLITS, shard_name
from codsworth.data.tokenizer import Tokenizer
from codsworth.files import sha256, write_json
from codsworth.prepare.parts import ALWAYS_TRAIN, ALWAYS_VAL, RUN, writing

SHARD_TOKENS = 1 << 27
FEW_DOCUMENTS = 20  # With fewer, or mostly long ones, no whole document is a fair validation share.
Segment = tuple[Path, np.ndarray | None]  # a block, and its runs if they differ from those stored


@dataclass(frozen=True)
class Shard:
    split: str
    index: int
    segments: list[Segment]
    skip: int  # tokens of the first segment that belong to earlier shards
    threshold: float

    def summary(self, work: Path) -> Path:
        return work / f"{self.split}-{self.index}.json"


def plan_shards(blocks: list[Path], data: DataConfig, tokenizer: Tokenizer, folder: Path) -> list[Shard]:
    """Decide each document's split, write the offsets, and say which blocks make which shard."""
    segments = _capped(blocks, data.max_tokens, tokenizer)
    documents, lowest, long_excess = 0, ALWAYS_TRAIN, 0
    for runs in map(_runs, segments):
        documents, lowest = documents + int(runs["closed"].sum()), min(lowest, runs["draw"].min())
        long_excess += int(runs["length"] @ np.where(runs["draw"] == ALWAYS_TRAIN, 1, -1))
    threshold = 0.0 if data.val_source else data.val_fraction
    may_cut = not tokenizer.template  # The tail of a conversation means nothing without its beginning.
    if not data.val_source and may_cut and (documents < FEW_DOCUMENTS or long_excess > 0):
        segments = _with_tails(segments, data.val_fraction, tokenizer, documents < FEW_DOCUMENTS)
    elif not data.val_source:
        threshold = max(threshold, np.nextafter(lowest, 1))  # at least one document
    for split in SPLITS if tokenizer.template else ():
        _write_mask(split, segments, threshold, folder)
    return [shard for split in SPLITS for shard in _lay_out(split, segments, threshold, folder)]


def write_shard(shard: Shard, tokenizer: Tokenizer, folder: Path, work: Path) -> None:
    path, skip, left = folder / shard_name(shard.split, shard.index), shard.skip, SHARD_TOKENS
    with writing(path) as file:
        for segment in shard.segments:
            tokens = _in_split(segment, "tokens", tokenizer.end_id, shard.split, shard.threshold)[skip : skip + left]
            file.write(tokens.data)
            skip, left = 0, left - len(tokens)
    write_json(shard.summary(work), {"sha256": sha256(path), "tokens": SHARD_TOKENS - left})


def _write_mask(split: str, segments: list[Segment], threshold: float, folder: Path) -> None:
    """Where each stretch of targets starts and stops. No document's end token is a target, so none spans two blocks."""
    position = 0
    with writing(folder / f"{split}.mask") as file:
        for segment in segments:
            trained = _in_split(segment, "trained", False, split, threshold)
            edges = position + np.flatnonzero(np.diff(trained, prepend=False))
            file.write(edges.astype("<i8").tobytes())
            position += len(trained)


def _in_split(segment: Segment, array: str, at_ends: int, split: str, threshold: float) -> np.ndarray:
    """A block's array with a value for each token, cut down to one split's documents, with `at_ends` after each."""
    runs = _runs(segment)
    chosen = _chosen(runs, split, threshold)
    with np.load(segment[0]) as block:
        values = block[array][: runs["length"].sum()][np.repeat(chosen, runs["length"])]
    ends = np.cumsum(runs["length"][chosen])[runs["closed"][chosen]]
    return np.insert(values, ends, at_ends)


def _lay_out(split: str, segments: list[Segment], threshold: float, folder: Path) -> list[Shard]:
    shards: list[Shard] = []
    position = text_position = 0
    with writing(folder / f"{split}.offsets") as offsets, writing(folder / f"{split}.bytes") as text_offsets:
        offsets.write(bytes(8))
        text_offsets.write(bytes(8))
        for segment in segments:
            runs = _runs(segment)
            runs = runs[_chosen(runs, split, threshold)]
            ends = position + np.cumsum(runs["length"] + runs["closed"])
            offsets.write(ends[runs["closed"]].astype("<u8").tobytes())
            text_ends = text_position + np.cumsum(runs["bytes"])
            text_offsets.write(text_ends[runs["closed"]].astype("<u8").tobytes())
            text_position += int(runs["bytes"].sum())
            stop = int(ends[-1]) if len(ends) else position
            for index in range(position // SHARD_TOKENS, -(-stop // SHARD_TOKENS)) if stop > position else ():
                if index == len(shards):
                    shards.append(Shard(split, index, [], index * SHARD_TOKENS - position, threshold))
                shards[index].segments.append(segment)
            position = stop
    return shards


def _capped(blocks: list[Path], max_tokens: int | None, tokenizer: Tokenizer) -> list[Segment]:
    """Up to the end of the document that reaches the cap. A long document is cut at the cap itself."""
    segments: list[Segment] = []
    left = max_tokens
    for block in blocks:
        if left is not None and (runs := _runs((block, None)))["draw"][0] != ALWAYS_VAL:
            ends = np.cumsum(runs["length"] + runs["closed"])
            if ends[-1] >= left:
                runs = runs[: np.searchsorted(ends, left) + 1]
                if runs["draw"][-1] == ALWAYS_TRAIN:
                    length, _, _, size = runs[-1].tolist()
                    kept = min(length, left - (ends[len(runs) - 2] if len(runs) > 1 else 0))
                    ids = _tokens(block)[runs["length"][:-1].sum() :][:length]
                    runs[-1] = (kept, ALWAYS_TRAIN, True, _bytes_before(kept, ids, size, tokenizer))
                return [*segments, (block, runs)]
            left -= int(ends[-1])
        segments.append((block, None))
    return segments


def _with_tails(segments: list[Segment], fraction: float, tokenizer: Tokenizer, of_all: bool) -> list[Segment]:
    """Hold out the end of each long document, or of all, from the start of a character on."""
    lengths = _document_lengths(segments)
    rewritten: list[Segment] = []
    head: int | None = None  # tokens of this document still to go to training; negative once past the cut
    for segment in segments:
        runs, start, tokens = [], 0, _tokens(segment[0])
        for length, draw, closed, size in _runs(segment).tolist():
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
            start, head = start + length, None if closed else head - length
        rewritten.append((segment[0], np.array(runs, RUN)))
    return rewritten


def _bytes_before(cut: int, ids: np.ndarray, size: int, tokenizer: Tokenizer) -> int:
    """The share of a run's `size` bytes that its first `cut` tokens stand for."""
    return round(size * tokenizer.weight(ids[:cut]) / max(1, tokenizer.weight(ids)))


def _document_lengths(segments: list[Segment]) -> Iterator[int]:
    total = 0
    for segment in segments:
        for length, _, closed, _ in _runs(segment).tolist():
            total += length
            if closed:
                yield total
                total = 0


def _chosen(runs: np.ndarray, split: str, threshold: float) -> np.ndarray:
    return (runs["draw"] < threshold) == (split == "val")


def _runs(segment: Segment) -> np.ndarray:
    if segment[1] is not None:
        return segment[1]
    with np.load(segment[0]) as block:
        return block["runs"]


def _tokens(path: Path) -> np.ndarray:
    with np.load(path) as block:
        return block["tokens"]
