"""One reader for each format. To add a format, write its reader and enter it in READERS and EXTENSIONS."""

import csv
import io
import itertools
import json
import re
import shutil
import tempfile
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

import numpy as np

from codsworth.config.schema import DataConfig
from codsworth.data.prepare.streams import Input, open_bytes, open_raw, open_text
from codsworth.errors import require

RECORD_LIMIT = 256 * 2**20  # characters in one JSON or CSV record
BLOCK = 1 << 20
LLMC_HEADER, LLMC_TYPES = 1024, {20240520: "<u2", 20240801: "<u4"}


class Record(NamedTuple):
    line: int
    content: Any  # text, an array of ids, None, or Bad
    closed: bool = True  # False if the document goes on in the next record


class Bad(NamedTuple):
    """A record that data.skip_bad may pass over."""

    problem: str


class Broken(Exception):
    """(line, problem): nothing after this can be read."""


def read_text(source: Input, data: DataConfig) -> Iterator[Record]:
    separator, line, pending = unescaped(data.separator), 1, ""
    with open_text(source, data.encoding) as stream:
        while block := stream.read(BLOCK):
            *documents, pending = (pending + block).split(separator) if separator else [pending + block]
            for document in documents:
                yield Record(line, document)
                line += document.count("\n") + separator.count("\n")
            if (ready := len(pending) - len(separator)) > 0:  # The rest may be the start of a separator.
                yield Record(line, pending[:ready], closed=False)
                line, pending = line + pending.count("\n", 0, ready), pending[ready:]
    yield Record(line, pending, closed=source.stop is None or bool(separator))


def unescaped(separator: str | None) -> str:
    return re.sub(r"\\([ntf])", lambda match: {"n": "\n", "t": "\t", "f": "\f"}[match[1]], separator or "")


def read_json(source: Input, data: DataConfig) -> Iterator[Record]:
    by_line = not source.is_whole or is_json_lines(source, data)
    with open_text(source, data.encoding) as stream:
        for line, value in _json_lines(stream) if by_line else _json_values(stream):
            yield Record(line, _field(value, data.text_field))


def is_json_lines(source: Input, data: DataConfig) -> bool:
    """As opposed to an array, or objects spread over several lines. The extension doesn't tell."""
    with open_text(source, data.encoding) as stream:
        return not re.match(r"\s*(\[|\{[ \t]*\n)", stream.read(4096))


def _json_lines(stream: io.TextIOWrapper) -> Iterator[tuple[int, Any]]:
    for number, line in enumerate(_lines(stream), 1):
        if line := line.lstrip("\ufeff").strip():  # Files joined with cat keep each one's byte-order mark.
            try:
                yield number, json.loads(line, strict=False)
            except (ValueError, RecursionError) as error:
                yield number, Bad(f"is not valid JSON ({getattr(error, 'msg', error)}). Fix that line")


def _json_values(stream: io.TextIOWrapper) -> Iterator[tuple[int, Any]]:
    decoder, between = json.JSONDecoder(strict=False), re.compile(r"[\s,]*")
    text, at, line, in_array, ended = "", 0, 1, False, False
    while True:
        start = between.match(text, at).end()  # type: ignore[union-attr]
        line, at = line + text.count("\n", at, start), start
        if text[at : at + 1] == ("]" if in_array else "["):
            in_array, at = not in_array, at + 1
            continue
        if at == len(text) and ended:
            if in_array:
                raise Broken(line, "ends inside its JSON array. The file is truncated; copy it again")
            return
        try:
            value, stop = decoder.raw_decode(text, at)
        except json.JSONDecodeError as error:
            if ended or not (error.msg.startswith("Unterminated") or error.pos > len(text) - 16):
                line += text.count("\n", at, error.pos)
                raise Broken(line, f"is not valid JSON ({error.msg}). Fix that line") from None
            _check_size(line, len(text) - at)
            more = stream.read(min(max(BLOCK, len(text) - at), RECORD_LIMIT + 1 - (len(text) - at)))
            text, at, ended = text[at:] + more, 0, not more
            continue
        yield line, value
        line, at = line + text.count("\n", at, stop), stop


