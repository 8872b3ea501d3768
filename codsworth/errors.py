"""Errors that reach the user as one message and an exit code, with no traceback."""

import difflib
import errno
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from importlib import import_module
from types import ModuleType

DISK_FULL = errno.ENOSPC, errno.EDQUOT, errno.EFBIG


class CodsworthError(Exception):
    """The job cannot go on, through no fault of its input: a full disk, a lost rank, a diverged run."""

    exit_code = 1


class UserError(CodsworthError, ValueError):
    """Bad input. The message names the thing, the cause and the way out."""

    exit_code = 2


class Diverged(CodsworthError):
    """Raised on all ranks once they have left the job in good order, so that a sweep can go on."""


def suggest(word: str, known: Iterable[str]) -> str:
    """A sentence that offers the closest known name, or lists them when they are few."""
    names = sorted(known)
    if close := difflib.get_close_matches(word, names, n=1):
        return f"Did you mean {close[0]}?"
    return f"Choose from: {', '.join(names)}." if len(names) <= 16 else "See --help."


def require(module: str, extra: str, purpose: str) -> ModuleType:
    """Import an optional dependency, or say which extra provides it."""
    try:
        return import_module(module)
    except ImportError as error:
        package = module.split(".")[0]
        raise UserError(f"{purpose} needs {package}: pip install {package}, or install the [{extra}] extra.") from error


def first_line(error: BaseException) -> str:
    """The gist of a library's error, for use inside a message of ours."""
    return (str(error).strip().splitlines() or [type(error).__name__])[0].rstrip(".")


def one_line(error: BaseException) -> str:
    """All that a parser's error says, such as the line and column, within reason."""
    return (" ".join(str(error).split()) or type(error).__name__)[:400].rstrip(".")


@contextmanager
def explaining_disk_errors(place: object = "The output") -> Iterator[None]:
    """A failed write names no file by itself, and is then blamed on `place`."""
    try:
        yield
    except OSError as error:
        path = error.filename
        if error.errno in DISK_FULL:
            raise CodsworthError(
                f"{path or place} cannot be written: the disk is full or the quota used up ({error.strerror}). "
                "What was saved before is intact. Free some space, and run the same command to go on."
            ) from error
        if path and error.errno in (errno.EROFS, errno.EACCES, errno.EPERM):
            raise UserError(f"{path}: {error.strerror}. Make it writable, or choose another folder.") from error
        if path and error.errno in (errno.ENOTDIR, errno.EEXIST, errno.EISDIR, errno.ENAMETOOLONG):
            raise UserError(f"{path}: {error.strerror}. Choose another path.") from error
        raise


def some(names: Sequence[str], most: int = 3) -> str:
    """The first few, for a message."""
    return ", ".join(names[:most]) + (f" and {len(names) - most:,} more" if len(names) > most else "")


def causes(error: BaseException | None) -> Iterator[BaseException]:
    while error:
        yield error
        error = error.__cause__ or error.__context__
