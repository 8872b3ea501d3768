"""CSV and TSV. Neither says where its header is or what a quote means, so what reads two ways is refused."""

import csv
import itertools
import re
from collections.abc import Iterator
from typing import NamedTuple

from codsworth.config.schema import DataConfig
from codsworth.prepare import records
from codsworth.prepare.records import Bad, Broken, Record, content_in, match, missing
from codsworth.prepare.streams import Input, open_text

DELIMITERS = ",;\t|"
NO_DELIMITER = "\x1f"  # for a table of one column, whose commas are text
HEADER_WITHIN = 20  # lines
ROWS_TO_COMPARE = 20
_NUMBER = re.compile(r"\s*-?\d+(\.\d+)?\s*")


class Header(NamedTuple):
    line: int
    delimiter: str
    cells: list[str]
    column: int  # the one that holds the text
    spaced: bool  # A space follows the delimiter, and is no part of the text.


def read_table(source: Input, data: DataConfig) -> Iterator[Record]:
    csv.field_size_limit(records.RECORD_LIMIT)
    passed = (data.header_line or 1) - 1
    with open_text(source, data.encoding) as stream:
        lines = itertools.islice(records.lines(stream), passed, None)
        top = list(itertools.islice(lines, 1 if data.header_line else HEADER_WITHIN))
        if header := _find_header(top, data.text_field):
            yield from _texts(itertools.chain(top[header.line :], lines), passed + header.line, header, data)
        else:
            yield from _all_bad(top, lines, passed, data.text_field)


def _cells(line: str, delimiter: str) -> list[str]:
    return next(csv.reader([line[: records.BLOCK]], delimiter=delimiter, skipinitialspace=True), [])


def _find_header(top: list[str], name: str) -> Header | None:
    """The first line that has the column under some delimiter, which passes over any title above it."""
    found = [header for number, line in enumerate(top, 1) if (header := _as_header(number, line, name))]
    if not found:
        return None
    header = found[0]
    if len(header.cells) == 1:  # It may be a title that happens to be the column's name.
        header = next((wide for wide in found if len(wide.cells) > 1 and _heads_a_table(wide, top)), header)
    if above := _header_above(header, top):
        cells = _cells(top[above - 1], header.delimiter)
        advice = f"If the header is line {header.line}, set data.header_line={header.line}"
        raise Broken(above, f"{missing(name, cells, cells)}. {advice}")
    if header.cells.count(header.cells[header.column]) > 1:
        raise Broken(header.line, f'has two columns called "{name}". Rename one, and name the other in data.text_field')
    return header


def _as_header(number: int, line: str, name: str) -> Header | None:
    for delimiter in DELIMITERS:
        cells = _cells(line, delimiter)
        if (key := match(name, cells)) is not None:
            column = cells.index(key)
            if len(cells) == 1:
                return Header(number, NO_DELIMITER, cells, column, spaced=False)
            as_written = line.split(delimiter)
            return Header(number, delimiter, cells, column, as_written[max(column, 1)].startswith(" "))
    return None


def _heads_a_table(header: Header, top: list[str]) -> bool:
    if header.spaced and top[header.line - 2].strip():  # prose, as in "images, text, and sound"
        return False
    row = next((line for line in top[header.line :] if line.strip()), "")
    return len(_cells(row, header.delimiter)) == len(header.cells) or '"' in row


def _header_above(header: Header, top: list[str]) -> int | None:
    """The line of the true header, if this one looks like a row of data that happens to hold the column's name."""

    def is_row(line: str) -> bool:
        cells = _cells(line, header.delimiter)
        if len(header.cells) == 1:
            return bool(re.fullmatch(r"[a-z_]+", line.strip()))  # A title has capitals or spaces.
        is_prose = f"{header.delimiter} " in line and not header.spaced and line is top[0]
        return len(cells) == len(header.cells) and sum(map(bool, cells)) > 1 and not is_prose

    above = top[: header.line - 1]
    first_row = next((number for number, line in enumerate(above, 1) if is_row(line)), None)
    set_apart = any(not line.strip(f"{header.delimiter} \n") for line in above[first_row:])
    return None if set_apart and not any(map(_NUMBER.fullmatch, header.cells)) else first_row


