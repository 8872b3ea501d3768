"""A command line in the test's own process, for when no rank, signal or limit is under test."""

import gc
import io
import signal
import sys
from contextlib import redirect_stderr, redirect_stdout
from unittest import mock

from harness import Done

from codsworth.cli import main


def call(*argv):
    """As harness.run. It replaces loguru's sinks, so look for warnings in its output, and not with `warned`."""
    handlers = {number: signal.getsignal(number) for number in signal.valid_signals()}
    output, code = io.StringIO(), 0
    try:
        with mock.patch("os._exit", sys.exit), redirect_stdout(output), redirect_stderr(output):
            main([str(word) for word in argv])
    except SystemExit as stop:
        code = stop.code or 0
    finally:
        gc.unfreeze()
        for number, handler in handlers.items():
            if signal.getsignal(number) != handler:
                signal.signal(number, handler)
    return Done([code], [output.getvalue()], [None])
