import inspect
import os
import pty
import re
import shlex
import subprocess
import sys
from pathlib import Path

import pytest
from harness import ROOT, SMALL, call, column, run, spawn, torchrun

import codsworth
from codsworth import cli
from codsworth.cli import COMMANDS
from codsworth.process import import_function


def test_help_lists_every_command_without_importing_torch():
    output = spawn(sys.executable, "-X", "importtime", "-m", "codsworth", "--help").ok().output
    assert all(f"  {name} " in output for name in COMMANDS) and "torch" not in output
    output = spawn(sys.executable, "-X", "importtime", ROOT / "train.py", "--help").ok().output
    assert "optim.lr=auto" in output and "--config-name" in output and not re.search(r"\| +torch\n", output)


@pytest.mark.slow
@pytest.mark.parametrize("name", COMMANDS)
def test_the_example_in_each_help_reaches_the_commands_function(name, capsys):
    with pytest.raises(SystemExit):
        cli.parse([name, "--help"])
    example = re.search(r"^example: codsworth (.*)$", capsys.readouterr().out, re.MULTILINE)[1]
    parsed, calls = cli.parse(shlex.split(example))
    assert parsed == name and len(calls) == 1
    inspect.signature(import_function(COMMANDS[name].function)).bind(**calls[0])


def test_a_near_miss_gets_a_suggestion():
    call("trian").refused("Did you mean train?")
    run(["train", "train.stesp=1"], ranks=2).refused("Did you mean train.steps?")


def test_a_huge_number_in_a_flag_works_or_is_refused(finished):
    call("sample", finished, "--max-tokens=2", "--seed", "9" * 30).ok()
    call("doctor", "--timeout", "1e30").refused("limit")


def test_the_public_names_are_the_documented_ones():
    manual = (ROOT / "docs/api.md").read_text()
    assert all(callable(getattr(codsworth, name)) and f"## {name}" in manual for name in codsworth.__all__)


@pytest.mark.parametrize("ranks", [1, 2])
@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        (["data.source=nowhere.txt"], "matches no file"),
        (["data.source=empty.txt"], "is empty"),
        (["data.source=short.txt", "data.tokenizer=bytes"], "too few for one sequence"),
        (["data.dir=STORE", "data.tokenizer=bpe"], "another tokenizer"),
        (["data.dir=STORE", "model.vocab_size=100"], "model.vocab_size=auto"),
        (["data.dir=STORE", "eval.tasks=piqq"], "Did you mean piqa"),
        (["data.dir=STORE", "init.checkpoint=nowhere"], "not a checkpoint"),
        (["data.dir=STORE", "run.dir=short.txt/run"], "Not a directory"),
    ],
)
def test_bad_input_is_one_message_and_exit_code_2(store, overrides, message, ranks):
    Path("empty.txt").touch()
    Path("short.txt").write_text("There is hardly any text here.")
    words = ["train", *SMALL, *(one.replace("STORE", str(store)) for one in overrides)]
    (run(words, ranks) if ranks > 1 else call(*words)).refused(message)


def test_a_global_batch_smaller_than_the_world_is_refused(small):
    run([*small, "train.global_batch=2"], ranks=3).refused("3 ranks")


@pytest.mark.slow
def test_torchrun_prepares_once_and_sweeps(store):
    source = store.parent / "stories.jsonl"
    output = (
        torchrun(2, ROOT / "train.py", "-m", *SMALL, f"data.source={source}", "seed=1,2", "run.dir=sweep").ok().output
    )
    assert output.count("Preparing") == 1 and output.count("Finished") == 2
    one, other = Path("sweep").iterdir()
    assert sorted(path.name for path in Path().iterdir()) == ["data", "sweep"]  # Hydra leaves nothing.
    assert column(one, "step") == list(range(1, 9)) and column(one, "loss") != column(other, "loss")
    assert sorted(path.name for path in (one / "logs").iterdir()) == ["rank0.log", "rank1.log"]


@pytest.mark.slow
def test_a_terminal_gets_a_bar_and_a_log_gets_lines(small):
    ours, theirs = pty.openpty()
    environment = os.environ | {"TERM": "xterm", "COLUMNS": "120"}
    with subprocess.Popen([sys.executable, "-m", "codsworth", *small], stdout=theirs, stderr=theirs, env=environment):
        os.close(theirs)
        shown = b""
        with pytest.raises(OSError):  # how a terminal says that the program has ended
            while True:
                shown += os.read(ours, 4096)
    assert all(word in shown.decode() for word in ("━", "tokens/s", "MFU", "left"))
    plain = run([*small, "run.tag=plain"]).ok().output
    assert "step 8/8  loss" in plain and "\x1b" not in plain and "Samples" in plain


@pytest.mark.parametrize(
    "words",
    [
        "train data.stage_dir=s3://bucket/store",
        "train run.dir=s3://zoe:hunter2@bucket/run",
        "inspect https://example.org/run?signature=hunter2",
        "ladder run.dir=s3://bucket/ladder",
        "verify s3://bucket/run",
        "train data.mixture=[{source:'https://zoe:hunter2@example.org/a.txt'}]",
        "eval eval.model=x eval.output=gs://bucket/scores.json",
        "export run --output=s3://bucket/model",
    ],
)
def test_a_url_is_never_taken_for_a_local_path(words):
    assert "hunter2" not in call(*words.split()).refused("is a URL").output and not list(Path().iterdir())


def test_the_runs_of_a_sweep_do_not_share_an_output():
    call("eval", "-m", "eval.model=a,b", "eval.output=scores.json").refused("would write scores.json")
