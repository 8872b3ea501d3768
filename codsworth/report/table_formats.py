"""A table of results, for a terminal, a program or a paper. Whatever a user named stays text in each."""

import csv
import io
import json
import re
import statistics
import unicodedata
from collections.abc import Iterable, Sequence
from pathlib import Path

from codsworth.checkpoint.metrics import is_number
from codsworth.console import printable, table
from codsworth.errors import UserError
from codsworth.files import write_text

Column = Sequence[object]  # its name, and then its cells


class Mean:
    """A cell that holds a figure's mean over seeds. `spec` formats it for people; programs get every digit."""

    def __init__(self, values: Iterable[object], spec: str, with_std: bool = True) -> None:
        numbers = list(filter(is_number, values))
        self.spec = spec
        self.mean = statistics.mean(numbers) if numbers else None  # The mean of equal integers is that integer.
        self.std = statistics.stdev(numbers) if with_std and len(numbers) > 1 else None

    def __str__(self) -> str:
        return " ± ".join(format(x, self.spec) for x in (self.mean, self.std) if x is not None) or "-"


def number_column(name: str, values: Iterable[object], spec: str) -> Column:
    return [name, *(Mean([x], spec) for x in values)]


def write_table(path: Path, columns: list[Column]) -> None:
    formats = {
        ".csv": _as_csv,
        ".json": lambda columns: json.dumps(_records(columns), indent=2, default=str) + "\n",
        ".md": as_markdown,
        ".tex": _as_latex,
    }
    if not (render := formats.get(path.suffix.lower())):
        raise UserError(f"{path} must end in .csv, .json, .md or .tex.")
    write_text(path, render(columns))


def as_plain(columns: list[Column]) -> str:
    return table(zip(*columns))


def _records(columns: list[Column]) -> list[dict[str, object]]:
    """One number to a cell, and one column to a name."""
    split: dict[str, Sequence[object]] = {}
    for name, *cells in columns:
        while name in split:  # Two columns may have one label.
            name = f"{name}_"
        split[str(name)] = [getattr(cell, "mean", cell) for cell in cells]
        stds = [getattr(cell, "std", None) for cell in cells]
        if any(std is not None for std in stds):
            split[f"{name}_std"] = stds
    return [dict(zip(split, row)) for row in zip(*split.values())]


def _as_csv(columns: list[Column]) -> str:
    def escaped(cell: object) -> object:
        # A spreadsheet takes these for the start of a formula, even in quotes. Some also split cells at a semicolon.
        return cell if cell is None or is_number(cell) else re.sub(r"(^|;)(?=\s*[=+\-@])", r"\1'", printable(cell))

    text = io.StringIO()
    records = _records(columns)
    csv.writer(text, lineterminator="\n").writerows(
        map(escaped, row) for row in [records[0], *map(dict.values, records)]
    )
    return text.getvalue()


def as_markdown(columns: list[Column]) -> str:
    header, *rows = [map(escape_markdown, row) for row in zip(*columns)]
    rule = ["---:" if _is_numeric(column) else "---" for column in columns]
    return "".join(f"| {' | '.join(row)} |\n" for row in (header, rule, *rows))


def escape_markdown(text: object) -> str:
    """Inside a word, an underscore means nothing, and reads better as it is."""
    return re.sub(r"[\\`*|\[\]<>&$~]|(?<![^\W_])_|_(?![^\W_])", r"\\\g<0>", printable(text))


def _as_latex(columns: list[Column]) -> str:
    """A tabular that needs no package."""
    header, *rows = [" & ".join(map(_latex_cell, row)) + " \\\\\n" for row in zip(*columns)]
    alignment = "".join("r" if _is_numeric(column) else "l" for column in columns)
    return f"\\begin{{tabular}}{{{alignment}}}\n\\hline\n{header}\\hline\n{''.join(rows)}\\hline\n\\end{{tabular}}\n"


_LATEX = {character: f"\\{character}" for character in "&%$#_{}"} | {
    "\\": r"\textbackslash{}",
    "~": r"\textasciitilde{}",
    "^": r"\textasciicircum{}",
    "<": r"\textless{}",
    ">": r"\textgreater{}",
    "|": r"\textbar{}",
    "`": r"\textasciigrave{}",
    '"': r"\texttt{\char34}",
    "[": "{[}",  # At the start of a row, these two would be read as arguments of the \\ before.
    "*": "{*}",
}
# What pdflatex's fonts have, once accents are split from their letters. It stops at any other character.
_IN_LATEX_FONTS = re.compile("[ -~][\u0300-\u0303\u0308\u030a\u030c\u0327]*|[ßæÆøØœŒłŁ]")


def _latex_cell(cell: object) -> str:
    if isinstance(cell, Mean):
        with_powers = re.sub(r"e\+?(-?)0*(\d+)", r" \\times 10^{\1\2}", str(cell))
        return "--" if cell.mean is None else "$" + with_powers.replace("±", r"\pm").replace(",", "{,}") + "$"
    text = ""
    for character in unicodedata.normalize("NFC", printable(cell)):
        in_fonts = ord(character) < 0x180 and _IN_LATEX_FONTS.fullmatch(unicodedata.normalize("NFD", character))
        text += _LATEX.get(character, character) if in_fonts else f"U+{ord(character):04X}"
    return re.sub("-(?=-)", "-{}", text)  # Two would join into a dash.


def _is_numeric(column: Column) -> bool:
    return all(isinstance(cell, Mean) or is_number(cell) for cell in column[1:])
