import json
import shutil
import tracemalloc
from pathlib import Path

from harness import write_jsonl

from codsworth.checkpoint.metrics import (
    copy_metrics,
    iter_metrics,
    last_record,
)
from codsworth.tools.compare import compare, report
from codsworth.tools.inspect import inspect

FILE = Path("metrics.jsonl")
DAMAGE = [b"\0\xff", b"7", b"null", b"[1]", b"{}", b'{"step": "x"}', b'{"step": 1e999}', b'{"step": 2', b"[" * 100_000]


def test_damaged_lines_are_passed_over():
    FILE.write_bytes(b"\n".join([b'{"step": 1}', *DAMAGE, b'{"step": 2}', *DAMAGE, b'{"step": 3}']))
    assert list(iter_metrics(FILE)) == [{"step": 1}, {"step": 2}] and last_record(FILE) == {"step": 2}
    copy_metrics(FILE, FILE, 2, val_loss=float("nan"))
    assert FILE.read_text() == '{"step": 1}\n{"step": 2, "val_loss": null}\n'


def test_commands_read_a_run_with_damaged_metrics(finished, capsys):
    damaged = Path(shutil.copytree(finished, "damaged", symlinks=True))
    lines = (damaged / FILE).read_bytes().splitlines()
    odd = json.dumps({"step": 3, "loss": "x", "val_loss": [1], "val_bpb": 10**400, "lr": {}, "t/n": "a"}).encode()
    (damaged / FILE).write_bytes(b"\n".join([*lines[:2], odd, *DAMAGE, *lines[3:], b""]))
    later = [{"step": 3}, {"step": 3, "scores": {"t": 1, "u": {}}}, {"step": 3, "scores": {"t": {"n": 2, "acc": 0.5}}}]
    write_jsonl(damaged / "evaluations.jsonl", later)
    compare([finished, damaged])
    report([damaged], Path("damaged.png"))
    inspect(damaged, "3")
    inspect(damaged, None)
    shown = capsys.readouterr().out
    assert "Losses: first differ at step 3" in shown and "t/acc" in shown and "step 8 of 8  val_loss" in shown


def test_resuming_holds_little_of_the_file_in_memory():
    write_jsonl(FILE, ({"step": step, "note": "x" * 1000} for step in range(1, 5001)))
    tracemalloc.start()
    copy_metrics(FILE, FILE, 4999, val_loss=1.0)
    last, peak = last_record(FILE), tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert (last["step"], last["val_loss"], len(list(iter_metrics(FILE)))) == (4999, 1.0, 4999)
    assert peak < FILE.stat().st_size / 5