def _all_bad(top: list[str], rest: Iterator[str], passed: int, name: str) -> Iterator[Record]:
    """Without the column every row is lost, and data.skip_bad must count each."""
    readings = [(n, delimiter, _cells(line, delimiter)) for n, line in enumerate(top, 1) for delimiter in DELIMITERS]
    number, delimiter, cells = next((one for one in readings if len(one[2]) > 1), (readings or [(1, ",", [])])[0])
    rows = csv.reader(itertools.chain(top[number:], rest), delimiter=delimiter)
    bad = Record(passed + number, Bad(missing(name, cells, cells)))
    yield bad  # for the first row, or for a file that has none
    yield from (bad for _ in itertools.islice(filter(any, rows), 1, None))


def _texts(lines: Iterator[str], before: int, header: Header, data: DataConfig) -> Iterator[Record]:
    rows = _rows(lines, before, header, data)
    opening = list(itertools.islice(rows, ROWS_TO_COMPARE))
    # Some programs end every row with a delimiter. An empty cell more in only some rows means that cells have shifted.
    usual = min((len(row) for _, row in opening if not isinstance(row, Bad)), default=0)
    for line, row in itertools.chain(opening, rows):
        if isinstance(row, Bad):
            yield Record(line, row)
        elif _has_shifted(row, header, usual):
            problem = f"has {len(row)} cells under {len(header.cells)} columns"
            yield Record(line, Bad(f"{problem}. Quote cells that hold {header.delimiter!r}"))
        else:
            fields = dict(zip(header.cells, row))
            yield Record(line, content_in(fields, data) if data.prompt_field else row[header.column], fields=fields)


def _has_shifted(row: list[str], header: Header, usual: int) -> bool:
    width = len(header.cells)
    if len(row) <= header.column or any(map(str.strip, row[width:])):
        return True
    if header.column == width - 1 or len(row) == header.column + 1:
        return False
    # As in "Hello, world", where the rest of the text lands in the next cell, with its space.
    spills = row[header.column + 1].startswith(" ") and bool(row[header.column + 1].strip())
    is_unnamed = not header.cells[header.column + 1]
    return len(row) > max(width, usual) or (spills and (len(row) > width or is_unnamed))


def _rows(lines: Iterator[str], before: int, header: Header, data: DataConfig) -> Iterator[tuple[int, list[str] | Bad]]:
    """Each row with its first line's number, but for empty rows and repeats of the header."""
    written: list[str] = []  # the lines of the current row

    def noting() -> Iterator[str]:
        for line in lines:
            written.append(line)
            yield line

    reader = csv.reader(
        noting(),
        delimiter=header.delimiter,
        quoting=csv.QUOTE_MINIMAL if data.quotes else csv.QUOTE_NONE,
        skipinitialspace=header.spaced,
        strict=True,
    )
    while True:
        line = before + reader.line_num + 1
        written.clear()
        try:
            row = next(reader, None)
        except csv.Error as error:
            records.check_size(line, records.RECORD_LIMIT + 1 if "field limit" in str(error) else 0)
            problem = f"has a stray quote ({error}). If quotes are just text, set data.quotes=false"
            if len(written) > 1:  # Nobody can say how many rows the quote has swallowed.
                raise Broken(line, problem) from None
            yield line, Bad(problem)
            continue
        if row is None:
            return
        if len(written) > 1 and data.quotes != "always" and _are_rows(written, header):
            raise Broken(
                line,
                f"opens a quote that joins {len(written)} lines, each of which looks like a row. If quotes are just "
                "text, set data.quotes=false; if that is one cell, set data.quotes=always",
            )
        if any(map(str.strip, row)) and [cell.lstrip(" ") for cell in row] != header.cells:
            if header.spaced and written[0].startswith(" ") and written[0].lstrip(" ").startswith(row[0]):
                row[0] = written[0].partition(header.delimiter)[0]  # No delimiter precedes this indentation.
            yield line, row


def _are_rows(written: list[str], header: Header) -> bool:
    """Whether lines that a pair of quotes has joined would each be a sound row if the quotes were text."""
    rows = [line.rstrip("\n").split(header.delimiter) for line in written if line.strip()]
    if any(len(row) != len(header.cells) for row in rows):
        return False
    others = [cells for column, cells in enumerate(zip(*rows)) if column != header.column]
    # Text seldom has a tab in every line, except as indentation. Under other delimiters it takes a column of ids.
    telling = re.compile(r'[^"]*[^"\s][^"]*' if header.delimiter == "\t" else r"[\w.-]*\d")
    return any(all(map(telling.fullmatch, cells)) for cells in others)
