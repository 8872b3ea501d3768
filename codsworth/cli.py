"""The `codsworth` command. Anything slow to import is imported by the command that needs it."""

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
from typing import Any, NoReturn

from codsworth import __version__
from codsworth.cluster import signals
from codsworth.cluster.launch import detect
from codsworth.errors import CodsworthError, Diverged, UserError, explaining_disk_errors, suggest


@dataclass(frozen=True)
class Command:
    function: str
    summary: str
    example: str
    sections: tuple[str, ...] = ()  # For a command that takes overrides: the config keys that its help lists.


COMMANDS = {
    "train": Command(
        "training.loop:train", "Train a model, or resume its run", "+experiment=350m optim.lr=0.01", ("",)
    ),
    "prepare": Command(
        "commands.prepare:prepare",
        "Turn a corpus into a token store",
        "data.source=corpus/ data.dir=data/mine",
        ("data",),
    ),
    "fetch": Command(
        "commands.prepare:fetch",
        "Download what a run needs, for nodes without internet",
        "+experiment=350m",
        ("data", "eval"),
    ),
    "plan": Command(
        "commands.plan:estimate",
        "Estimate memory and time, with no GPU or data",
        "+experiment=350m plan.card=A100-40 plan.gpus=4",
        ("plan", "model", "train"),
    ),
    "bench": Command(
        "commands.bench:bench",
        "Time the real step on random tokens, under any launcher",
        "+experiment=350m bench.output=bench.json",
        ("bench", "model", "train"),
    ),
    "eval": Command(
        "commands.evaluate:evaluate",
        "Score a checkpoint, a run or any transformers causal LM",
        "eval.model=runs/my-run eval.tasks=piqa,hellaswag",
        ("eval",),
    ),
    "submit": Command(
        "commands.submit:submit",
        "Send train, prepare or eval to Slurm",
        "train +experiment=350m cluster.nodes=2",
        ("cluster",),
    ),
    "sample": Command("commands.evaluate:sample", "Stream text from a checkpoint", 'runs/my-run "class Parser:"'),
    "inspect": Command(
        "commands.inspect:inspect", "Show a token store, or the batch of a run's step", "runs/my-run --step 120"
    ),
    "report": Command(
        "commands.compare:report", "Draw the curves of one run or several", "runs/sweep/* --output sweep.svg"
    ),
    "compare": Command("commands.compare:compare", "Rank runs, and show where two of them part", "runs/sweep/*"),
    "verify": Command("commands.replay:verify", "Replay part of a run, and check that it repeats", "runs/my-run"),
    "rerun": Command(
        "commands.replay:rerun", "Repeat a run from its saved config and source", "runs/my-run run.dir=runs/again"
    ),
    "doctor": Command(
        "commands.doctor:doctor", "Check ranks, storage, network and devices, under any launcher", "--dir runs"
    ),
}


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        raise UserError(f"{message[0].upper()}{message[1:]}. See `{self.prog} --help`.")


def main(argv: Sequence[str] | None = None) -> None:
    """Returns on success, and otherwise ends the process."""
    argv = list(sys.argv[1:] if argv is None else argv)
    if isinstance(sys.stdout, io.TextIOWrapper):  # A batch job's locale may be plain ASCII.
        sys.stdout.reconfigure(errors="backslashreplace")
    # From the very start, because a warning from Slurm can come while torch is still being imported.
    with signals.caught() if _names_a_job(argv) else nullcontext():
        code = _exit_code(argv)
        for number in signals.STOPS:  # A launcher's TERM must not turn the exit code into its own.
            signal.signal(number, signal.SIG_IGN)
    if code:
        with suppress(OSError):
            sys.stdout.flush()
        os._exit(code)  # Tearing down a process group whose peers are gone can hang.


def _names_a_job(arguments: list[str]) -> bool:
    """These commands run for hours, under Slurm too."""
    return arguments[:1] in (["train"], ["prepare"], ["eval"])


def _exit_code(argv: list[str]) -> int:
    shared = True
    try:
        with explaining_disk_errors():
            with _importing():
                name, calls = _parse(argv)
                shared = False
                command = _load(name)
            return _run(command, calls)
    except CodsworthError as error:
        _report(f"error: {error}", shared)
        return error.exit_code
    except SystemExit as stop:
        return stop.code if isinstance(stop.code, int) else bool(stop.code)
    except KeyboardInterrupt:
        return 128 + signal.SIGINT
    except BrokenPipeError:  # as in `codsworth sample ... | head`
        return 128 + signal.SIGPIPE
    except Exception:
        _report(traceback.format_exc().rstrip(), shared)
        return 1


def _report(message: str, shared: bool) -> None:
    """A `shared` message is the same on every rank, as one about the command line is."""
    try:
        launch = detect()
    except UserError:
        launch = None
    if not launch or launch.world_size == 1 or (shared and launch.rank == 0):
        print(message, file=sys.stderr, flush=True)
    elif not shared:
        print(f"[rank {launch.rank}] {message}", file=sys.stderr, flush=True)


