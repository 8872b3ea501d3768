"""One reader for each format. To add a format, write its reader and enter it in READERS and EXTENSIONS."""

import os
import re
import shutil
import tempfile
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from typing import IO, TYPE_CHECKING

from codsworth.config.schema import DataConfig
from codsworth.errors import require
from codsworth.prepare import json_values, records
from codsworth.prepare.docstrings import read_docstrings
from codsworth.prepare.pretokenized import read_bin
from codsworth.prepare.records import (
    CONVERSATION_FIELDS,
    RECORD_MARKS,
    Broken,
    Record,
    content_in,
    match,
    missing,
    prompt_fields,
)
from codsworth.prepare.streams import Input, as_text, open_bytes, open_text, open_unpacked, unpacked_name
from codsworth.prepare.tables import read_table

if TYPE_CHECKING:
    from pyarrow import RecordBatch, Schema

MOST_ROWS = 32  # to decode at once; a file's own figures can understate its rows, when they repeat


def read_text(source: Input, data: DataConfig) -> Iterator[Record]:
    separator = unescaped(data.separator)
    line = 1
    pending = ""
    with open_text(source, data.encoding) as stream:
        while block := stream.read(records.BLOCK):
            if data.format == "auto" and not (source.start or pending or line > 1):
                _check_is_plain_text(source.name, block)
            *documents, pending = (pending + block).split(separator) if separator else [pending + block]
            for document in documents:
                yield Record(line, document)
                line += document.count("\n") + separator.count("\n")
            if (ready := len(pending) - len(separator)) > 0:  # The rest may be the start of a separator.
                yield Record(line, pending[:ready], closed=False)
                line += pending.count("\n", 0, ready)
                pending = pending[ready:]
    yield Record(line, pending, closed=source.stop is None or bool(separator))


def _check_is_plain_text(name: str, opening: str) -> None:
    extension = os.path.splitext(unpacked_name(name))[1].lower()
    declared = re.match(r"(?i)\s*<(\?xml|!doctype|html|doc[ >]|\w+ [^>]{0,200}xmlns)", opening)
    tags = set(re.findall(r"</(\w+)>", opening)) if opening.lstrip()[:1] == "<" and extension not in NOTES else ()
    if declared or len(tags) > 2 or re.fullmatch(r"\.(xml|x?html?|sgml?)", extension):
        raise Broken(
            1,
            "is XML or HTML, and its markup would be trained on. Extract the text first, as WikiExtractor or "
            "trafilatura do, or set data.format=text to keep it",
        )
    if re.match(r'(\{".*\}\n){2}', opening):
        raise Broken(1, "is JSON Lines. Set data.format=json, or data.format=text to train on it as it is")


def unescaped(separator: str | None) -> str:
    return re.sub(r"\\([ntf])", lambda match: {"n": "\n", "t": "\t", "f": "\f"}[match[1]], separator or "")


def read_json(source: Input, data: DataConfig) -> Iterator[Record]:
    values = json_values.by_line if not source.is_whole or is_json_lines(source, data) else json_values.in_sequence
    with open_text(source, data.encoding) as stream:
        for line, value in values(stream):
            yield Record(line, content_in(value, data), fields=value)


def is_json_lines(source: Input, data: DataConfig) -> bool:
    """As opposed to an array, or objects spread over several lines. The extension doesn't tell."""
    with open_text(source, data.encoding) as stream:
        opening = stream.read(records.BLOCK)
    # A line may also be a bare list of messages, unless text_field asks for a field of each one.
    first, _, rest = opening.lstrip().partition("\n")
    if re.match(r'\[\s*\{\s*"(role|from|content|value)"', first) and rest.lstrip().startswith("["):
        return f'"{data.text_field}":'.casefold() not in first.casefold()
    return not re.match(r"\s*(\[|\{[ \t]*\n)", opening)


