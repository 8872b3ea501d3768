"""A table of results, for a terminal, a program or a paper. Whatever a user named stays text in each."""

import csv
import io
import json
import re
import statistics
import unicodedata
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path

from codsworth.checkpoint.metrics import is_number
from codsworth.console import table
from codsworth.errors import UserError
from codsworth.files import write_text


@dataclass(frozen=True)
class Mean:
    """Of a figure over seeds."""

    values: list[float]
    form: str  # for people; programs get every digit
    varies: bool = True  # whether its spread is worth showing

    @property
    def mean(self) -> float | None:
        return statistics.mean(self.values) if self.values else None  # The mean of equal integers is that integer.

    @property
    def deviation(self) -> float | None:
        return statistics.stdev(self.values) if self.varies and len(self.values) > 1 else None

    def __str__(self) -> str:
        return " ± ".join(f"{x:{self.form}}" for x in (self.mean, self.deviation) if x is not None) or "-"


Column = tuple[str, Sequence[object]]  # its name, and its cells


def mean_of(values: Iterable[object], form: str, varies: bool = True) -> Mean:
    return Mean([found for found in values if is_number(found)], form, varies)


def printable(text: object) -> str:
    """A file's name may hold line breaks, or bytes that are not text."""
    return "".join(character if character.isprintable() else "?" for character in str(text))


def as_plain(columns: list[Column]) -> str:
    return table(_rows(columns))


def writer_for(path: Path) -> Callable[[list[Column]], None]:
    forms = {".csv": _as_csv, ".json": _as_json, ".md": as_markdown, ".tex": _as_latex}
    if not (form := forms.get(path.suffix.lower())):
        raise UserError(f"{path} must end in .csv, .json, .md or .tex.")

    def write(columns: list[Column]) -> None:
        path.parent.mkdir(parents=True, exist_ok=True)
        write_text(path, form(columns))

    return write


def _rows(columns: list[Column]) -> list[tuple[object, ...]]:
    return list(zip(*([name, *cells] for name, cells in columns)))


def _for_programs(columns: list[Column]) -> list[Column]:
    """One number to a cell, and one column to a name."""
    split: dict[str, Sequence[object]] = {}
    for name, cells in columns:
        while name in split:  # A callback may call its metric `run`.
            name += "_"
        split[name] = [cell.mean if isinstance(cell, Mean) else cell for cell in cells]
        deviations = [cell.deviation for cell in cells if isinstance(cell, Mean)]
        if any(deviation is not None for deviation in deviations):
            split[f"{name}_std"] = deviations
    return list(split.items())


def _as_json(columns: list[Column]) -> str:
    names, *rows = _rows(_for_programs(columns))
    return json.dumps([dict(zip(names, row)) for row in rows], indent=2, default=str) + "\n"


def _as_csv(columns: list[Column]) -> str:
    def cell(value: object) -> object:
        if value is None or is_number(value):
            return value
        # A spreadsheet takes these for the start of a formula, even in quotes. Some also part cells at a semicolon.
        return re.sub(r"(^|;)(?=\s*[=+\-@])", r"\1'", printable(value))

    text = io.StringIO()
    csv.writer(text, lineterminator="\n").writerows(map(cell, row) for row in _rows(_for_programs(columns)))
    return text.getvalue()


def as_markdown(columns: list[Column]) -> str:
    header, *rows = [[markdown_text(cell) for cell in row] for row in _rows(columns)]
    rule = ["---:" if _is_numeric(cells) else "---" for _, cells in columns]
    return "".join(f"| {' | '.join(row)} |\n" for row in (header, rule, *rows))


def markdown_text(value: object) -> str:
    """Inside a word, an underscore means nothing, and reads better as it is."""
    return re.sub(r"[\\`*|\[\]<>&$~]|(?<![^\W_])_|_(?![^\W_])", r"\\\g<0>", printable(value))


def _as_latex(columns: list[Column]) -> str:
    """A tabular that needs no package."""
    header, *rows = [" & ".join(map(_latex_cell, row)) + r" \\" for row in _rows(columns)]
    alignment = "".join("r" if _is_numeric(cells) else "l" for _, cells in columns)
    lines = [rf"\begin{{tabular}}{{{alignment}}}", r"\hline", header, r"\hline", *rows, r"\hline", r"\end{tabular}"]
    return "\n".join(lines) + "\n"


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
_LATEX_ACCENTS = "\u0300\u0301\u0302\u0303\u0308\u030a\u030c\u0327"


def _latex_cell(value: object) -> str:
    if isinstance(value, Mean):
        with_powers = re.sub(r"e\+?(-?)0*(\d+)", r" \\times 10^{\1\2}", str(value))
        return "$" + with_powers.replace("±", r"\pm").replace(",", "{,}") + "$" if value.values else "--"
    text = "".join(map(_latex_character, unicodedata.normalize("NFC", printable(value))))
    return re.sub("-(?=-)", "-{}", text)  # Two would join into a dash.


def _latex_character(character: str) -> str:
    """pdflatex stops at a character that its fonts lack, so such a one is given by its number."""
    letter, *accents = list(unicodedata.normalize("NFD", character))
    is_accented = letter.isascii() and ord(character) < 0x180 and set(accents) <= set(_LATEX_ACCENTS)
    return _LATEX.get(character, character) if is_accented or character in "ßæÆøØœŒłŁ" else f"U+{ord(character):04X}"


def _is_numeric(cells: Sequence[object]) -> bool:
    return all(isinstance(cell, Mean) or is_number(cell) for cell in cells)
