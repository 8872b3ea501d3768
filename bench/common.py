"""What the benchmarks share: corpora that need no download, timed processes, and ratios with their spread."""

import json
import os
import statistics
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import psutil

ROOT = Path(__file__).resolve().parents[1]
CODSWORTH = [sys.executable, "-m", "codsworth"]
deadline: float | None = None  # on the monotonic clock; a process that is still running then is killed


@dataclass
class Measured:
    seconds: float
    peak: int  # resident bytes of the largest process
    output: str
    began: float


@contextmanager
def scratch() -> Iterator[None]:
    os.environ["PYTHONPATH"] = os.pathsep.join(filter(None, [str(ROOT), os.environ.get("PYTHONPATH")]))
    before = Path.cwd()
    with tempfile.TemporaryDirectory() as folder:
        os.chdir(folder)
        try:
            yield
        finally:
            os.chdir(before)


def measure(*argv: object) -> Measured:
    began = time.time()
    process = subprocess.Popen(list(map(str, argv)), stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True)
    assert process.stdout
    timer = threading.Timer(deadline - time.monotonic() if deadline else 1e6, _kill_with_children, [process.pid])
    timer.daemon = True
    timer.start()
    output = process.stdout.read()
    timer.cancel()
    _, status, usage = os.wait4(process.pid, 0)
    if status and deadline and time.monotonic() >= deadline:
        raise TimeoutError(output)
    if status:
        raise RuntimeError(output)
    return Measured(time.time() - began, usage.ru_maxrss * 1024, output, began)


def _kill_with_children(pid: int) -> None:
    for process in [*psutil.Process(pid).children(recursive=True), psutil.Process(pid)]:
        with suppress(psutil.NoSuchProcess):
            process.kill()


def bench(*overrides: str, launcher: Sequence[object] = CODSWORTH) -> dict[str, Any]:
    """The figures of `codsworth bench`."""
    with tempfile.TemporaryDirectory() as folder:
        measure(*launcher, "bench", "bench.warmup=1", "bench.steps=2", *overrides, f"bench.output={folder}/out.json")
        return json.loads(Path(folder, "out.json").read_text())


def torchrun(ranks: int) -> list[str]:
    return [sys.executable, "-m", "torch.distributed.run", "--standalone", f"--nproc-per-node={ranks}"]


def spread(values: Sequence[float], form: str = ".2f") -> str:
    return f"{statistics.median(values):{form}} ({min(values):{form}} to {max(values):{form}})"


def ratio(ours: Sequence[float], theirs: Sequence[float]) -> str:
    """Round by round, because the machine's own speed drifts."""
    return spread([one / other for one, other in zip(ours, theirs)])


def stdlib_texts() -> list[str]:
    from codsworth.config.schema import DataConfig
    from codsworth.prepare.sources import find

    return [text for one in find(None, DataConfig()).inputs if (text := Path(one.name).read_text()).strip()]