@contextmanager
def _importing() -> Iterator[None]:
    """torch's import makes many objects that live for good, and collecting them again and again is wasted."""
    gc.disable()
    try:
        yield
    finally:
        gc.freeze()
        gc.enable()


def _load(name: str) -> Callable[..., Any]:
    from codsworth.run.console import log_to_console

    log_to_console(detect().rank)
    module, function = COMMANDS[name].function.split(":")
    return getattr(import_module(f"codsworth.{module}"), function)


def _run(command: Callable[..., Any], calls: list[dict[str, Any]]) -> int:
    code = 0
    for index, arguments in enumerate(calls, 1):
        try:
            command(**arguments)
        except Diverged as error:
            code = error.exit_code
            _report(f"error: {error}", shared=True)
        if signals.stopped and index < len(calls):
            _report(f"{len(calls) - index} more runs of this sweep have not begun.", shared=True)
            break
    return code


def _parse(argv: list[str]) -> tuple[str, list[dict[str, Any]]]:
    """The command, and the arguments of each call to it: one, or one for each run of a sweep."""
    if not argv or argv[0] in ("-h", "--help", "--version"):
        listing = "".join(f"\n  {name:<9}{command.summary}" for name, command in COMMANDS.items())
        usage = (
            f"usage: codsworth COMMAND [ARGUMENTS]\n{listing}\n\n`codsworth COMMAND --help` says more, with an example."
        )
        print(f"codsworth {__version__}" if "--version" in argv else usage)
        raise SystemExit(0)
    name, *rest = argv
    if name not in COMMANDS:
        raise UserError(f"There is no command {name!r}. {suggest(name, COMMANDS)}")
    command = COMMANDS[name]
    description = f"{command.summary}.\n\nexample: codsworth {name} {command.example}"
    parser = _Parser(f"codsworth {name}", description=description, formatter_class=argparse.RawDescriptionHelpFormatter)
    if not command.sections:
        _add_arguments(name, parser)
        return name, [vars(parser.parse_intermixed_args(rest))]

    from codsworth.config import compose, reference

    parser.add_argument("overrides", nargs="*", metavar="KEY=VALUE", help="Hydra overrides")
    parser.add_argument("-m", "--multirun", action="store_true", help="run every combination of comma-separated values")
    parser.add_argument("-c", "--cfg", choices=["job"], help="print the resolved config, and do nothing else")
    parser.add_argument(
        "--config-dir", type=Path, default=Path("conf"), help="your own groups and experiments (default: conf)"
    )
    parser.add_argument("--config", type=Path, help="start from a run's config.yaml instead of the defaults")
    parser.epilog = reference.help_text(command.sections)
    options = parser.parse_intermixed_args(rest)
    job = options.overrides.pop(0) if name == "submit" and _names_a_job(options.overrides) else "train"
    sweep = compose.sweep(options.overrides) if options.multirun else [options.overrides]
    configs = [compose.compose(overrides, options.config, options.config_dir) for overrides in sweep]
    configs = compose.separate_folders(configs)
    if options.cfg:
        print("---\n".join(map(compose.to_yaml, configs)), end="")
        raise SystemExit(0)
    if name == "submit":
        return name, [{"command": job, "configs": configs}]
    return name, [{"config": config} for config in configs]


def _add_arguments(name: str, parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    if name == "sample":
        add("checkpoint", help="a checkpoint, run folder or hub name")
        add("prompt", nargs="?", default="")
        add("--max-tokens", type=int, default=200, help="default: %(default)s")
        add("--temperature", type=float, default=0.8, help="0 takes the likeliest token (default: %(default)s)")
        add("--top-p", type=float, default=0.95, help="default: %(default)s")
        add("--seed", type=int, default=0)
        add("--trust-remote-code", action="store_true", help="let the model run the code that it carries")
    elif name == "inspect":
        add("path", type=Path, help="a token store or a run folder")
        add("--step", type=int, help="for a run: show the text of this step's batch")
    elif name in ("report", "compare"):
        add("runs", nargs="+", type=Path, metavar="RUN")
        if name == "report":
            add(
                "-o",
                "--output",
                type=Path,
                default=Path("report.png"),
                help="a .png or .svg file (default: %(default)s)",
            )
    elif name == "verify":
        add("run", type=Path)
        add("--step", type=int, help="the checkpoint to replay up to (default: the newest)")
    elif name == "rerun":
        add("run", type=Path)
        add("overrides", nargs="*", metavar="KEY=VALUE", help="the new run goes to RUN-rerun unless run.dir is given")
    elif name == "doctor":
        add(
            "--dir",
            dest="folder",
            type=Path,
            default=Path("runs"),
            help="the folder that must be shared (default: %(default)s)",
        )
        add("--timeout", type=float, default=120, help="seconds to wait for a rank (default: %(default)s)")
