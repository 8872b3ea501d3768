"""The `codsworth` command: it parses and dispatches. Anything slow to import waits for the command that needs it."""

import argparse
import gc
import io
import os
import signal
import sys
import traceback
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, nullcontext, suppress
from dataclasses import dataclass
from importlib import import_module
from pathlib import Path
from typing import NoReturn

from codsworth import __version__
from codsworth.config.coercion import as_number
from codsworth.config.limits import MOST
from codsworth.distributed import signals
from codsworth.distributed.launch import Launch, detect
from codsworth.errors import CodsworthError, Diverged, UserError, explaining_disk_errors, suggest

Call = dict[str, object]  # the keyword arguments of a command's function
JOBS = ("train", "prepare", "eval", "ladder")  # These run for hours, under Slurm too.


@dataclass(frozen=True)
class Command:
    function: str
    summary: str
    example: str
    sections: tuple[str, ...] = ()  # For a command that takes overrides: the config keys that its help lists.

    def load(self) -> Callable[..., object]:
        module, name = self.function.split(":")
        return getattr(import_module(f"codsworth.{module}"), name)


COMMANDS = {
    "train": Command(
        "training.loop:train", "Train a model, or resume its run", "+experiment=350m optim.lr=0.01", ("",)
    ),
    "prepare": Command(
        "tools.prepare:prepare",
        "Turn a corpus into a token store",
        "data.source=corpus/ data.dir=data/mine",
        ("data",),
    ),
    "fetch": Command(
        "tools.prepare:fetch",
        "Download what a run needs, for nodes without internet",
        "+experiment=350m",
        ("data", "eval"),
    ),
    "plan": Command(
        "tools.estimate:estimate",
        "Estimate memory and time, with no GPU or data",
        "+experiment=350m plan.card=A100-40 plan.gpus=4",
        ("plan", "model", "train"),
    ),
    "bench": Command(
        "tools.bench:bench",
        "Time the real step on random tokens, under any launcher",
        "+experiment=350m bench.output=bench.json",
        ("bench", "model", "train"),
    ),
    "ladder": Command(
        "tools.ladder.climb:ladder",
        "Train a few small sizes, and predict the score of a large one",
        "ladder.predict=1e6 data.source=corpus/ run.dir=runs/ladder",
        ("ladder",),
    ),
    "eval": Command(
        "tools.evaluate:evaluate",
        "Score a checkpoint, a run or any transformers causal LM",
        "eval.model=runs/my-run eval.tasks=piqa,hellaswag",
        ("eval",),
    ),
    "submit": Command(
        "tools.submit:submit",
        "Send train, prepare, eval or ladder to Slurm",
        "train +experiment=350m cluster.nodes=2",
        ("cluster",),
    ),
    "sample": Command("tools.sample:sample", "Stream text from a checkpoint", 'runs/my-run "class Parser:"'),
    "inspect": Command(
        "tools.inspect:inspect", "Show a token store, or the batch of a run's step", "runs/my-run --step 120"
    ),
    "report": Command(
        "tools.compare:report", "Draw the curves of one run or several", "runs/sweep --x optim.lr --output lr.pdf"
    ),
    "compare": Command(
        "tools.compare:compare",
        "Rank runs, or set two runs or ladders side by side",
        "runs/sweep --output sweep.csv",
    ),
    "average": Command(
        "tools.average:average",
        "Merge checkpoints into one, by the mean of their weights",
        "runs/my-run/checkpoints/step_* --output mean",
    ),
    "export": Command(
        "tools.export.command:export", "Write a model to share, or for llama.cpp", "runs/my-run --output my-model.gguf"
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
        sys.stdout.reconfigure(errors="backslashreplace")
    # From the very start, because a warning from Slurm can come while torch is still being imported.
    with signals.caught() if argv and argv[0] in JOBS else nullcontext():
        code = _exit_code(argv)
        for number in signals.STOPS:  # A launcher's TERM must not turn the exit code into its own.
            signal.signal(number, signal.SIG_IGN)
    if code:
        with suppress(OSError):
            sys.stdout.flush()
        os._exit(code)  # Tearing down a process group whose peers are gone can hang.


def _exit_code(argv: list[str]) -> int:
    parsing = True  # What goes wrong before the command begins goes wrong on every rank.
    try:
        with explaining_disk_errors():
            with _importing():
                name, calls = parse(argv)
                parsing = False
                command = COMMANDS[name].load()
            return _run(command, calls)
    except CodsworthError as error:
        _report(f"error: {error}", on_every_rank=parsing)
        return error.exit_code
    except SystemExit as stop:
        return stop.code if isinstance(stop.code, int) else bool(stop.code)
    except KeyboardInterrupt:
        return 128 + signal.SIGINT
    except BrokenPipeError:  # as in `codsworth sample ... | head`
        return 128 + signal.SIGPIPE
    except Exception:
        _report(traceback.format_exc().rstrip(), on_every_rank=parsing)
        return 1


def _run(command: Callable[..., object], calls: list[Call]) -> int:
    """A sweep goes on past a run that diverges, and ends with a signal."""
    code = 0
    for index, arguments in enumerate(calls, 1):
        try:
            command(**arguments)
        except Diverged as error:
            code = error.exit_code
            _report(f"error: {error}", on_every_rank=True)
        if signals.stopped and index < len(calls):
            _report(f"{len(calls) - index} more runs of this sweep have not begun.", on_every_rank=True)
            break
    return code


def _report(message: str, on_every_rank: bool) -> None:
    """What every rank would say, rank 0 says for all."""
    launch = Launch()
    with suppress(UserError):  # The message may be about the launcher's variables.
        launch = detect()
    if launch.world_size > 1 and not on_every_rank:
        print(f"[rank {launch.rank}] {message}", file=sys.stderr, flush=True)
    elif launch.world_size == 1 or launch.rank == 0:
        print(message, file=sys.stderr, flush=True)


@contextmanager
def _importing() -> Iterator[None]:
    """torch's import makes many objects that live for good, and collecting them again and again is wasted."""
    gc.disable()
    try:
        yield
    finally:
        gc.freeze()
        gc.enable()


def parse(argv: list[str]) -> tuple[str, list[Call]]:
    """The command, and each call to it: one, or one for each run of a sweep."""
    if not argv or argv[0] in ("-h", "--help", "--version"):
        print(f"codsworth {__version__}" if "--version" in argv else _overview())
        raise SystemExit(0)
    name, *rest = argv
    if name not in COMMANDS:
        raise UserError(f"There is no command {name!r}. {suggest(name, COMMANDS)}")
    options = _parser(name).parse_intermixed_args(rest)

    from codsworth.console import log_to_console

    log_to_console(detect().rank)
    return name, _calls_with_configs(name, options) if COMMANDS[name].sections else [vars(options)]


def _calls_with_configs(name: str, options: argparse.Namespace) -> list[Call]:
    from codsworth.checkpoint.request import from_command_line
    from codsworth.config.compose import to_yaml

    commands, overrides = [name], options.overrides
    if name == "submit":
        commands.append(overrides.pop(0) if overrides and overrides[0] in JOBS else "train")
    configs = from_command_line(commands, overrides, options.multirun, options.config, options.config_dir)
    if options.cfg:
        print("---\n".join(map(to_yaml, configs)), end="")
        raise SystemExit(0)
    if name == "submit":
        return [{"command": commands[-1], "configs": configs}]
    return [{"config": config} for config in configs]


def _overview() -> str:
    listing = "".join(f"\n  {name:<9}{command.summary}" for name, command in COMMANDS.items())
    return f"usage: codsworth COMMAND [ARGUMENTS]\n{listing}\n\n`codsworth COMMAND --help` says more, with an example."


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        raise UserError(f"{message[0].upper()}{message[1:]}. See `{self.prog} --help`.")


def _parser(name: str) -> argparse.ArgumentParser:
    command = COMMANDS[name]
    description = f"{command.summary}.\n\nexample: codsworth {name} {command.example}"
    parser = _Parser(f"codsworth {name}", description=description, formatter_class=argparse.RawDescriptionHelpFormatter)
    add, default = parser.add_argument, "(default: %(default)s)"
    match name:
        case "sample":
            add("checkpoint", help="a checkpoint, run folder or hub name")
            add("prompt", nargs="?", default="")
            add("--chat", action="store_true", help="the prompt is a user's turn; without one, read turns from stdin")
            add("--max-tokens", type=int, default=200, help=default)
            add("--temperature", type=float, default=0.8, help=f"0 takes the likeliest token {default}")
            add("--top-p", type=float, default=0.95, help=default)
            add("--seed", type=_seed, default=0)
            add("--trust-remote-code", action="store_true", help="let the model run the code that it carries")
        case "inspect":
            add("path", type=Path, help="a token store, a run folder or a ladder's")
            add("--step", type=int, help="for a run: show the text of this step's batch")
        case "report":
            add("runs", nargs="+", type=Path, metavar="RUN")
            add("-o", "--output", type=_path, default=Path("report.png"), help=f"a .png, .svg or .pdf file {default}")
            add("--x", default="step", help=f"step, tokens, flops, seconds, parameters, or a swept key {default}")
            add("--y", action="append", metavar="METRIC", help="draw only these; repeat it, or write a,b or 'piqa/*'")
        case "compare":
            add("runs", nargs="+", type=Path, metavar="RUN")
            add("-o", "--output", type=_path, help="also write the table to a .csv, .json, .md or .tex file")
        case "average":
            add("checkpoints", nargs="+", type=_path, metavar="CHECKPOINT", help="a run folder stands for its newest")
            add("-o", "--output", type=_path, required=True, help="the folder to make")
        case "export":
            add("checkpoint", type=_path, help="a checkpoint, or a run folder for its newest")
            add("-o", "--output", type=_path, required=True, help="the .gguf file, or else the folder, to make")
            add("--dtype", choices=["fp32", "bf16"], default="fp32", help=f"bf16 is half the size {default}")
        case "verify":
            add("run", type=Path)
            add("--step", type=int, help="the checkpoint to replay up to (default: the newest)")
        case "rerun":
            add("run", type=Path)
            add("overrides", nargs="*", metavar="KEY=VALUE", help="the new run goes to RUN-rerun, or to run.dir")
        case "doctor":
            add("--dir", dest="folder", type=Path, default=Path("runs"), help=f"the folder to be shared {default}")
            add("--timeout", type=_seconds, default=120, help=f"seconds to wait for a rank {default}")
        case _:
            from codsworth.config.reference import help_text

            add("overrides", nargs="*", metavar="KEY=VALUE", help="Hydra overrides")
            add("-m", "--multirun", action="store_true", help="run every combination of comma-separated values")
            add("-c", "--cfg", choices=["job"], help="print the resolved config, and do nothing else")
            add("--config-dir", type=Path, default=Path("conf"), help=f"your own groups and experiments {default}")
            add("--config", type=Path, help="start from a run's config.yaml instead of the defaults")
            parser.epilog = help_text(command.sections)
    return parser


def _path(text: str) -> Path:
    """A shell leaves the ~ of --output=~/x as it is."""
    return Path(os.path.expanduser(text))


def _seed(text: str) -> int:
    if not (text.removeprefix("-").isdecimal() and -(2**63) <= int(text) < 2**64):
        raise argparse.ArgumentTypeError(f"{text} is not a whole number within the limit of 64 bits")
    return int(text)


def _seconds(text: str) -> float:
    most = MOST["dist.timeout"]
    if not 0 < (as_number(text) or 0) <= most:
        raise argparse.ArgumentTypeError(f"{text} is not a number above 0 and within the limit of {most:,}")
    return float(text)
