"""An output that overwrites nothing, and appears whole or not at all."""

import errno
import os
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from codsworth.errors import UserError
from codsworth.files import aside, sync


@contextmanager
def atomic_output(output: Path) -> Iterator[Path]:
    """A path to make a file or a folder at, which becomes `output` if all goes well."""
    # An empty folder holds nothing to lose.
    if output.is_symlink() or (output.exists() and (not output.is_dir() or any(output.iterdir()))):
        raise UserError(f"{output} already exists. Choose another --output, or remove it first.")
    output = output.resolve()
    scratch = aside(output)
    try:
        scratch.mkdir(parents=True)
        yield (made := scratch / output.name)
        for file in [*made.glob("*"), made]:
            sync(file)
        made.rename(output)
    except FileNotFoundError as error:
        if not scratch.exists():
            raise UserError(f"{output} cannot be made there. Choose another --output.") from error
        raise UserError(
            "A checkpoint was deleted while it was being read, as a live run does with its older ones. "
            "Copy it first, or raise checkpoint.keep."
        ) from error
    except OSError as error:
        if error.filename and str(scratch) not in f"{error.filename} {error.filename2}":
            raise
        number = error.errno or errno.ENOSPC  # numpy says only that it wrote fewer bytes than it was given.
        raise OSError(number, os.strerror(number), str(output)) from error
    finally:
        shutil.rmtree(scratch, ignore_errors=True)
