"""From tokenized blocks to a store's two splits, cut into shards of one size."""

import re
from collections.abc import Iterator
from contextlib import ExitStack
from pathlib import Path
from typing import NamedTuple

import numpy as np

from codsworth.config.schema import DataConfig
from codsworth.data.store import SPLITS, shard_name
from codsworth.data.tokenizer import Tokenizer
from codsworth.errors import UserError
from codsworth.files import sha256, writing
from codsworth.prepare.parts import ALWAYS_TRAIN, ALWAYS_VAL, NEITHER, RUN

SHARD_TOKENS = 1 << 27
FEW_DOCUMENTS = 20  # With fewer, or mostly long ones, no whole document is a fair validation set.
SHORTEST_TAIL = 8  # bytes
LONGEST_WORD = 256  # tokens
_WORD_END = re.compile(r"(?<=\S) |(?<=\S\n)\S|(?<=\w)[。，]")  # Any tokenizer cuts there, and runs begin only there.


class Block(NamedTuple):
    """A file that parts.tokenize wrote."""

    path: Path
    lines: int  # of its file, before its part
    edited: np.ndarray | None = None  # its runs, if a cap or the choice of validation text has changed them

    def load(self, array: str) -> np.ndarray:
        with np.load(self.path) as arrays:
            return arrays[array]

    def runs(self) -> np.ndarray:
        return self.load("runs") if self.edited is None else self.edited


class Split(NamedTuple):
    name: str
    threshold: float  # A run whose draw is below it is held out.

    def holds(self, runs: np.ndarray) -> np.ndarray:
        return ((runs["draw"] < self.threshold) == (self.name == "val")) & (runs["draw"] != NEITHER)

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
        documents += runs["closed"].sum()
        lowest = min(lowest, runs["draw"].min())
        long_excess += runs["bytes"] @ np.where(runs["draw"] == ALWAYS_TRAIN, 1, -1)
    threshold = data.val_fraction
    if data.val_source:
        threshold = 0.0
        blocks = _without_val_documents(blocks)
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
            left -= len(tokens)
    return sha256(path)


