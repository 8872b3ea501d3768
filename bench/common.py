"""What the benchmarks share: corpora that need no download, timed processes, and ratios with their spread."""

import json
import os
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

ROOT = Path(__file__).resolve().parents[1]
CODSWORTH = [sys.executable, "-m", "codsworth"]


@dataclass
class Measured:
    seconds: float
    peak: int  # resident bytes of the largest process
    output: str
    began: float


@contextmanager
def scratch() -> Iterator[None]:
    os.environ["PYTHONPATH"] = str(ROOT)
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
    output = process.stdout.read()
    _, status, usage = os.wait4(process.pid, 0)
    if status:
        raise RuntimeError(output)
    return Measured(time.time() - began, usage.ru_maxrss * 1024, output, began)


def torchrun(ranks: int) -> list[str]:
    return [sys.executable, "-m", "torch.distributed.run", "--standalone", f"--nproc-per-node={ranks}"]


def train(
    steps: int, *overrides: str, launcher: Sequence[object] = (sys.executable,)
) -> tuple[list[dict[str, Any]], dict[str, Any], Measured]:
    """The metrics and plan of the first steps of a run on the standard library."""
    with tempfile.TemporaryDirectory(dir=".") as folder:
        keys = ["data.dir=store", "data.tokenizer=bytes", "eval.every=0", f"train.stop_at={steps}", f"run.dir={folder}"]
        measured = measure(*launcher, "-m", "codsworth", "train", *keys, *overrides)
        records = [json.loads(line) for line in Path(folder, "metrics.jsonl").read_text().splitlines()]
        return records, json.loads(Path(folder, "plan.json").read_text()), measured


def speed(records: list[dict[str, Any]], warmup: int = 1) -> float:
    return statistics.median(record["tokens_per_s"] for record in records[warmup:])


def spread(values: Sequence[float], form: str = ".2f") -> str:
    return f"{statistics.median(values):{form}} ({min(values):{form}} to {max(values):{form}})"


def ratio(ours: Sequence[float], theirs: Sequence[float]) -> str:
    """Round by round, because the machine's own speed drifts."""
    return spread([one / other for one, other in zip(ours, theirs)])


def stdlib_texts() -> list[str]:
    from codsworth.config.schema import DataConfig
    from codsworth.data.prepare.sources import find

    return [text for one in find(None, DataConfig()).inputs if (text := Path(one.name).read_text()).strip()]
