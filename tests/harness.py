"""Running commands: in the test's process, or in real ones that fork from a server which has imported torch."""

import io
import json
import multiprocessing
import os
import pickle
import random
import shutil
import signal
import socket
import subprocess
import sys
import tempfile
import time
from contextlib import ExitStack, redirect_stderr, redirect_stdout, suppress
from dataclasses import dataclass
from pathlib import Path
from unittest import mock

import cloudpickle
import torch
from safetensors.torch import load_file

from codsworth.api import Request

ROOT = Path(__file__).resolve().parents[1]
SMALL = [
    *("model.layers=2", "model.width=32", "model.heads=4", "model.kv_heads=2", "model.head_dim=8", "model.ffn=64"),
    *("train.seq_len=32", "train.global_batch=14", "train.steps=8", "train.precision=fp32", "train.threads=1"),
    *("schedule.warmup=2", "eval.every=0", "eval.max_tokens=2000"),
]
PRELOADED = ["codsworth.training.loop", "codsworth.cli", "torch._dynamo", "harness"]
PRELOADED += [
    "transformers.models.auto.modeling_auto",
    "transformers.modeling_utils",
    "codsworth.training.fsdp",
    "warm",
]
_server = multiprocessing.get_context("forkserver")
_server.set_forkserver_preload(PRELOADED)
os.environ["PYTHONPATH"] = os.pathsep.join(filter(None, [str(ROOT / "tests"), os.environ.get("PYTHONPATH")]))
started = []
SKIPPED = {
    "codsworth.training.job.can_draw": False,
    "codsworth.training.evaluator.Evaluator.generate_samples": [],
    "codsworth.callbacks.throughput.matmul_rate": 1e10,
    "hydra._internal.hydra.Hydra.get_mode": None,  # Hydra composes the whole config once more, to look for hydra.mode.
}


def stories(count, seed=0):
    """Made-up documents with enough pattern to learn."""
    draw = random.Random(seed)
    who = ["the otter", "a baker", "my neighbour", "the café's cat", "one pilot", "Zoë"]
    does = ["found", "painted", "sold", "counted", "hid", "mended"]
    what = ["a kite", "three maps", "the blue door", "some bread", "an old clock"]

    def sentence():
        return f"{draw.choice(who)} {draw.choice(does)} {draw.choice(what)}."

    return [f"Story {n}: " + " ".join(sentence() for _ in range(draw.randint(1, 9))) for n in range(count)]


def write_jsonl(path, rows):
    rows = [{"text": row} if isinstance(row, str) else row for row in rows]
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    Path(path).write_text("".join(json.dumps(row, ensure_ascii=False) + "\n" for row in rows), encoding="utf-8")
    return Path(path)


def free_port():
    """Below the ephemeral range, from which the system could give it to another socket before the job has bound it."""
    for port in random.SystemRandom().sample(range(10_000, 20_000), 100):
        with suppress(OSError), socket.create_server(("", port)):
            return port
    raise OSError("No port is free.")


def until(condition, seconds=90):
    deadline = time.monotonic() + seconds
    while not (result := condition()):
        assert time.monotonic() < deadline, "waited in vain"
        time.sleep(0.02)
    return result


@dataclass
class Done:
    codes: list
    outputs: list
    values: list

    @property
    def output(self):
        return "".join(self.outputs)

    def ok(self):
        assert not any(self.codes), self.output
        return self

    def refused(self, *words, code=2):
        assert set(self.codes) == {code}, self.output
        assert self.output.count("error: ") == 1 and "Traceback" not in self.output, self.output
        assert all(word in self.output for word in words), self.output
        return self


class Job:
    """`target` is a codsworth command line, or a function to call on every rank."""

    def __init__(self, target, ranks=1, env=None, only=None):
        self.folder = Path(tempfile.mkdtemp())
        port, self.processes = free_port(), []
        target = target if callable(target) else [str(word) for word in target]
        for rank in only or range(ranks):
            launcher = {"RANK": rank, "WORLD_SIZE": ranks, "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": port}
            variables = env(rank) if callable(env) else (launcher if ranks > 1 else {}) | (env or {})
            variables = dict(os.environ) | {name: str(value) for name, value in variables.items()}
            log = self.folder / f"{len(self.processes)}.log"
            log.touch()
            self.processes.append(_server.Process(target=_enter, args=(cloudpickle.dumps(target), variables, log)))
            self.processes[-1].start()
        started.append(self)

    def signal(self, number, rank=None):
        for index, process in enumerate(self.processes):
            if rank in (None, index) and process.is_alive():
                os.kill(process.pid, number)

    def output(self, rank=0):
        return (self.folder / f"{rank}.log").read_text()

    def wait(self, seconds=180, ranks=None):
        ranks = range(len(self.processes)) if ranks is None else ranks
        for rank in ranks:
            self.processes[rank].join(seconds)
            assert not self.processes[rank].is_alive(), f"rank {rank} hangs:\n{''.join(map(self.output, ranks))}"
        files = [self.folder / f"{rank}.value" for rank in ranks]
        values = [pickle.loads(file.read_bytes()) if file.exists() else None for file in files]
        return Done([self.processes[rank].exitcode for rank in ranks], [self.output(rank) for rank in ranks], values)

    def close(self):
        for process in self.processes:
            process.kill()
            process.join()
        shutil.rmtree(self.folder)


