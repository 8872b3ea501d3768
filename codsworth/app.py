"""The Hydra app behind `train.py` and `codsworth train`. Other commands that take overrides share its command line."""

import json
import math
import os
import re
import sys
from argparse import Namespace
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import hydra
import yaml
from hydra._internal.utils import get_args_parser
from hydra.core.global_hydra import GlobalHydra
from hydra.core.hydra_config import HydraConfig
from hydra.core.utils import env_override
from hydra.types import RunMode
from omegaconf import DictConfig, OmegaConf

from codsworth import bucket
from codsworth.api import Request
from codsworth.checkpoint.locate import RUNS, is_named_by_us, run_path
from codsworth.checkpoint.migrate import read_config
from codsworth.config import load
from codsworth.config.keys import KEYS, SECTIONS, changed, flatten, nest, to_dict, value
from codsworth.config.schema import Config
from codsworth.config.yaml_files import CONF
from codsworth.console import log_to_console
from codsworth.distributed import signals
from codsworth.distributed.launch import detect
from codsworth.errors import Diverged, UserError
from codsworth.files import read_json
from codsworth.ladder.rungs import with_size
from codsworth.process import Parser, import_function, report, reporting

OUTPUTS = {"train": ["eval.items"], "eval": ["eval.items", "eval.output"], "bench": ["bench.output"]}  # by command


def run_hydra_app(line: "CommandLine") -> None:
    request = line.request
    diverged = []

    @hydra.main(config_path=load.MAIN, config_name="config", version_base="1.3")
    def job(cfg: DictConfig) -> float:
        """One run. Returns its validation bits per byte for a sweeper to minimize, or infinity if it did not finish."""
        context: Any = HydraConfig.get()
        overrides: Any = OmegaConf.to_container(context.overrides.task)  # unresolved, since it may name a secret
        is_local = _is_basic(context, "launcher")  # Otherwise this is another process, and Hydra carries errors home.
        log_to_console(detect().rank)
        with signals.caught():
            with reporting(on_every_rank=True) if is_local else nullcontext():
                line.note_sweep(context, context.mode == RunMode.MULTIRUN)
                config = request.settle(request.load(cfg, overrides), overrides)
            with reporting(on_every_rank=False) if is_local else nullcontext():
                try:
                    import_function("training.loop:train")(config)
                except Diverged as error:  # A sweep goes on, and to a search this is only a bad trial.
                    report(f"error: {error}")
                    if _is_basic(context, "sweeper"):
                        diverged.append(config)
                        if not is_local:
                            raise
        if signals.stopped:
            if request.swept is not None:
                report("Any later runs of this sweep have not begun.")
            sys.exit(bool(diverged))
        # A run that had finished before gives its score again.
        return read_json(run_path(config) / "summary.json", {}).get("val_bpb", math.inf)

    with reporting(on_every_rank=True), TemporaryDirectory() as scratch:
        sweep_settings = _prepare_sweep(line, scratch) if line.options.multirun and not line.only_shows else []
        sys.argv[1:] = [*sweep_settings, *line.overrides, *line.flags, f"--config-path={load.MAIN}"]
        with line.hydra(), env_override({"HYDRA_FULL_ERROR": "1"}):  # Hydra then leaves its errors to us.
            job()
    if diverged:
        sys.exit(Diverged.exit_code)


def _prepare_sweep(line: "CommandLine", scratch: str) -> list[str]:
    """Check every run that is known beforehand. Returns overrides of Hydra's own settings."""
    with line.hydra(), load.initialized():
        cfg = line.master_config()
        has_default_dir = cfg.hydra.sweep.dir.startswith("runs/hydra/")
    context = cfg.hydra
    settings = []
    text = OmegaConf.to_yaml(load.without_hydra(cfg))
    if re.search(r"\$\{hydra:(job|runtime.output_dir|sweep)", text):  # Only a launcher can resolve these.
        line.request.shares_run_dir = not re.search(r" dir: .*\$\{hydra:(job|runtime.output_dir|sweep.subdir)", text)
    elif _is_basic(context, "sweeper"):
        line.configs()
        if _is_basic(context, "launcher") and has_default_dir:
            settings.append(load.quoted(f"hydra.sweep.dir={scratch}"))  # It would hold nothing of use.
    if detect().world_size > 1 and not _is_basic(context, "launcher"):
        raise UserError("Each rank would launch the whole sweep. Use plain python, with hydra.launcher.tasks_per_node.")
    if detect().world_size > 1 and OmegaConf.select(context, "sweeper.sampler.seed", default=0) is None:
        settings.append("hydra.sweeper.sampler.seed=0")  # All ranks must draw the same trials.
    return settings


def _is_basic(context: DictConfig, plugin: str) -> bool:
    return context.runtime.choices[f"hydra/{plugin}"] == "basic"


