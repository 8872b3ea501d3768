"""The unit of preparation: a few megabytes of input, tokenized into blocks that outlive a killed job.

How the input is cut into parts never shows in the finished store.
"""

import codecs
import hashlib
import re
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, replace
from pathlib import Path
from typing import IO

import numpy as np

from codsworth.config.schema import DataConfig
from codsworth.data.prepare import remote
from codsworth.data.prepare.documents import LONG, Document, documents, reading
from codsworth.data.prepare.readers import is_json_lines, unescaped
from codsworth.data.prepare.streams import Input, marked_encoding, open_raw
from codsworth.data.store import id_type
from codsworth.data.tokenizer import Tokenizer
from codsworth.errors import UserError, require
from codsworth.files import sha256, sync, write_json

PART_BYTES = 4 * LONG + 2**16  # so that any text file which is split is a long document, even at 4 bytes a character
MOST_PARTS = 16384
BLOCK_TOKENS = 1 << 23
# A run is a document's tokens within one block, and the bytes of text that they came from. It is held out if its draw
# is below the validation share.
RUN = np.dtype([("length", "<i8"), ("draw", "<f8"), ("closed", "?"), ("bytes", "<i8")])
ALWAYS_VAL, ALWAYS_TRAIN = -1.0, 2.0


@dataclass(frozen=True)
class Part:
    index: int
    inputs: tuple[Input, ...]
    is_val: bool

    def summary(self, work: Path) -> Path:
        """Written last: the part is done when this exists."""
        return work / f"{self.index}.json"

    def block(self, work: Path, number: int) -> Path:
        return work / f"{self.index}-{number}.npz"


def plan_parts(train: list[Input], val: list[Input], data: DataConfig) -> list[Part]:
    target = max(PART_BYTES, sum(source.size for source in train) // MOST_PARTS)
    parts: list[Part] = []
    for is_val, inputs in ((True, val), (False, train)):
        group: list[Input] = []
        size = 0
        for source in inputs:
            with reading(source):
                cuts = _cuts(source, data, target) if source.size > target else []
            for start, stop in zip([0, *cuts], [*cuts, None]):
                group.append(replace(source, start=start, stop=stop))
                size += target if cuts else source.size
                if size >= target or (source is inputs[-1] and stop is None):
                    parts.append(Part(len(parts), tuple(group), is_val))
                    group, size = [], 0
    return parts


def _cuts(source: Input, data: DataConfig, target: int) -> list[int]:
    if not remote.local_path(source.name):
        return []
    with open_raw(source) as (raw, decompress):
        if decompress:
            return []
        if source.format == "parquet":
            groups = require("pyarrow.parquet", "data", "A Parquet file").ParquetFile(raw).num_row_groups
            step = max(1, groups * target // source.size)
            return list(range(step, groups, step))
        if codecs.lookup(marked_encoding(raw.read(4)) or data.encoding).name not in ("utf-8", "utf-8-sig"):
            return []
        separator = unescaped(data.separator).encode()
        if source.format == "text" and separator:
            pattern, clearance = rb"\r?\n".join(map(re.escape, separator.split(b"\n"))), 2 * len(separator)
        elif source.format == "text":
            pattern, clearance = rb"[!-~](?= [!-~])|[!-~\x82]\r?\n(?=[!-~\xe4-\xe9])", 0  # as documents.SAFE_CUT
        elif source.format == "json" and is_json_lines(source, data):
            pattern, clearance = b"\n", 0
        else:
            return []
        count = -(-source.size // target)
        cuts = (_next_cut(raw, source.size * index // count, pattern, clearance) for index in range(1, count))
        return [cut for cut in cuts if cut and cut < source.size]


def _next_cut(raw: IO[bytes], offset: int, pattern: bytes, clearance: int) -> int | None:
    """The end of the next match that no earlier match could overlap, which a reader from the start would find too."""
    raw.seek(offset)
    previous = 0
    for match in re.finditer(pattern, raw.read(1 << 18)):
        if match.start() >= previous + clearance:
            return offset + match.end()
        previous = match.end()
    return None


def tokenize(part: Part, data: DataConfig, tokenizer: Tokenizer, work: Path) -> None:
    skipped: Counter[str] = Counter()
    dtype, blocks, total, in_block = id_type(tokenizer.size), 0, 0, 0
    tokens: list[np.ndarray] = []
    runs: list[tuple[int, float, bool, int]] = []

    def flush() -> None:
        nonlocal blocks, in_block
        np.savez(part.block(work, blocks), tokens=np.concatenate(tokens), runs=np.array(runs, RUN))
        sync(part.block(work, blocks))
        blocks, in_block = blocks + 1, 0
        tokens.clear()
        runs.clear()

    for document, ids in _encoded(part, data, tokenizer, skipped):
        tokens.append(ids.astype(dtype))
        draw = int.from_bytes(hashlib.blake2b(tokens[-1].data, digest_size=6).digest()) / 2**48
        draw = ALWAYS_VAL if part.is_val else ALWAYS_TRAIN if document.long else draw
        is_text = isinstance(document.pieces[0], str)
        size = sum(len(piece.encode()) for piece in document.pieces) if is_text else tokenizer.weight(ids)
        runs.append((len(ids), draw, document.closed, size))
        total, in_block = total + len(ids) + document.closed, in_block + len(ids)
        if in_block >= BLOCK_TOKENS or len(runs) >= BLOCK_TOKENS // 32:
            flush()
        if document.closed and not part.is_val and data.max_tokens and total >= data.max_tokens:
            break
    if runs:
        flush()
    digests = {source.name: sha256(Path(source.name)) for source in part.inputs if source.modified and not source.start}
    write_json(part.summary(work), {"blocks": blocks, "tokens": total, "skipped": skipped, "digests": digests})


def _encoded(
    part: Part, data: DataConfig, tokenizer: Tokenizer, skipped: Counter[str]
) -> Iterator[tuple[Document, np.ndarray]]:
    for source in part.inputs:
        for document in documents(source, data, tokenizer.end_id, skipped):
            ids = np.concatenate(document.pieces if source.format == "bin" else tokenizer.encode(document.pieces))
            if source.format == "bin" and ids.max(initial=0) >= tokenizer.size:
                raise UserError(
                    f"{source.name} holds the id {ids.max()}, and the tokenizer has only {tokenizer.size}. "
                    "Set data.tokenizer to the one that made the file."
                )
            yield document, ids
