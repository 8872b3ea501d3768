"""An output that overwrites nothing, and appears whole or not at all."""

import os
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from codsworth.errors import UserError
from codsworth.files import aside, sync


def check_unused(output: Path) -> None:
    """An empty folder holds nothing to lose."""
    if os.path.lexists(output) and (output.is_symlink() or not output.is_dir() or any(output.iterdir())):
        raise UserError(f"{output} already exists. Choose another --output, or remove it first.")


@contextmanager
def appearing_whole(output: Path) -> Iterator[Path]:
    """A path to make a file or a folder at, which becomes `output` if all goes well."""
    output = output.resolve()
    scratch = aside(output)
    try:
        scratch.mkdir(parents=True)
        yield (made := scratch / output.name)
        for file in [*made.glob("*"), made]:
            sync(file)
        made.rename(output)
    except OSError as error:
        if isinstance(error, FileNotFoundError) and scratch.exists():
            raise UserError(
                "A checkpoint was deleted while it was being read, as a live run does with its older ones. "
                "Copy it first, or raise checkpoint.keep."
            ) from error
        if error.errno is None or (error.filename and not str(error.filename).startswith(str(scratch))):
            raise
        raise OSError(error.errno, error.strerror, str(output)) from error
    finally:
        shutil.rmtree(scratch, ignore_errors=True)
