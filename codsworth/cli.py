"""The `codsworth` command: it parses and dispatches. Anything slow to import waits for the command that needs it."""

import argparse
import io
import os
import signal
import sys
from collections.abc import Sequence
from contextlib import nullcontext, suppress
from pathlib import Path
from typing import Any, NamedTuple

from codsworth import __version__
from codsworth.distributed import signals
from codsworth.distributed.launch import detect, set_omp_wait_policy
from codsworth.errors import UserError, suggest
from codsworth.files import refuse_url
from codsworth.process import Parser, import_function, report, reporting

JOBS = ("train", "prepare", "eval", "ladder")  # These run for hours, under Slurm too.


class Command(NamedTuple):
    function: str
    summary: str
    example: str
    sections: str | None = None  # For a command that takes overrides: those of the config that its help lists.


COMMANDS = {
    "train": Command("app:run_hydra_app", "Train a model, or resume its run", "+experiment=350m optim.lr=0.01", ""),
    "prepare": Command(
        "tools.prepare:prepare", "Turn a corpus into a token store", "data.source=corpus/ data.dir=data/mine", "data"
    ),
    "fetch": Command(
        "tools.prepare:fetch", "Download what a run needs, for nodes without internet", "+experiment=350m", "data eval"
    ),
    "plan": Command(
        "tools.estimate:estimate",
        "Estimate memory and time, with no GPU or data",
        "+experiment=350m plan.card=A100-40 plan.gpus=4",
        "plan model train",
    ),
    "bench": Command(
        "tools.bench:bench",
        "Time the real step on random tokens, under any launcher",
        "+experiment=350m bench.output=bench.json",
        "bench model train",
    ),
    "ladder": Command(
        "tools.ladder:ladder",
        "Train a few small sizes, and predict the score of a large one",
        "ladder.predict=1e6 data.source=corpus/ run.dir=runs/ladder",
        "ladder",
    ),
    "eval": Command(
        "tools.evaluate:evaluate",
        "Score a checkpoint, a run or any transformers causal LM",
        "eval.model=runs/my-run eval.tasks=piqa,hellaswag",
        "eval",
    ),
    "submit": Command(
        "tools.submit:submit",
        "Send train, prepare, eval or ladder to Slurm",
        "train +experiment=350m cluster.nodes=2",
        "cluster",
    ),
    "sample": Command("tools.sample:sample", "Stream text from a checkpoint", 'runs/my-run "class Parser:"'),
    "inspect": Command(
        "tools.inspect:inspect", "Show a token store, or the batch of a run's step", "runs/my-run --step 120"
    ),
    "find": Command(
        "tools.find:find", "Find a text in a run's data, and the steps that train on it", 'runs/my-run "To be, or not"'
    ),
    "report": Command(
        "tools.compare:report", "Draw the curves of one run or several", "runs/sweep --x optim.lr --output lr.pdf"
    ),
    "compare": Command(
        "tools.compare:compare", "Rank runs, or set two runs or ladders side by side", "runs/sweep --output sweep.csv"
    ),
    "average": Command(
        "tools.average:average",
        "Merge checkpoints into one, by the mean of their weights",
        "runs/my-run/checkpoints/step_* --output mean",
    ),
    "export": Command(
        "tools.export:export", "Write a model to share, or for llama.cpp", "runs/my-run --output my-model.gguf"
    ),
    "verify": Command("tools.replay:verify", "Replay part of a run, and check that it repeats", "runs/my-run"),
    "rerun": Command(
        "tools.replay:rerun", "Repeat a run from its saved config and source", "runs/my-run run.dir=runs/again"
    ),
    "doctor": Command(
        "tools.doctor:doctor", "Check ranks, storage, network and devices, under any launcher", "--dir runs"
    ),
}


def main(argv: Sequence[str] | None = None) -> None:
    """Returns on success, and otherwise ends the process."""
    argv = list(sys.argv[1:] if argv is None else argv)
    if isinstance(sys.stdout, io.TextIOWrapper):  # A batch job's locale may be plain ASCII.
        sys.stdout.reconfigure(errors="backslashreplace", line_buffering=True)
    for number in (signal.SIGTERM, signal.SIGHUP):  # An exit removes what is half written. JOBS save first.
        if signal.getsignal(number) is signal.SIG_DFL:
            signal.signal(number, lambda number, _: sys.exit(128 + number))
    # From the very start, because a warning from Slurm can come while torch is still being imported.
    with signals.caught() if argv and argv[0] in JOBS else nullcontext():
        try:
            with reporting(on_every_rank=True):
                name, calls = parse(argv)
            with reporting(on_every_rank=False):
                for left, arguments in zip(reversed(range(len(calls))), calls):
                    import_function(COMMANDS[name].function)(**arguments)
                    if signals.stopped and left:
                        report(f"{left} more runs of this sweep have not begun.")
                        break
            code = 0
        except SystemExit as stop:
            code = stop.code if isinstance(stop.code, int) else bool(stop.code)
        for number in signals.STOPS:  # A launcher's TERM must not turn the exit code into its own.
            signal.signal(number, signal.SIG_IGN)
    if code:
        with suppress(OSError):
            sys.stdout.flush()
        os._exit(code)  # Tearing down a process group whose peers are gone can hang.


