"""Files that hold ids already: nanoGPT's and llm.c's .bin, Megatron's .bin, nanotron's .ds and Dolma's .npy.

Ids of the wrong width, or of another tokenizer, still decode to something. So whatever metadata there is decides.
"""

import re
import struct
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

import numpy as np

from codsworth import bucket
from codsworth.config.schema import DataConfig
from codsworth.data.tokenizer import Tokenizer
from codsworth.errors import UserError
from codsworth.prepare import records
from codsworth.prepare.records import Record
from codsworth.prepare.streams import Input, open_bytes, refuse_container, unpacked_name

SIDE_FILES = (".idx", ".ds.index", ".ds.metadata", ".ds.loss", "meta.pkl")
LLMC_HEADER = 1024
LLMC_TYPES = {20240520: "<u2", 20240801: "<u4"}
MEGATRON_HEADER = struct.Struct("<9sQBQQ")  # magic, version, type of the ids, sequences, documents + 1
MEGATRON_TYPES = {1: "u1", 2: "i1", 3: "<i2", 4: "<i4", 5: "<i8", 8: "<u2"}


class Layout(NamedTuple):
    dtype: np.dtype
    header: int = 0  # bytes before the first id
    size: int | None = None  # in ids
    ends: np.ndarray = np.empty(0, np.int64)  # where each document stops; without these, only end-of-text ids tell
    tokenizer: str | None = None  # the name that the metadata gives
    assumed: bool = False  # Nothing says how wide the ids are.


def read_bin(source: Input, data: DataConfig) -> Iterator[Record]:
    with open_bytes(source) as stream:
        layout = _layout(source, stream.peek(12)[:12], data)
        position = 0
        stream.read(layout.header)
        while (block := stream.read(records.BLOCK)) and len(block) % layout.dtype.itemsize == 0:
            ids = np.frombuffer(block, layout.dtype)
            start = 0
            first, last = layout.ends.searchsorted([position, position + len(ids)], "right")
            for stop in (layout.ends[first:last] - position).tolist():
                yield Record(1, ids[start:stop])
                start = stop
            yield Record(1, ids[start:], closed=False)
            position += len(ids)
    if block or layout.size not in (None, position):
        raise UserError(f"{source.name} is truncated, or is not a file of token ids. Copy it again.")
    yield Record(1, np.empty(0, layout.dtype))


def check(source: Input, data: DataConfig, tokenizer: Tokenizer) -> None:
    """Refuses a file whose opening shows that it would be misread."""
    with open_bytes(source) as stream:
        head = stream.read(1 << 20)
    layout = _layout(source, head, data)
    head = head[layout.header :]
    ids = np.frombuffer(head, layout.dtype, len(head) // layout.dtype.itemsize)
    # Read as 16-bit, every second half of a 32-bit id is next to nothing.
    looks_wider = len(ids) >= 16 and ids[1::2].max() <= (tokenizer.size - 1) >> 16 and ids[::2].max() > 3
    if layout.assumed and (tokenizer.size > 2**16 or looks_wider):
        cause = "they look wider" if looks_wider else f"the tokenizer's {tokenizer.size:,} do not fit in that"
        raise UserError(
            f"{source.name} has no metadata, so its ids are taken as 16-bit, but {cause}. "
            "Set data.id_type=uint32, or whichever it was written with."
        )
    # An id that ends every document, and stands nowhere else, is the end-of-text id of the file's tokenizer.
    ends = layout.ends[: layout.ends.searchsorted(len(ids), "right")]
    ends = np.unique(ends[ends > 0])
    if len(ends) < 2 or (last := int(ids[ends[0] - 1])) == tokenizer.end_id:
        return
    only_at_ends = np.array_equal(np.flatnonzero(ids[: ends[-1]] == last) + 1, ends)
    is_full_stop = 0 <= last < tokenizer.size and tokenizer.decode([last]) in (".", "。", "\n", ".\n")
    if only_at_ends and not is_full_stop:
        maker = f"={layout.tokenizer}" if layout.tokenizer else " to the one that made the file"
        raise UserError(
            f"The documents of {source.name} end in the id {last}, and this tokenizer ends them in {tokenizer.end_id}. "
            f"Set data.tokenizer{maker}, or data.end_token to the token that was used."
        )


def _layout(source: Input, head: bytes, data: DataConfig) -> Layout:
    path = bucket.copy_of(unpacked_name(source.name), "reading")
    bucket.fetch(path.parent, re.escape(path.stem) + r"\.(idx|ds\.index|ds\.metadata)")
    if path.suffix.lower() == ".ds" and (index := Path(f"{path}.index")).is_file():
        return _nanotron(index, source)
    if (index := path.with_suffix(".idx")).is_file():
        return _megatron(index)
    magic, _, count = struct.unpack("<3i", head[:12].ljust(12, b"\0"))
    if magic in LLMC_TYPES:
        return Layout(np.dtype(LLMC_TYPES[magic]), LLMC_HEADER, count)
    refuse_container(source.name, head)
    if data.id_type == "auto":
        return Layout(np.dtype("<u2"), assumed=True)
    return Layout(np.dtype(data.id_type).newbyteorder("<"))


def _megatron(index: Path) -> Layout:
    """After the header come each sequence's length, each one's offset in bytes, and each document's first sequence."""
    header = np.fromfile(index, "u1", MEGATRON_HEADER.size).tobytes().ljust(MEGATRON_HEADER.size, b"\0")
    magic, version, code, sequences, boundaries = MEGATRON_HEADER.unpack(header)
    if (magic, version) != (b"MMIDIDX\0\0", 1) or code not in MEGATRON_TYPES:
        raise UserError(f"{index} is not Megatron's index of whole-number ids. Copy it again, or move it away.")
    if index.stat().st_size < len(header) + 12 * sequences + 8 * boundaries:
        raise UserError(f"{index} is truncated. Copy it again.")
    lengths = np.fromfile(index, "<i4", sequences, offset=len(header))
    firsts = np.fromfile(index, "<i8", boundaries, offset=len(header) + 12 * sequences)
    if (lengths < 0).any() or (np.diff(firsts, prepend=0, append=sequences) < 0).any():
        raise UserError(f"{index} is damaged. Copy it again.")
    starts = np.concatenate([[0], np.cumsum(lengths, dtype=np.int64)])
    return Layout(np.dtype(MEGATRON_TYPES[code]), size=int(starts[-1]), ends=starts[firsts])


def _nanotron(index: Path, source: Input) -> Layout:
    """The index holds where each document ends. The metadata's first line is TOKENIZER|BYTES_PER_ID."""
    ends = np.fromfile(index, "<i8")
    metadata = index.with_suffix(".metadata")
    first_line = metadata.read_text(errors="replace").partition("\n")[0] if metadata.exists() else ""
    name, _, width = first_line.strip().partition("|")
    count = int(ends[-1]) if len(ends) else 0
    width = width or str(source.size // count if count else 2)
    if width not in ("2", "4") or (np.diff(ends, prepend=0) < 0).any():
        raise UserError(f"{index} does not describe {source.name}. Copy both again, with the .metadata file.")
    return Layout(np.dtype(f"<u{width}"), size=count, ends=ends, tokenizer=name or None)