def _lay_out(split: Split, blocks: list[Block], folder: Path) -> dict[str, Shard]:
    shards: dict[str, Shard] = {}
    before = np.zeros((3, 1), np.int64)
    with ExitStack() as stack:
        # Each file holds running totals, at the bounds of the documents.
        files = [
            stack.enter_context(writing(folder / f"{split.name}.{kind}")) for kind in ("offsets", "bytes", "hashes")
        ]
        for file in files:
            file.write(bytes(8))
        sources = stack.enter_context(writing(folder / f"{split.name}.sources"))
        begins = True  # whether the next run begins a document
        for block in blocks:
            runs = block.runs()
            if not len(runs := runs[split.holds(runs)]):
                continue
            totals = before + np.cumsum([runs["length"] + runs["closed"], runs["bytes"], runs["hash"]], 1)
            for file, column in zip(files, totals):
                file.write(column[runs["closed"]].astype("<i8").data)
            sources.write((runs["source"][np.append(begins, runs["closed"][:-1])] + block.lines).data)
            begins = runs["closed"][-1]
            position = before[0, 0]
            for index in range(position // SHARD_TOKENS, -(-totals[0, -1] // SHARD_TOKENS)):
                shard = Shard(split, [], index * SHARD_TOKENS - position)
                shards.setdefault(shard_name(split.name, index), shard).blocks.append(block)
            before = totals[:, -1:]
    return shards


def _capped(blocks: list[Block], left: int, tokenizer: Tokenizer) -> Iterator[Block]:
    """Up to the end of the document that reaches `left` tokens. A long document is cut at the cap itself."""
    for block in blocks:
        if (runs := block.runs())["draw"][0] != ALWAYS_VAL:
            ends = np.cumsum(runs["length"] + runs["closed"])
            if ends[-1] >= left:
                runs = runs[: ends.searchsorted(left) + 1]
                length, draw, closed, size, hashed, source = runs[-1].tolist()
                if draw == ALWAYS_TRAIN:
                    kept = min(length, left - (ends[len(runs) - 1] - length - closed))
                    ids = block.load("tokens")[runs["length"][:-1].sum() :][:length]
                    runs[-1] = (kept, draw, True, _bytes_before(kept, ids, size, tokenizer), hashed, source)
                yield block._replace(edited=runs)
                return
            left -= ends[-1]
        yield block


def _without_val_documents(blocks: list[Block]) -> list[Block]:
    """What data.val_source holds is not trained on. If that is all of the text, the store serves only for scoring."""
    held_out = np.concatenate([runs["hash"][runs["draw"] == ALWAYS_VAL] for runs in map(Block.runs, blocks)] or [[]])
    rewritten = []
    left = 0
    for block in blocks:
        runs = block.runs().copy()
        also_val = np.isin(runs["hash"], held_out) & (runs["draw"] >= 0) & (runs["draw"] < 1)
        left += (runs["draw"] >= 0).sum() - also_val.sum()
        runs["draw"][also_val] = NEITHER
        rewritten.append(block._replace(edited=runs) if also_val.any() else block)
    return rewritten if left else blocks


def _with_tails(blocks: list[Block], fraction: float, tokenizer: Tokenizer, of_all: bool) -> list[Block]:
    """Holds out the end of each long document, or of all. The tail keeps the whole document's hash."""
    totals = _document_totals(blocks)
    rewritten = []
    head: int | None = None  # bytes of this document still to go to training; negative once past the cut
    for block in blocks:
        runs = []
        start = 0
        tokens = block.load("tokens")
        for length, draw, closed, size, hashed, source in block.runs().tolist():
            ids = tokens[start : (start := start + length)]
            if begins := head is None:
                total, whole_hash = next(totals)
                if draw != ALWAYS_TRAIN and not of_all:
                    runs.append((length, draw, closed, size, hashed, source))
                    continue
                head = total - max(SHORTEST_TAIL, round(total * fraction)) if total > 2 * SHORTEST_TAIL else total
            assert head is not None
            hashed = whole_hash if closed else 0
            if 0 <= head < size:
                cut = _cut_within(head, ids, size, tokenizer, begins)
                head_size = _bytes_before(cut, ids, size, tokenizer)
                runs += [
                    (cut, ALWAYS_TRAIN, True, head_size, 0, source),
                    (length - cut, ALWAYS_VAL, closed, size - head_size, hashed, source),
                ]
            else:
                runs.append((length, ALWAYS_VAL if head < 0 else ALWAYS_TRAIN, closed, size, hashed, source))
            head = None if closed else head - size
        rewritten.append(block._replace(edited=np.array(runs, RUN)))
    return rewritten


def _cut_within(head: int, ids: np.ndarray, size: int, tokenizer: Tokenizer, begins_document: bool) -> int:
    """The number of tokens up to the last end of a word within `head` of the run's `size` bytes, or of a character."""
    ends = np.cumsum([0, *tokenizer.byte_lengths[ids].tolist()])
    head = round(head * ends[-1] / size)  # A tokenizer may drop text.
    cut = int(ends.searchsorted(head, "right")) - 1
    for at in range(min(cut, len(ids) - 1), max(cut - LONGEST_WORD, 0), -1):
        before = tokenizer.decode(ids[max(at - 4, 0) : at])
        if _WORD_END.match(tokenizer.decode(ids[max(at - 4, 0) : at + 4]), len(before)):
            return at
    if cut < LONGEST_WORD and not begins_document:
        return 0
    while cut > 1 and tokenizer.decode(ids[cut:][:8]).startswith("\ufffd"):
        cut -= 1
    return min(max(cut, 1), len(ids) - 1)


def _bytes_before(cut: int, ids: np.ndarray, size: int, tokenizer: Tokenizer) -> int:
    """The part of a run's `size` bytes that its first `cut` tokens stand for."""
    return round(size * tokenizer.weight(ids[:cut]) / max(1, tokenizer.weight(ids)))


def _document_totals(blocks: list[Block]) -> Iterator[list[int]]:
    """Each document's bytes and hash."""
    totals = np.zeros(2, np.int64)
    for block in blocks:
        for _, _, closed, *of_run, _ in block.runs().tolist():
            totals += of_run
            if closed:
                yield totals.tolist()
                totals[:] = 0
