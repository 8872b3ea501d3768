"""Random files for the readers and the task loader: `PYTHONPATH=tests python tests/data/fuzz.py SECONDS [SEED]`.

A sound file must give back exactly the texts that were written. A damaged one may give anything but a traceback or a
hang. test_fuzz.py runs the first seeds.
"""

import bz2
import csv
import faulthandler
import gzip
import io
import itertools
import json
import lzma
import os
import random
import struct
import sys
import tempfile
import time
from collections import Counter
from pathlib import Path
from unittest.mock import patch

import numpy as np
import pyarrow as pa
import pyarrow.feather
import pyarrow.parquet

from codsworth.config.schema import DataConfig, EvalConfig
from codsworth.errors import UserError
from codsworth.evaluation.items import Item
from codsworth.evaluation.tasks import load_tasks
from codsworth.prepare import records
from codsworth.prepare.documents import documents
from codsworth.prepare.sources import find

WORDS = ["the", "otter", "Zoë", "日本", "😀", "text", "id", "7", "null", "<|endoftext|>", "\u2028", "\x85"]
MARKS = [*" ,;\t|\"'\\\n[]{}:", ", ", "  ", '""', "\n\n"]
SPLINTERS = [
    b'"',
    b",",
    b"\n",
    b"\r",
    b"\0",
    b"\xff",
    b"\xef\xbb\xbf",
    b"[" * 2000,
    b"\\ud800",
    b"9" * 5000,
    b"1.7",
    b"{}",
]
PACKERS = [
    bytes,
    bytes,
    bytes,
    gzip.compress,
    bz2.compress,
    lzma.compress,
    lambda data: pa.compress(data, "zstd", asbytes=True),
]
ENCODINGS = ["utf-8", "utf-8", "utf-8-sig", "utf-16", "utf-32"]


def some_text(draw):
    return "".join(draw.choices(WORDS + MARKS, k=draw.randint(0, 12))) + draw.choice(["kite", "map", "é"])


def saved(text, draw):
    return text.replace("\n", draw.choice(["\n", "\r\n"])).encode(draw.choice(ENCODINGS))


def as_json(texts, draw):
    rows, escape = [{"id": float("nan"), "text": text} for text in texts], draw.random() < 0.5
    if draw.random() < 0.5:
        return "a.json", saved(json.dumps(rows, indent=draw.choice([None, 1]), ensure_ascii=escape), draw)
    return "a.jsonl", saved("".join(json.dumps(row, ensure_ascii=escape) + "\n" for row in rows), draw)


def as_table(texts, draw):
    names = draw.sample(["id", "label"], draw.randint(1, 2))
    names.insert(draw.randint(0, len(names)), "text")
    sink = io.StringIO()
    sink.write(draw.choice(["", "", "An export\n", "Text\n\n", "Made on 3 May, by us\n\n"]))
    quoting = draw.choice([csv.QUOTE_MINIMAL, csv.QUOTE_ALL])
    writer = csv.DictWriter(
        sink, names, "", "ignore", delimiter=draw.choice(",;\t|"), quoting=quoting, lineterminator="\n"
    )
    writer.writeheader()
    writer.writerows(
        {"id": index, "text": text, "label": draw.choice(["a", "text"])} for index, text in enumerate(texts)
    )
    return "a.csv", saved(sink.getvalue(), draw)


def as_plain_text(texts, draw):
    texts[:] = [text.lstrip("\n") for text in texts]
    return "a.txt", saved("\n=====\n".join(texts), draw)


def as_columns(texts, draw):
    sink, parquet = io.BytesIO(), draw.random() < 0.5
    (pyarrow.parquet.write_table if parquet else pyarrow.feather.write_feather)(pa.table({"text": texts}), sink)
    return "a.parquet" if parquet else "a.arrow", sink.getvalue()


