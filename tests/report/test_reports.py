import csv
import json
import os
import re
import shutil
import signal
import statistics
from pathlib import Path

import numpy as np
import pytest
from harness import Job, call, column, free_port, metrics, read, run, stories, write_jsonl
from safetensors.torch import load_file

from codsworth.checkpoint.run_dir import RunDir
from codsworth.errors import UserError
from codsworth.report.plot import over_key, over_training
from codsworth.report.results import MAX_POINTS, Result, RunCurves
from codsworth.report.table_formats import number_column, write_table
from codsworth.tools.compare import compare, report

RATES = (0.0001, 0.003, 0.02)


@pytest.fixture(scope="module")
def sweep(small, tmp_path_factory):
    folder = tmp_path_factory.mktemp("sweep")
    call(*small, "-m", "optim.lr=0.0001,0.003,0.02", "seed=0,1", "train.steps=4", f"run.dir={folder}").ok()
    return folder


def seeds_of(sweep, rate):
    return sorted(sweep.glob(f"demo-optim.lr={rate}+seed=?-*"))


def last(sweep, rate, name):
    return [column(folder, name)[-1] for folder in seeds_of(sweep, rate)]


@pytest.mark.slow
def test_a_sweep_becomes_tables_and_a_plot(sweep, capsys):
    header, best, _, worst, *_ = call("compare", sweep, "--output", "out/sweep.csv").ok().output.splitlines()
    assert "optim.lr" in header and " 0.02 " in best and " 0.0001 " in worst
    rows = list(csv.DictReader(Path("out/sweep.csv").read_text().splitlines()))
    weights = load_file(seeds_of(sweep, 0.02)[0] / "checkpoints/latest/model.safetensors")
    matrices = sum(weight.numel() for weight in weights.values() if weight.ndim == 2)
    for row, rate in zip(rows, reversed(RATES), strict=True):
        assert (float(row["optim.lr"]), int(row["seeds"]), int(row["tokens"])) == (rate, 2, 4 * 14 * 32)
        assert int(row["parameters"]) == sum(weight.numel() for weight in weights.values())
        assert int(row["flops"]) == 4 * 14 * 32 * (6 * matrices + 12 * 2 * 32 * 32)
        assert float(row["val_bpb"]) == pytest.approx(statistics.mean(last(sweep, rate, "val_bpb")))
        assert float(row["val_bpb_std"]) == pytest.approx(statistics.stdev(last(sweep, rate, "val_bpb")))
    for name in ("sweep.tex", "sweep.json", "sweep.md"):
        compare(list(sweep.iterdir()), Path(name))
    mean = f"{float(rows[0]['val_loss']):.4f}"
    assert f"{mean} ± " in best and f"${mean} \\pm " in Path("sweep.tex").read_text()
    assert f"| {mean} ± " in Path("sweep.md").read_text() and read("sweep.json")[0]["flops"] == int(rows[0]["flops"])
    call("report", sweep, "--x", "optim.lr", "--y", "val_loss", "--output", "lr.pdf").ok()
    assert Path("lr.pdf").read_bytes().startswith(b"%PDF") and b"/Type3" not in Path("lr.pdf").read_bytes()


def test_seeds_are_one_line_with_a_band(sweep):
    runs = [RunDir(folder) for folder in sweep.iterdir()]
    lines = over_training([RunCurves(one, "tokens", ()) for one in runs])
    assert [line.label for line in lines] == [f"optim.lr={rate} (2 seeds)" for rate in RATES]
    losses = np.array([column(folder, "loss") for folder in seeds_of(sweep, 0.02)])
    expected = [column(runs[0].path, "tokens"), losses.mean(0), losses.min(0), losses.max(0)]
    assert np.array_equal(lines[2].curves["loss"].columns(), expected)
    [line], ticks = over_key([RunCurves(one, "step", ()) for one in runs], "optim.lr")
    xs, _, low, high = line.curves["val_loss"].columns()
    assert list(ticks) == list(xs) == list(RATES) and line.label == "(2 seeds)"
    assert [*map(list, zip(low, high))] == [sorted(last(sweep, rate, "val_loss")) for rate in RATES]
    report([sweep], Path("speed.svg"), "seconds", ["mfu", "data_*"])
    picture = Path("speed.svg").read_text()
    assert picture.count('id="axes_') == 2 and picture.count("PolyCollection") == 6 and "seconds of" in picture


def test_an_unfinished_run_is_no_point_of_a_sweeps_plot(sweep):
    shutil.copytree(sweep, "sweep", ignore=shutil.ignore_patterns("code", "checkpoints"))
    for folder in seeds_of(Path("sweep"), 0.003):
        write_jsonl(folder / "metrics.jsonl", metrics(folder)[:2])
    runs = [RunCurves(RunDir(folder), "step", ()) for folder in Path("sweep").iterdir()]
    assert list(over_key(runs, "optim.lr")[1]) == [0.0001, 0.02]


