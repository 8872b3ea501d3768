"""What people see: rank 0 on the console, a log file for each rank, and tables."""

import logging
import sys
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager, nullcontext, suppress
from functools import cache
from pathlib import Path
from typing import Any

from loguru import logger

from codsworth.bucket import to_url
from codsworth.distributed.launch import detect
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
        lambda line: print(to_url(line), end="", file=sys.stderr, flush=True),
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
                file.write(to_url(line).encode(errors="backslashreplace"))

        # diagnose would print the values of variables, and those may be secrets.
        sink = logger.add(write, format="{time:YYYY-MM-DD HH:mm:ss} {level} {message}", diagnose=False, backtrace=False)
        try:
            yield
        except Exception as error:
            logger.opt(exception=not isinstance(error, CodsworthError)).debug("Failed: {}", error)
            raise
        finally:
            logger.remove(sink)


@cache
def _terminal() -> Any:
    """One for all bars, so that they stack."""
    from rich.console import Console

    return Console(stderr=True)


def progress_bar(transient: bool = False) -> Any:
    from rich import progress

    columns = progress.BarColumn(None), progress.TextColumn("{task.description}", markup=False)
    return progress.Progress(*columns, console=_terminal(), refresh_per_second=2, transient=transient)


@contextmanager
def progress(title: str, total: int) -> Iterator[Callable[[int], None]]:
    """Gives a function to tell how much is done: to rank 0's bar on a terminal, or else to a line now and then."""
    bar = progress_bar(transient=True) if sys.stderr.isatty() and detect().rank == 0 else None
    said = time.monotonic()

    def advance(done: int) -> None:
        nonlocal said
        line = f"{title}: {done / total:.0%}"
        if bar:
            bar.update(bar.task_ids[0], completed=done, description=line)
        elif time.monotonic() - said > 30:
            said = time.monotonic()
            logger.info(line)

    with bar or nullcontext():
        if bar:
            bar.add_task(title, total=total)
        yield advance


def table(rows: Iterable[Sequence[Any]]) -> str:
    """Plain aligned columns, which read the same on a terminal and in a job's log."""
    cells = [[str(cell) for cell in row] for row in rows]
    widths = [max(map(len, column)) for column in zip(*cells)]
    return "\n".join("  ".join(map(str.ljust, row, widths)).rstrip() for row in cells)


def printable(text: object) -> str:
    """File names and a young model's samples may hold control characters, or bytes that are not text."""
    return "".join(character if character.isprintable() else "?" for character in to_url(text))


def quoted(text: str) -> str:
    """Generated text as an indented block."""
    return "\n".join(f"  | {printable(line)}" for line in text.expandtabs(4).split("\n"))
