"""What people see: rank 0 on the console, a log file for each rank, and tables."""

import logging
import sys
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from loguru import logger

from codsworth.errors import CodsworthError


def log_to_console(rank: int) -> None:
    """Other ranks show only errors, so that a thing is said once."""

    def layout(record: Any) -> str:
        level = "" if record["level"].name == "INFO" else "<level>{level}</level> "
        return "<dim>{time:HH:mm:ss}</dim> " + level + "{message}\n"

    # Where torchao is installed, transformers imports it too, and it complains of kernels that we do not use.
    for name in ("torchao", "torch.utils._pytree"):
        logging.getLogger(name).disabled = True
    logger.remove()
    # Looked up each time, because the progress bar swaps sys.stderr to keep lines above itself.
    logger.add(
        lambda line: print(line, end="", file=sys.stderr, flush=True),
        level="ERROR" if rank else "INFO",
        format=layout,
        colorize=sys.stderr.isatty(),
    )


@contextmanager
def log_to_file(path: Path) -> Iterator[None]:
    path.parent.mkdir(parents=True, exist_ok=True)
    with path.open("ab", buffering=0) as file:

        def write(line: str) -> None:
            with suppress(OSError):  # A full disk is reported by whatever matters more than the log.
                file.write(line.encode(errors="backslashreplace"))

        # diagnose would print the values of variables, and those may be secrets.
        sink = logger.add(write, format="{time:YYYY-MM-DD HH:mm:ss} {level} {message}", diagnose=False, backtrace=False)
        try:
            yield
        except Exception as error:
            logger.opt(exception=not isinstance(error, CodsworthError)).debug("Failed: {}", error)
            raise
        finally:
            logger.remove(sink)


def table(rows: Iterable[Sequence[Any]]) -> str:
    """Plain aligned columns, which read the same on a terminal and in a job's log."""
    cells = [[str(cell) for cell in row] for row in rows]
    widths = [max(map(len, column)) for column in zip(*cells)]
    return "\n".join("  ".join(map(str.ljust, row, widths)).rstrip() for row in cells)


def printable(text: object) -> str:
    """File names and a young model's samples may hold control characters, or bytes that are not text."""
    return "".join(character if character.isprintable() else "?" for character in str(text))


def quoted(text: str) -> str:
    """Generated text as an indented block."""
    return "\n".join(f"  | {printable(line)}" for line in text.expandtabs(4).split("\n"))