def as_megatron(texts, draw):
    texts[:] = [list(text.encode()) for text in texts]
    (code, dtype), lengths = draw.choice([(4, "<i4"), (8, "<u2")]), np.array(list(map(len, texts)), "<i4")
    header = struct.pack("<9sQBQQ", b"MMIDIDX", 1, code, len(texts), len(texts) + 1)
    Path("a.idx").write_bytes(header + lengths.tobytes() + bytes(8 * len(texts)) + np.arange(len(texts) + 1).tobytes())
    return "a.bin", np.concatenate(texts).astype(dtype).tobytes()


def damaged(data, draw):
    for _ in range(draw.randint(1, 3)):
        at = draw.randrange(len(data) + 1)
        insert = draw.choice([b"", draw.randbytes(1), draw.choice(SPLINTERS)])
        data = data[:at] + insert + data[at + draw.choice([0, 1, 1, 9, len(data)]) :]
    return data


def read(name, **keys):
    data, found = DataConfig(separator="=====", **keys), []
    for source in find(name, data).inputs:
        for document in documents(source, data, 0, Counter()):
            (piece,) = document.pieces
            found.append(piece if isinstance(piece, str) else piece.tolist())
    return found


def try_readers(seed):
    """Returns whether the damaged file was refused."""
    draw = random.Random(seed)
    texts = [some_text(draw) for _ in range(draw.randint(1, 6))]
    name, content = draw.choice([as_json, as_table, as_table, as_plain_text, as_columns, as_megatron])(texts, draw)
    pack = draw.choice(PACKERS)
    with patch.object(records, "BLOCK", draw.choice([64, 1 << 20])):
        Path(name).write_bytes(pack(content))
        assert read(name, quotes="always") == texts, seed
        if name == "a.bin" and draw.random() < 0.5:
            Path("a.idx").write_bytes(damaged(Path("a.idx").read_bytes(), draw))
        else:
            Path(name).write_bytes(
                pack(damaged(content, draw)) if draw.random() < 0.7 else damaged(pack(content), draw)
            )
        try:
            read(name, skip_bad=draw.random() < 0.3)
        except UserError as error:
            assert str(error).startswith(("a.", name)), seed
            return True
    return False


def try_tasks(seed):
    draw = random.Random(seed)
    items = [Item(some_text(draw), [some_text(draw) for _ in range(3)], draw.randrange(3)) for _ in range(3)]
    rows = [{name: getattr(item, name) for name in ("context", "choices", "answer")} for item in items]
    settings, file = EvalConfig(tasks=("mine.jsonl",)), Path("mine.jsonl")
    file.write_bytes(saved("\n".join(map(json.dumps, rows)), draw))
    assert load_tasks(settings)["mine"].items == items, seed
    odd = [None, True, 1.5, -1, 1e400, "", "x", "\ud800", [], [[]], [1], {}, 10**30]
    if draw.random() < 0.5:
        file.write_bytes(damaged(file.read_bytes(), draw))
    else:
        rows[1][draw.choice(list(rows[1]))] = draw.choice(odd)
        file.write_text("\n".join(map(json.dumps, rows)))
    try:
        loaded = load_tasks(settings)["mine"].items
    except UserError as error:
        assert "mine.jsonl" in str(error), seed
        return True
    assert all(type(item.answer) is int and isinstance(item.choices[item.answer], str) for item in loaded), seed
    return False


if __name__ == "__main__":
    end, first = time.monotonic() + float(sys.argv[1]), int(sys.argv[2]) if sys.argv[2:] else 0
    with tempfile.TemporaryDirectory() as scratch:
        os.chdir(scratch)
        refused = 0
        for seed in itertools.takewhile(lambda _: time.monotonic() < end, itertools.count(first)):
            faulthandler.dump_traceback_later(30, exit=True)  # a hang
            refused += try_readers(seed) + try_tasks(seed)
    print(f"Seeds {first} to {seed}: {refused:,} damaged files were refused, and none gave a traceback.")