def parse(argv: list[str]) -> tuple[str, list[dict[str, object]]]:
    """The command, and the arguments of each call to it: one, or one for each run of a sweep."""
    if not argv or argv[0] in ("-h", "--help", "--version"):
        listing = "".join(f"\n  {name:<9}{command.summary}" for name, command in COMMANDS.items())
        usage = f"usage: codsworth COMMAND [ARGUMENTS]\n{listing}\n\n`codsworth COMMAND --help` says more."
        print(f"codsworth {__version__}" if "--version" in argv else usage)
        raise SystemExit(0)
    if argv[0] in ("-sc", "--shell-completion"):  # Hydra's completion script knows of no commands.
        argv = ["train", *argv]
    name, *rest = argv
    if name not in COMMANDS:
        raise UserError(f"There is no command {name!r}. {suggest(name, COMMANDS)}")
    import_function("console:log_to_console")(detect().rank)

    set_omp_wait_policy()
    command = COMMANDS[name]
    description = f"{command.summary}.\n\nexample: codsworth {name} {command.example}"
    if command.sections is None:
        return name, [vars(_parser(name, description).parse_intermixed_args(rest))]
    line = import_function("app:parse_command_line")(name, rest, description, command.sections)
    if name == "train":  # Its sweeps are run by Hydra's sweepers and launchers.
        return name, [{"line": line}]
    configs = line.configs()
    if name == "submit":
        return name, [{"command": line.request.commands[-1], "configs": configs}]
    return name, [{"config": config} for config in configs]


def _parser(name: str, description: str) -> Parser:
    parser = Parser(f"codsworth {name}", description=description, formatter_class=argparse.RawDescriptionHelpFormatter)
    add = parser.add_argument
    default = "(default: %(default)s)"
    listed: Any = {"action": "extend", "type": lambda text: text.split(","), "default": []}
    if name in ("report", "compare"):
        add("--label", dest="labels", action="append", default=[], metavar="OLD=NEW", help="rename a run or a metric")
    match name:
        case "sample":
            add("checkpoint", help="a checkpoint, run folder or hub name")
            add("prompt", nargs="?", default="")
            add("--chat", action="store_true", help="the prompt is a user's turn; without one, read turns from stdin")
            add("--max-tokens", type=int, default=200, help=default)
            add("--temperature", type=float, default=0.8, help=f"0 takes the likeliest token {default}")
            add("--top-p", type=float, default=0.95, help=default)
            add("--seed", type=int, default=0)
            add("--trust-remote-code", action="store_true", help="let the model run the code that it carries")
        case "inspect":
            add("path", type=_input, help="a token store, a run folder or a ladder's")
            add("--step", metavar="N|A-B", help="for a run: show the text of these steps' batches")
            add("--loss", metavar="CHECKPOINT", help="show the sequences with the highest loss under this checkpoint")
        case "find":
            add("path", type=_input, help="a run folder or a token store")
            add("text", nargs="?", help="exactly as it is written")
            add("--file", type=_path, help="many texts: one to a line, or a corpus with a field called text")
            add("-o", "--output", type=_path, help="a JSON file for all the documents, which data.exclude takes")
        case "report":
            add("runs", nargs="+", type=_input, metavar="RUN")
            add("-o", "--output", type=_path, default=Path("report.png"), help=f"a .png, .svg or .pdf file {default}")
            add("--x", default="step", help=f"step, tokens, flops, seconds, parameters, or a swept key {default}")
            add("--y", **listed, metavar="METRIC", help="draw only these; repeat it, or write a,b or 'piqa/*'")
        case "compare":
            add("runs", nargs="+", type=_input, metavar="RUN", help="or a JSON file of eval.output's or lm-eval's")
            add("-o", "--output", type=_path, help="also write the table to a .csv, .json, .md or .tex file")
            add("--baseline", metavar="RUN|KEY=VALUE", help="say of each other row whether it is really better")
            add("--metric", help="what to rank and judge by (default: val_bpb)")
            add("--columns", **listed, metavar="NAME", help="show only these, as in val_bpb,'*/acc',verdict")
        case "average":
            add("checkpoints", nargs="+", type=_input, metavar="CHECKPOINT", help="a run folder stands for its newest")
            add("-o", "--output", type=_path, required=True, help="the folder to make")
        case "export":
            add("checkpoint", type=_input, help="a checkpoint, or a run folder for its newest")
            add("-o", "--output", type=_path, required=True, help="the .gguf file, or else the folder, to make")
            add("--dtype", choices=["fp32", "bf16"], default="fp32", help=f"bf16 is half the size {default}")
        case "verify":
            add("run", type=_path)
            add("--step", type=int, help="the checkpoint to replay up to (default: the newest)")
        case "rerun":
            add("run", type=_path)
            add("overrides", nargs="*", metavar="KEY=VALUE", help="the new run goes to RUN-rerun, or to run.dir")
        case "doctor":
            add("--dir", dest="folder", type=_path, default=Path("runs"), help=f"the folder to be shared {default}")
            add("--timeout", type=float, default=120, help=f"seconds to wait for a rank {default}")
    return parser


def _path(text: str) -> Path:
    """A shell leaves the ~ of --output=~/x as it is."""
    refuse_url(text)
    return Path(os.path.expanduser(text))


def _input(text: str) -> Path:
    return import_function("bucket:local")(text)