def _field(value: Any, name: str) -> Any:
    if isinstance(value, str | Bad) or value is None:
        return value
    if not isinstance(value, dict):
        return Bad("is not a JSON object. Fix that line")
    key, (outer, _, inner) = _match(name, value), name.partition(".")
    if key is None and inner and isinstance(value.get(outer), dict):
        return _field(value[outer], inner)
    if key is None:
        return Bad(_missing(name, value, [key for key in value if isinstance(value[key], str)]))
    if isinstance(value[key], str | None):
        return value[key]
    return Bad(f'has a field "{key}" that is not text. Set data.text_field to one that is')


def _match(name: str, names: Any) -> str | None:
    if name in names:
        return name
    return next((found for found in names if found.strip().casefold() == name.casefold()), None)


def _missing(name: str, names: Iterable[str], likely: list[str]) -> str:
    found = ", ".join(key[:40] for key in itertools.islice(names, 12))
    guess = next((key for key in likely if key.lower() in ("content", "body", "document")), (likely or ["NAME"])[0])
    return f'has no field "{name}" (found: {found}). Set data.text_field={guess[:40]}'


def read_csv(source: Input, data: DataConfig) -> Iterator[Record]:
    csv.field_size_limit(RECORD_LIMIT)
    with open_text(source, data.encoding) as stream:
        lines = _lines(stream)
        try:
            first, delimiter, spaced, header, column = _csv_header(lines, data.text_field)
        except KeyError as error:
            yield Record(error.args[0], Bad(error.args[1]))
            return
        quoting: Any = csv.QUOTE_MINIMAL if data.quotes else csv.QUOTE_NONE
        rows = csv.reader(lines, delimiter=delimiter, quoting=quoting, skipinitialspace=spaced, strict=True)
        while True:
            line = first + rows.line_num + 1
            try:
                row = next(rows, None)
            except csv.Error as error:
                _check_size(line, RECORD_LIMIT + 1 if "field limit" in str(error) else 0)
                yield Record(line, Bad(f"has a stray quote ({error}). If quotes are just text, set data.quotes=false"))
                continue
            if row is None:
                return
            if not any(map(str.strip, row)) or row == header:
                continue
            if len(row) <= column or any(map(str.strip, row[len(header) :])):
                yield Record(
                    line, Bad(f"has {len(row)} cells under {len(header)} columns. Quote cells that hold {delimiter!r}")
                )
            else:
                yield Record(line, row[column])


def _csv_header(lines: Iterator[str], name: str) -> tuple[int, str, bool, list[str], int]:
    """The first line that has the column under some delimiter, which passes over any title above it.

    Returns its number, the delimiter, whether a space follows that, its cells and the column.
    """
    seen = []
    for number, line in enumerate(itertools.islice(lines, 20), 1):
        for delimiter in ",;\t|":
            cells = next(csv.reader([line[:BLOCK]], delimiter=delimiter, skipinitialspace=True), [])
            if (key := _match(name, cells)) is not None:
                return number, delimiter if len(cells) > 1 else "\x1f", f"{delimiter} " in line, cells, cells.index(key)
            seen.append((number, cells))
    number, cells = next(((n, cells) for n, cells in seen if len(cells) > 1), seen[0] if seen else (1, []))
    raise KeyError(number, _missing(name, cells, cells))


def _lines(stream: io.TextIOWrapper) -> Iterator[str]:
    for number, line in enumerate(iter(lambda: stream.readline(RECORD_LIMIT + 1), ""), 1):
        _check_size(number, len(line))
        yield line


def _check_size(line: int, characters: int) -> None:
    if characters > RECORD_LIMIT:
        raise Broken(
            line, f"has a record above the limit of {RECORD_LIMIT >> 20} MiB. Split it, or save it as plain text"
        )