def read_parquet(source: Input, data: DataConfig) -> Iterator[Record]:
    parquet = require("pyarrow.parquet", "data", "A Parquet file")
    with _seekable(source) as stream:
        file = parquet.ParquetFile(stream, buffer_size=records.BLOCK, pre_buffer=False)
        columns = _columns(file.schema_arrow, data)
        groups = [file.metadata.row_group(number) for number in range(file.num_row_groups)]
        before = sum(group.num_rows for group in groups[: source.start])
        for number in range(len(groups))[source.start : source.stop]:
            group = groups[number]
            rows_in_a_block = records.BLOCK * group.num_rows // max(1, group.total_byte_size)
            batches = file.iter_batches(max(1, min(MOST_ROWS, rows_in_a_block)), [number], columns, use_threads=False)
            yield from _rows(batches, file.schema_arrow, before, data)
            before += group.num_rows


def read_arrow(source: Input, data: DataConfig) -> Iterator[Record]:
    ipc = require("pyarrow.ipc", "data", "An Arrow file")
    with _seekable(source) as stream:
        is_file = stream.read(6) == b"ARROW1"
        stream.seek(0)
        file = ipc.open_file(stream) if is_file else ipc.open_stream(stream)
        batches = map(file.get_batch, range(file.num_record_batches)) if is_file else file
        yield from _rows(batches, file.schema, 0, data)


def _columns(schema: "Schema", data: DataConfig) -> list[str]:
    columns = []
    for name, key in ({data.text_field: "text_field"} | dict.fromkeys(prompt_fields(data), "prompt_field")).items():
        if (column := match(name, schema.names)) is None:
            raise Broken(1, missing(name, schema.names, [one.name for one in schema if "string" in str(one.type)], key))
        if schema.names.count(column) > 1:
            raise Broken(1, f'has two columns called "{name}". Rename one, and name the other in data.{key}')
        columns.append(column)
    others = {*CONVERSATION_FIELDS, *RECORD_MARKS, "split"}
    return columns + [name for name in schema.names if name.lower() in others and name not in columns]


def _rows(batches: Iterable["RecordBatch"], schema: "Schema", row: int, data: DataConfig) -> Iterator[Record]:
    columns = _columns(schema, data)
    unread = dict.fromkeys(schema.names, ...)
    for batch in batches:
        wanted = batch.select(columns)
        wanted.validate(full=True)  # Damaged offsets would otherwise crash the process.
        for start in range(0, len(wanted), MOST_ROWS):
            for fields in wanted.slice(start, MOST_ROWS).to_pylist():
                row += 1
                yield Record(row, content_in(fields, data), fields=unread | fields)


@contextmanager
def _seekable(source: Input) -> Iterator[IO[bytes]]:
    with open_unpacked(source) as (stream, compressed):
        if not compressed:
            yield stream
            return
        with tempfile.TemporaryFile() as copy:
            shutil.copyfileobj(stream, copy)
            copy.seek(0)
            yield copy


def format_by_content(source: Input, data: DataConfig) -> str:
    """For a file that was named outright, but has no known extension."""
    with open_bytes(source) as stream:
        if by_magic := {b"PAR1": "parquet", b"ARRO": "arrow"}.get(stream.peek()[:4]):
            return by_magic
        opening = as_text(stream, source.name, data.encoding).read(4096)
    return "json" if re.match(r'\s*\[?\s*\{\s*"', opening) else "text"


READERS: dict[str, Callable[[Input, DataConfig], Iterator[Record]]] = {
    "text": read_text,
    "json": read_json,
    "csv": read_table,
    "parquet": read_parquet,
    "arrow": read_arrow,
    "bin": read_bin,
    "docstrings": read_docstrings,
}
EXTENSIONS = {
    "text": ".txt .text .md .rst",
    "json": ".jsonl .json .ndjson",
    "csv": ".csv .tsv",
    "parquet": ".parquet",
    "arrow": ".arrow .feather",
    "bin": ".bin .ds .npy",
}


NOTES = (".md", ".rst")
_FORMAT_OF = {extension: kind for kind in EXTENSIONS for extension in EXTENSIONS[kind].split()}


def format_by_extension(name: str) -> str | None:
    return _FORMAT_OF.get(os.path.splitext(unpacked_name(name))[1].lower())
