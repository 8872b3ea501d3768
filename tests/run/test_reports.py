import json
import re
import statistics
from pathlib import Path

import pytest
from harness import column, free_port, metrics, run


def test_compare_ranks_runs_and_pools_seeds(small):
    run([*small, "-m", "optim.lr=0.0001,0.02", "seed=0,1", "run.dir=sweep"]).ok()
    runs = sorted(Path("sweep").iterdir(), key=lambda run: column(run, "val_loss")[-1])
    header, best, worst = run(["compare", *runs]).ok().output.splitlines()
    assert run(["compare", "."]).ok().output == run(["compare", "sweep"]).ok().output
    assert "optim.lr" in header and " 0.02 " in best and " 0.0001 " in worst
    assert f"{statistics.fmean(column(one, 'val_loss')[-1] for one in runs[:2]):.4f} ± " in best


def test_compare_and_report_show_where_two_runs_part(small, finished):
    for stop in (3, "null"):
        run([*small, "run.dir=other", "schedule.decay=0.25", f"train.stop_at={stop}"]).ok()
    shown = run(["compare", finished, "other"]).ok().output
    assert "Batches: the same" in shown and "Losses: first differ at step 4" in shown and "Code: the same" in shown
    run(["report", finished, "other", "-o", "both.svg"]).ok()
    assert all(text in Path("both.svg").read_text() for text in ("schedule.decay=0.25", "restart", "Gradient norm"))
    assert (finished / "report.png").read_bytes().startswith(b"\x89PNG")
    run(["compare", "nowhere"]).refused("not a run folder")


def records(path):
    from wandb.proto.wandb_internal_pb2 import Record

    data, found, at, pending = path.read_bytes(), [], 7, b""
    while at + 7 <= len(data):  # LevelDB's log format: blocks of 32 KiB, and a 7-byte header on each fragment
        if -at % 32768 < 7:
            at += -at % 32768
        length, kind = int.from_bytes(data[at + 4 : at + 6], "little"), data[at + 6]
        pending, at = pending + data[at + 7 : at + 7 + length], at + 7 + length
        if kind in (1, 4):
            found.append(Record.FromString(pending))
            pending = b""
    return found


def test_wandb_gets_one_run_with_every_step(small):
    for stop in (3, "null"):
        run([*small, "run.dir=run", "wandb.mode=offline", f"train.stop_at={stop}"]).ok()
    written = [record for file in sorted(Path("run/wandb").glob("offline-run-*/*.wandb")) for record in records(file)]
    assert len({record.run.run_id for record in written if record.HasField("run")}) == 1
    rows = [
        {".".join(i.nested_key) or i.key: json.loads(i.value_json) for i in r.history.item}
        for r in written
        if r.HasField("history")
    ]
    assert [(row["step"], row["loss"]) for row in rows if "loss" in row] == list(enumerate(column("run", "loss"), 1))
    assert any("val_bpb" in row for row in rows) and any(key.startswith("samples") for row in rows for key in row)
    assert any(item.key == "train" for record in written for item in record.run.config.update)


@pytest.mark.parametrize("key", ["", pytest.param("a" * 40, marks=pytest.mark.slow)])
def test_no_key_or_no_network_is_one_warning(small, tmp_path, key):
    environment = {"WANDB_BASE_URL": f"http://127.0.0.1:{free_port()}", "HOME": tmp_path} | (
        {"WANDB_API_KEY": key} if key else {}
    )
    output = run([*small, "run.dir=run", "wandb.mode=online"], env=environment).ok().output
    assert len(re.findall("WARNING", output)) == 1 and "without wandb" in output and len(metrics("run")) == 8
