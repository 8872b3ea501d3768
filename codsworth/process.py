"""The edges of a command's process: its arguments, its slow imports, and how an error becomes an exit code."""

import argparse
import gc
import signal
import sys
import traceback
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import cache
from pkgutil import resolve_name
from typing import Any, NoReturn

from codsworth.distributed.launch import Launch, detect
from codsworth.errors import CodsworthError, UserError, explaining_disk_errors


class Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        if isinstance(cause := getattr(sys.exception(), "__context__", None), UserError):
            raise cause  # from an argument's type, where argparse would repeat the argument, secrets and all
        raise UserError(f"{message[0].upper()}{message[1:]}. See `{self.prog} --help`.")


@cache
def import_function(name: str) -> Any:
    """Such as "training.loop:train". torch's import makes many objects that live for good, so none is collected."""
    gc.disable()
    try:
        return resolve_name(f"codsworth.{name}")
    finally:
        gc.freeze()
        gc.enable()


@contextmanager
def reporting(on_every_rank: bool) -> Iterator[None]:
    """Report an error, and raise SystemExit with its code. Hydra lets that through, where it would catch the error."""
    try:
        with explaining_disk_errors():
            yield
    except CodsworthError as error:
        report(f"error: {error}", on_every_rank)
        sys.exit(error.exit_code)
    except KeyboardInterrupt:
        sys.exit(128 + signal.SIGINT)
    except BrokenPipeError:  # as in `codsworth sample ... | head`
        sys.exit(128 + signal.SIGPIPE)
    except Exception:
        report(traceback.format_exc().rstrip(), on_every_rank)
        sys.exit(1)


def report(message: str, on_every_rank: bool = True) -> None:
    """What every rank would say, rank 0 says for all."""
    message = import_function("bucket:to_url")(message)
    launch = Launch()
    with suppress(UserError):  # The message may be about the launcher's variables.
        launch = detect()
    if launch.world_size > 1 and not on_every_rank:
        print(f"[rank {launch.rank}] {message}", file=sys.stderr)
    elif launch.world_size == 1 or launch.rank == 0:
        print(message, file=sys.stderr)