@dataclass
class CommandLine:
    request: Request
    options: Namespace  # as Hydra's parser reads the flags
    flags: list[str]
    overrides: list[str]  # ready for Hydra
    folders: list[str | Path]  # to look for config files in
    help: str

    @property
    def only_shows(self) -> bool:
        return any(getattr(self.options, flag) for flag in ("help", "hydra_help", "info", "cfg", "shell_completion"))

    @contextmanager
    def hydra(self) -> Iterator[None]:
        with load.own_hydra(self.folders, self.help):
            if self.request.saved:  # It stands in for everything but the groups that are chosen beside it.
                chosen = {word.partition("=")[0] for word in self.overrides if "={" not in word} & SECTIONS.keys()
                tree = {name: node for name, node in to_dict(self.request.saved).items() if name not in chosen}
                load.store("config", load.escaped(tree), group="saved")
            yield

    def master_config(self) -> DictConfig:
        """What all runs of a sweep have in common."""
        loader = GlobalHydra.instance().config_loader()
        return loader.load_configuration(self.request.config_name, self.overrides, RunMode.MULTIRUN)

    def note_sweep(self, context: DictConfig, is_multirun: bool) -> list[str]:
        """Tell the request which keys vary. Returns the overrides, after any that a file gives to the sweeper."""
        params = OmegaConf.select(context, "sweeper.params") or {}
        overrides = [*(f"{key}={text}" for key, text in params.items()), *self.overrides]
        swept = [one.key_or_group for one in load.parse(overrides) if one.is_sweep_override()]
        if is_multirun and (swept or not _is_basic(context, "sweeper")):
            self.request.swept = swept
            self.request.shares_run_dir &= "run.dir" not in swept
        return overrides

    def compose(self) -> list[tuple[Config, DictConfig]]:
        """Each run's checked config, and what Hydra composed for it."""
        request = self.request
        runs = []
        with self.hydra(), load.initialized():
            multirun = self.options.multirun
            lists = load.expand(self.note_sweep(self.master_config().hydra, True)) if multirun else [self.overrides]
            for index, overrides in enumerate(lists):
                cfg = hydra.compose(request.config_name, overrides, return_hydra_config=True)
                cfg.hydra.job.num = cfg.hydra.job.id = index
                HydraConfig.instance().set_config(cfg)
                runs.append((request.load(cfg, overrides), overrides, cfg))
        request.shares_run_dir = len({loaded.config.run.dir for loaded, *_ in runs}) == 1
        return [(request.settle(loaded, overrides), cfg) for loaded, overrides, cfg in runs]

    def configs(self) -> list[Config]:
        configs = [config for config, _ in self.compose()]
        keys = OUTPUTS.get(self.request.commands[-1], ())
        outputs = [output for config in configs for output in {value(config, key) for key in keys}]
        if shared := next((output for output in outputs if output and outputs.count(output) > 1), None):
            raise UserError(f"Several runs of this sweep would write {shared}. Put ${{hydra:job.num}} in its name.")
        return configs


def parse_command_line(name: str, argv: Sequence[str], description: str = "", sections: str = "") -> CommandLine:
    """The one pass before Hydra. A flag that only shows something, such as --cfg, is answered here."""
    ours = Parser(f"codsworth {name}", add_help=False, allow_abbrev=False)
    ours.add_argument("--config", type=bucket.local)
    known, argv = ours.parse_known_args(argv)
    options = Parser(ours.prog, add_help=False, parents=[get_args_parser()]).parse_intermixed_args(argv)
    words = options.overrides
    flags = [word for word in argv if word not in options.overrides]
    commands = [name]
    if name == "submit":
        commands.append(words.pop(0) if words and words[0] in ("train", "prepare", "eval", "ladder") else "train")
    request = Request(commands, options.config_name or "config")
    folders = [folder for folder in (options.config_path, CONF, options.config_dir) if folder]
    if missing := [folder for folder in folders if not os.path.isdir(folder)]:
        raise UserError(f"{missing[0]} is not a folder. Name one that is laid out like conf/.")
    if options.shell_completion:  # Hydra would take the command's name for an override.
        os.environ["COMP_LINE"] = re.sub(r"(codsworth) +\w+ ", r"\1 ", os.environ.get("COMP_LINE", ""), count=1)
    if known.config:
        request.saved = _start_from(known.config, commands[-1], words)
        words.append("+saved=config")
    elif commands[-1] == "ladder":
        words = with_size(words)
    listed = (key for key in KEYS if key.startswith(tuple(sections.split()) or ""))
    keys = "\n".join(f"{key}={json.dumps(KEYS[key].default)}  {KEYS[key].metadata['doc']}" for key in listed).replace(
        '"', ""
    )
    overrides = [load.quoted(word, options.multirun) for word in words]
    description += f"\n\n== Keys, with their defaults ==\n{keys}"
    line = CommandLine(request, options, flags, overrides, [*folders, "conf"], description)

    if options.cfg == "job" and not (options.package or options.help):
        print("---\n".join(_shown(config, cfg, options.resolve) for config, cfg in line.compose()), end="")
        sys.exit(0)
    if line.only_shows:
        run_hydra_app(line)
        sys.exit(0)
    return line


def _start_from(path: Path, command: str, words: list[str]) -> Config:
    keys = {word.lstrip("+").partition("=")[0] for word in words}
    if "experiment" in keys:
        raise UserError("A saved config already is an experiment. Remove +experiment, and override single keys.")
    config = read_config(path)
    folder = Path(config.run.dir or "")
    is_a_runs = path.resolve().name == "config.yaml" and path.resolve().with_name("provenance.json").exists()
    if is_a_runs:
        config = changed(config, train={"stop_at": None})  # That was for the launch that wrote it.
    # A branch is not its parent. And a folder that we named is found again, unless the recipe has changed.
    if "init.checkpoint" in keys or (is_a_runs and folder.parent == RUNS and is_named_by_us(folder, config)):
        config = changed(config, run={"dir": None})
    if command == "eval":  # A run's author cannot vouch for the run's code on the reader's behalf.
        config = changed(config, model={"trust_remote_code": False})
    return config


def _shown(config: Config, cfg: DictConfig, resolve: bool) -> str:
    """As Hydra prints it, but checked, and with what model.size and train.tokens stand for."""
    values = flatten(to_dict(config))
    if not resolve:
        raw = flatten(OmegaConf.to_container(cfg))
        values |= {key: raw[key] for key in values if values[key] is not None and "${" in str(raw.get(key))}
    return yaml.safe_dump(nest(values), sort_keys=False, allow_unicode=True)