@pytest.mark.parametrize(
    ("attempt", "message"),
    [
        (lambda runs: report(runs, Path("a.png"), "lr"), "Choose from: step, .* optim.lr"),
        (lambda runs: report(runs, Path("a.png"), "step", ["val_los"]), "Did you mean val_loss"),
        (lambda runs: report(runs, Path("a.jpg")), "must end in"),
        (lambda runs: compare(runs, Path("a.xlsx")), "must end in"),
    ],
)
def test_a_bad_axis_metric_or_file_is_refused(sweep, attempt, message):
    with pytest.raises(UserError, match=message):
        attempt([sweep])
    assert not os.listdir()


def test_names_stay_text_in_every_table():
    names = ["=1+1", "@a;-b", "[a]_&%$#{}~^\\|<é中--", "x\n\udcff"]
    columns = [["run", *names], number_column("a_b", [-1.5e-7] * 4, ".2g")]
    for suffix in ("csv", "tex", "md", "json"):
        write_table(Path(f"t.{suffix}"), columns)
    assert [row["run"] for row in read("t.json")] == names
    assert [*csv.reader(Path("t.csv").read_text().splitlines())][1:3] == [
        ["'=1+1", "-1.5e-07"],
        ["'@a;'-b", "-1.5e-07"],
    ]
    assert Path("t.tex").read_text().splitlines()[6] == (
        r"{[}a]\_\&\%\$\#\{\}\textasciitilde{}\textasciicircum{}\textbackslash{}\textbar{}\textless{}éU+4E2D-{}- "
        r"& $-1.5 \times 10^{-7}$ \\"
    )
    assert Path("t.md").read_text().splitlines()[4:] == [
        r"| \[a\]\_\&%\$#{}\~^\\\|\<é中-- | -1.5e-07 |",
        "| x?? | -1.5e-07 |",
    ]


def test_a_summary_has_the_totals_and_an_unfinished_run_gets_the_same(finished):
    summary, records = read(finished / "summary.json"), metrics(finished)
    seconds = sum(record[phase] for record in records for phase in ("data_s", "compute_s", "optimizer_s"))
    assert summary["hours"] == pytest.approx(seconds / 3600)
    shutil.copytree(finished, "unfinished", symlinks=True, ignore=shutil.ignore_patterns("summary.json", "code"))
    totals = Result(RunDir(Path("unfinished"))).totals()
    assert totals == {name: summary[name] for name in ("parameters", "tokens", "flops", "hours")}


def test_stages_count_at_their_own_context_and_a_branch_begins_at_its_parents_score(small, finished):
    stages = "train.stages=[{from_step:3,seq_len:64,global_batch:4}]"
    call(*small, stages, "train.steps=4", f"init.checkpoint={finished}", "run.dir=run").ok()
    short = column(finished, "flops")[0] // (14 * 32)
    assert read("run/summary.json")["flops"] == 2 * 14 * 32 * short + 2 * 4 * 64 * (short + 12 * 2 * 32 * 32)
    branch = RunCurves(RunDir(Path("run")), "tokens", ())
    assert branch.marks == [("stage", 2 * 14 * 32)] and "before/val_loss" not in branch.curves
    xs, scores, *_ = branch.curves["val_loss"].columns()
    assert xs.tolist() == [0, 2 * 14 * 32 + 2 * 4 * 64]
    assert scores.tolist() == [metrics("run")[0]["before/val_loss"], metrics("run")[-1]["val_loss"]]


def test_a_long_curve_is_short_and_keeps_its_spike(finished):
    shutil.copytree(finished, "long", ignore=shutil.ignore_patterns("code", "checkpoints"))
    write_jsonl(Path("long/metrics.jsonl"), ({"step": n, "loss": 99 if n == 777 else 1} for n in range(1, 20_002)))
    steps, means, low, high = RunCurves(RunDir(Path("long")), "step", ()).curves["loss"].columns()
    assert len(steps) <= MAX_POINTS and steps[-1] == 20_001 and means[-1] == low.max() == 1
    assert high.max() == 99 and steps[high.argmax()] == pytest.approx(777, abs=16)