def _enter(pickled, variables, log):
    os.environ.clear()
    os.environ.update(variables)
    for stream in (1, 2):
        os.dup2(os.open(log, os.O_WRONLY | os.O_APPEND), stream)
    target = pickle.loads(pickled)
    if callable(target):
        log.with_suffix(".value").write_bytes(cloudpickle.dumps(target()))
    else:
        command(target)


def command(argv):
    """Unless the variable FULL is set, this leaves out what few tests look at, and what is most of a toy run's time."""
    from codsworth.cli import main

    with ExitStack() as patches:
        for name, result in {} if "FULL" in os.environ else SKIPPED.items():
            patches.enter_context(mock.patch(name, return_value=result))
        main([str(word) for word in argv])


def run(target, ranks=1, env=None):
    """A command line for one rank runs in this process. `env`, even if empty, asks for a process of its own."""
    return call(*target) if ranks == 1 and env is None and not callable(target) else Job(target, ranks, env).wait()


def call(*argv):
    """It replaces loguru's sinks, so look for warnings in its output, and not with `warned`."""
    handlers = {number: signal.getsignal(number) for number in signal.valid_signals()}
    output, code, own_pid, real_exit = io.StringIO(), 0, os.getpid(), os._exit

    def leave(code):
        (sys.exit if os.getpid() == own_pid else real_exit)(code)  # A forked worker must not return into pytest.

    try:
        with mock.patch("os._exit", leave), redirect_stdout(output), redirect_stderr(output):
            command(argv)
    except SystemExit as stop:
        code = stop.code or 0
    finally:
        torch.set_num_threads(1)
        for number, handler in handlers.items():
            if signal.getsignal(number) != handler:
                signal.signal(number, handler)
    return Done([code], [output.getvalue()], [None])


def spawn(*argv, env=None, seconds=300):
    """A program started from nothing, for when that is the point."""
    done = subprocess.run(
        list(map(str, argv)), env=os.environ | (env or {}), capture_output=True, text=True, timeout=seconds
    )
    return Done([done.returncode], [done.stdout + done.stderr], [None])


def torchrun(ranks, *argv):
    return spawn(sys.executable, "-m", "torch.distributed.run", "--standalone", f"--nproc-per-node={ranks}", *argv)


def edited_source(*edits):
    """A copy of the source with one edit (file, old, new), or several."""
    copy = Path(tempfile.mkdtemp(dir=".")).resolve()
    for name in ("codsworth", "conf"):
        shutil.copytree(ROOT / name, copy / name)
    for file, old, new in [edits] if isinstance(edits[0], str) else edits:
        path = copy / "codsworth" / file
        assert old in path.read_text()
        path.write_text(path.read_text().replace(old, new))
    return copy


def edited_copy(*edits):
    """A way to run commands from such a copy."""
    copy = edited_source(*edits)

    def from_the_copy(argv):
        for name in [name for name in sys.modules if name.startswith("codsworth")]:
            del sys.modules[name]
        sys.path.insert(0, str(copy))
        command(argv)

    return lambda *argv: run(lambda: from_the_copy(argv), env={"PYTHONPATH": f"{copy}:{os.environ['PYTHONPATH']}"})


def metrics(folder):
    path = Path(folder, "metrics.jsonl")
    return [json.loads(line) for line in path.read_text().split("\n")[:-1]] if path.exists() else []


def column(folder, name):
    return [record.get(name) for record in metrics(folder)]


def read(path):
    return json.loads(Path(path).read_text())


def weights_of(folder, checkpoint="latest"):
    files = Path(folder, "checkpoints", checkpoint).glob("model*.safetensors")
    return {name: tensor for file in files for name, tensor in load_file(file).items()}


def same_weights(one, other):
    ours, theirs = weights_of(one), weights_of(other)
    assert ours
    return ours.keys() == theirs.keys() and all(torch.equal(ours[name], theirs[name]) for name in ours)


def assert_same_run(one, other, tolerance=1e-4):
    assert column(one, "batch_hash") == column(other, "batch_hash") != []
    torch.testing.assert_close(column(one, "loss"), column(other, "loss"), atol=tolerance, rtol=0)


def contents(folder):
    return {str(path.relative_to(folder)): path.read_bytes() for path in Path(folder).rglob("*") if path.is_file()}


def flip_byte(path, offset=-5):
    data = bytearray(Path(path).read_bytes())
    data[offset] ^= 1
    Path(path).write_bytes(data)


def compose(config=()):
    """The checked config that `codsworth.train` would start from."""
    return Request().from_python(config).config


def dirty_corpus():
    """Writes raw/, with 40 sound documents, near-copies of ten of them in another file, and five of rubbish."""
    draw = random.Random(0)
    words = ["the", "with", "that", "have", "river", "stone", "cloud", "garden", "window", "market"]
    sound = [" ".join(draw.choices(words, k=200)) for _ in range(40)]
    Path("raw").mkdir()
    write_jsonl("raw/a.jsonl", sound)
    write_jsonl("raw/b.jsonl", [*(f"{one} again" for one in sound[:10]), *(f"### {n} ###" for n in range(5))])