def read_parquet(source: Input, data: DataConfig) -> Iterator[Record]:
    parquet = require("pyarrow.parquet", "data", "A Parquet file")
    with _seekable(source) as stream:
        file = parquet.ParquetFile(stream, buffer_size=BLOCK, pre_buffer=False)
        column, groups = _column(file.schema_arrow, data.text_field), range(file.num_row_groups)
        before = sum(file.metadata.row_group(group).num_rows for group in groups[: source.start])
        batches = file.iter_batches(256, groups[source.start : source.stop], [column], use_threads=False)
        yield from _rows(batches, column, before)


def read_arrow(source: Input, data: DataConfig) -> Iterator[Record]:
    ipc = require("pyarrow.ipc", "data", "An Arrow file")
    with _seekable(source) as stream:
        is_file = stream.read(6) == b"ARROW1"
        stream.seek(0)
        file = ipc.open_file(stream) if is_file else ipc.open_stream(stream)
        batches = map(file.get_batch, range(file.num_record_batches)) if is_file else file
        yield from _rows(batches, _column(file.schema, data.text_field), 0)


def _column(schema: Any, name: str) -> str:
    textual = [field.name for field in schema if "string" in str(field.type)]
    if (column := _match(name, schema.names)) is None:
        raise Broken(1, _missing(name, schema.names, textual))
    return column


def _rows(batches: Iterable[Any], column: str, before: int) -> Iterator[Record]:
    values = (value for batch in batches for value in batch.column(column).to_pylist())
    for row, value in enumerate(values, before + 1):
        yield Record(row, _field({column: value}, column))


@contextmanager
def _seekable(source: Input) -> Iterator[Any]:
    with open_raw(source) as (raw, decompress):
        if not decompress:
            yield raw
            return
        with tempfile.TemporaryFile() as copy:
            shutil.copyfileobj(decompress(raw), copy)
            copy.seek(0)
            yield copy


def read_bin(source: Input, data: DataConfig) -> Iterator[Record]:
    """nanoGPT's bare 16-bit ids, or llm.c's after a header. The end-of-text ids inside mark the documents."""
    with open_bytes(source) as stream:
        magic, _, count = np.frombuffer(stream.peek(12)[:12].ljust(12, b"\0"), "<i4").tolist()
        dtype, expected, read = np.dtype(LLMC_TYPES.get(magic, "<u2")), None, 0
        if magic in LLMC_TYPES:
            stream.read(LLMC_HEADER)
            expected = count
        while (block := stream.read(BLOCK)) and len(block) % dtype.itemsize == 0:
            read += len(block) // dtype.itemsize
            yield Record(1, np.frombuffer(block, dtype), closed=False)
    if block or expected not in (None, read):
        raise Broken(1, "is truncated, or is not a file of token ids. Copy it again")
    yield Record(1, np.empty(0, dtype))


def sniff_format(source: Input, data: DataConfig) -> str:
    """For a file that was named outright but has no known extension."""
    with open_bytes(source) as stream:
        if magic := {b"PAR1": "parquet", b"ARRO": "arrow"}.get(stream.read(4)):
            return magic
    with open_text(source, data.encoding) as text:
        return "json" if re.match(r'\s*\[?\s*\{\s*"', text.read(4096)) else "text"


READERS: dict[str, Callable[[Input, DataConfig], Iterator[Record]]] = {
    "text": read_text,
    "json": read_json,
    "csv": read_csv,
    "parquet": read_parquet,
    "arrow": read_arrow,
    "bin": read_bin,
}
EXTENSIONS = (
    dict.fromkeys((".txt", ".text", ".md", ".rst"), "text")
    | dict.fromkeys((".jsonl", ".json", ".ndjson"), "json")
    | dict.fromkeys((".csv", ".tsv"), "csv")
    | dict.fromkeys((".arrow", ".feather"), "arrow")
    | {".parquet": "parquet", ".bin": "bin"}
)