@pytest.mark.slow
def test_tensorboard_has_each_step_once_after_a_kill(small):
    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

    def values(reader, name):
        return [(event.step, event.value) for event in reader.Reload().Scalars(name)]

    class Kill:
        def on_step(self, run, record):
            if run.step == int(os.environ["KILL_AT"]):
                os.kill(os.getpid(), signal.SIGKILL)

    def train(*overrides):
        import harness

        harness.Kill = Kill
        harness.command([*small, "run.dir=run", "+callbacks.kill._target_=harness.Kill", "eval.every=3", *overrides])

    run(lambda: train("train.stop_at=2"), env={"KILL_AT": 0}).ok()  # It is turned on in mid-run.
    killed = Job(lambda: train("log.tensorboard=true", "checkpoint.every=4"), env={"KILL_AT": 8}).wait()
    left_open = EventAccumulator("run/tensorboard")
    assert killed.codes == [-signal.SIGKILL] and len(values(left_open, "loss")) == 7
    with next(Path("run/tensorboard").iterdir()).open("ab") as file:
        file.write(b"\x09" + bytes(14))  # half an event
    run(lambda: train("log.tensorboard=true"), env={"KILL_AT": 0}).ok()
    assert read("run/provenance.json")["launches"][-1]["after_step"] < 7
    names = {name for record in metrics("run") for name in record} - {"step", "batch_hash", "val_text"}
    for reader in (left_open, EventAccumulator("run/tensorboard", purge_orphaned_data=False)):
        for name in names:
            assert values(reader, name) == [(r["step"], np.float32(r[name])) for r in metrics("run") if name in r]
    assert column("run", "flops") == [step * column("run", "flops")[0] for step in range(1, 9)]


def test_compare_and_report_show_where_two_runs_part(small, finished):
    for stop in (3, "null"):
        call(*small, "run.dir=other", "schedule.decay=0.25", f"train.stop_at={stop}").ok()
    shown = call("compare", finished, "other").ok().output
    assert "Batches: the same" in shown and "Losses: first differ at step 4" in shown and "Code: the same" in shown
    call("report", finished, "other", "-o", "both.svg").ok()
    assert all(text in Path("both.svg").read_text() for text in ("schedule.decay=0.25", "restart", "Gradient norm"))
    assert (finished / "report.png").read_bytes().startswith(b"\x89PNG")
    call("compare", "nowhere").refused("not a run folder")


def test_compare_finds_a_sweep_in_a_run_and_ranks_only_scores_of_one_text(small, finished, store):
    shutil.copytree(finished, "run")
    other = [f"data.source={store.parent}/stories.jsonl", "data.dir=own", "data.val_fraction=0.2"]
    call(*small, *other, "data.tokenizer=bytes", "train.steps=20", "run.dir=run/inner").ok()
    assert "is ranked apart" in call("compare", "run", "--output", "both.json").ok().output
    first, second = read("both.json")
    assert first["val_text"] != second["val_text"] and first["val_bpb"] > second["val_bpb"]

    write_jsonl("common.jsonl", stories(9, seed=5))
    for name in ("run", "run/inner"):
        call("eval", f"eval.model={name}", "data.val_source=common.jsonl", "eval.output=scores.json").ok()
    score = read("scores.json")["val"]
    name = f"val_bpb/@{score['val_text']}"
    assert f"Ranked by {name}" in call("compare", "run", "--output", "both.json").ok().output
    first, second = read("both.json")
    assert first["run"] == "run/inner" and score["val_bpb"] == first[name] < second[name]
    call("compare", "run", "scores.json", "--output", "all.json").ok()  # A file's score of that text joins them.
    assert [row[name] for row in read("all.json")] == [first[name], first[name], second[name]]


def test_a_sweep_over_tokenizers_is_scored_on_one_text(small, store):
    keys = [*small[:-1], f"data.source={store.parent}/stories.jsonl", "train.steps=1", "data.val_fraction=0.02"]
    call(*keys, "-m", "data.vocab_size=300,301", "run.dir=sweep").ok()
    assert "val_text" not in call("compare", "sweep").ok().output
    call(*keys, "-m", "data.vocab_size=300,301", "eval.max_tokens=50", "run.dir=sampled").ok()
    assert "is ranked apart" in call("compare", "sampled").ok().output


def test_compare_knows_of_a_resume_under_other_code(small, finished):
    call(*small, "train.stop_at=2", "run.dir=run").ok()
    Path("run/code/codsworth/files.py").write_text("older")
    call(*small, "run.dir=run").ok()
    shutil.copy(finished / "code/codsworth/files.py", "run/code/codsworth")
    assert "Code: run was resumed with changes to codsworth/files.py" in call("compare", finished, "run").ok().output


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


@pytest.mark.slow
def test_wandb_gets_one_run_with_every_step(small):
    for stop in (3, "null"):
        run([*small, "run.dir=run", "wandb.mode=offline", f"train.stop_at={stop}"], env={"FULL": 1}).ok()
    (file,) = Path("run/wandb").glob("offline-run-*/*.wandb")  # On a sync, a second with its id would replace it.
    written = records(file)
    assert {record.run.run_id for record in written if record.HasField("run")} == {read("run/provenance.json")["id"]}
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
