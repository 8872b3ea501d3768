"""Files of ids are read by their own metadata, or refused."""

import struct
from collections import Counter
from pathlib import Path

import numpy as np
import pytest
from tokenizers import Tokenizer as Backend
from tokenizers import models

from codsworth.config.schema import DataConfig
from codsworth.data.tokenizer import Tokenizer, byte_tokenizer
from codsworth.errors import UserError
from codsworth.prepare import pretokenized
from codsworth.prepare.documents import documents
from codsworth.prepare.sources import find

ROWS = [list(text.encode()) for text in ("the otter", "found a kite", "and a map")]


def read(source=".", tokenizer=None, **keys):
    data, tokenizer = DataConfig(**keys), tokenizer or byte_tokenizer()
    (file,) = find(source, data).inputs
    pretokenized.check(file, data, tokenizer)
    return [document.pieces[0].tolist() for document in documents(file, data, tokenizer.end_id, Counter())]


def write_megatron(sequences, firsts, code=4, dtype="<i4"):
    lengths = np.array(list(map(len, sequences)), "<i4")
    header = struct.pack("<9sQBQQ", b"MMIDIDX", 1, code, len(lengths), len(firsts))
    pointers = (np.cumsum(lengths) - lengths) * np.dtype(dtype).itemsize
    Path("a.idx").write_bytes(header + lengths.tobytes() + pointers.tobytes() + np.array(firsts, "<i8").tobytes())
    np.concatenate(sequences).astype(dtype).tofile("a.bin")


def write_nanotron(rows, width):
    np.concatenate(rows).astype(f"<u{width}").tofile("a.ds")
    np.cumsum(list(map(len, rows))).astype("<u8").tofile("a.ds.index")
    Path("a.ds.metadata").write_text(f"owner/maker|{width}\n33\n33.0 T")


@pytest.mark.parametrize("end", [[256], []])
@pytest.mark.parametrize(("code", "dtype"), [(4, "<i4"), (8, "<u2")])
def test_megatrons_index_gives_the_width_and_the_documents(code, dtype, end):
    write_megatron([ROWS[0] + end, ROWS[1][:5], ROWS[1][5:] + end, ROWS[2] + end], [0, 1, 3, 4], code, dtype)
    assert read() == read(format="bin") == ROWS


@pytest.mark.parametrize("width", [2, 4])
def test_nanotrons_metadata_does_too(width):
    write_nanotron([[*row, 256] for row in ROWS], width)
    assert read() == ROWS


def test_another_tokenizers_file_or_a_short_one_is_refused():
    write_nanotron([[*row, 2] for row in ROWS], 2)
    with pytest.raises(UserError, match=r"end in the id 2.*data\.tokenizer=owner/maker"):
        read("a.ds")
    write_megatron(ROWS, range(4))
    Path("a.bin").write_bytes(Path("a.bin").read_bytes()[:-4])
    with pytest.raises(UserError, match="truncated"):
        read("a.bin")


def test_a_width_that_nothing_states_is_not_guessed_wrong():
    ids = np.concatenate([[*row, 256] for row in ROWS])
    ids.astype("<u4").tofile("a.bin")
    with pytest.raises(UserError, match=r"data\.id_type=uint32"):
        read()
    assert read(id_type="uint32") == ROWS
    ids.astype("<u2").tofile("a.bin")
    large = Tokenizer(Backend(models.WordLevel({"a": 0, "</s>": 256, "z": 70_000}, "a")), 256)
    with pytest.raises(UserError, match="70,001 do not fit"):
        read(tokenizer=large)
    assert read(tokenizer=large, id_type="uint16") == ROWS
