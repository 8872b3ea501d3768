"""`codsworth.train`, and the steps that it shares with the command line: compose, check, and find the run's folder."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from datetime import datetime
from pathlib import Path
from typing import Any

import hydra
from hydra.core.utils import setup_globals
from loguru import logger
from omegaconf import DictConfig, OmegaConf

from codsworth.checkpoint.locate import RUNS, begun_by, locate
from codsworth.checkpoint.migrate import upgrade_config
from codsworth.config import load
from codsworth.config.checks import build, unused_key_warnings
from codsworth.config.keys import KEYS, Tree, changed, describe_foreign, flatten, nest, owner, recipe_keys
from codsworth.config.load import Loaded
from codsworth.config.schema import Config, TrainConfig
from codsworth.config.stages import check_stages
from codsworth.distributed.launch import detect, slurm_job
from codsworth.errors import UserError
from codsworth.files import digest, read_json, refuse_url, write_json
from codsworth.ladder import rungs
from codsworth.process import import_function

ConfigLike = Mapping[str, Any] | DictConfig | Sequence[str]


def train(config: ConfigLike) -> Path:
    """Train, or resume, under any launcher. Returns the run folder.

    Args:
        config: Overrides as on the command line, or a nested dict or DictConfig of the keys that differ from the demo.
    """
    from codsworth.training import loop

    request = Request()
    return loop.train(request.settle(request.from_python(config)))


@dataclass
class Request:
    """What the runs of one launch have in common."""

    commands: Sequence[str] = ("train",)  # one, or "submit" and the one that it submits
    config_name: str = "config"
    saved: Config | None = None  # that of --config
    swept: list[str] | None = None  # the keys that vary; None outside a sweep
    shares_run_dir: bool = True  # whether all runs of the sweep have one run.dir, which is then their parent
    started: datetime = field(default_factory=datetime.now)
    time: datetime | None = None  # what ${now:...} shows, once it has been asked for
    warned: set[str] = field(default_factory=set)

    def from_python(self, given: ConfigLike) -> Loaded:
        with load.own_hydra():
            if isinstance(given, DictConfig):
                if detect().world_size > 1 or slurm_job() or not OmegaConf.has_resolver("now"):
                    self._register_now(given)  # Otherwise the time of the caller's own Hydra app stands.
                return self._from_values(nest(load.resolved(given)))
            if isinstance(given, Mapping):
                return self._from_values(dict(given))
            words = given.split() if isinstance(given, str) else given
            if not (isinstance(words, Sequence) and all(isinstance(word, str) for word in words)):
                raise UserError('A config is a list of overrides such as ["train.steps=5"], a dict or a DictConfig.')
            overrides = [load.quoted(word) for word in words]
            with load.initialized():
                return self.load(hydra.compose("config", overrides), overrides)

    def _from_values(self, tree: Tree) -> Loaded:
        is_whole = len(flatten(tree)) > len(KEYS) / 2  # such as a config.yaml that the caller has loaded
        values = flatten(upgrade_config(tree) if is_whole else tree)
        is_fine_tuning = values.get("model.name") and values.get("model.weights") != "fresh"
        with load.initialized():
            cfg = hydra.compose("config", ["model=pretrained"] if is_fine_tuning else [])
        self._register_now(cfg)
        defaults = load.resolved(cfg)
        typed = {
            key: [key]
            for key, item in values.items()
            if item is not None and not (is_whole and item == defaults.get(key))
        }
        config = load.finish(defaults | values, typed)
        return Loaded(replace(config, command=None) if is_whole else config, typed, [], defaults | values, is_whole)

    def load(self, cfg: DictConfig, overrides: Sequence[str]) -> Loaded:
        """Check what Hydra has composed from these overrides."""
        self._register_now(cfg)
        loaded = load.load(cfg, overrides, self.config_name, self.saved)
        setup_globals()  # Hydra's own ${now:...} again, for its own settings.
        return loaded

    def settle(self, loaded: Loaded, overrides: Sequence[str] = ()) -> Config:
        """Give the warnings, and what the command needs besides: a run its folder, a ladder its sizes."""
        config = loaded.config
        command = self.commands[-1]
        label = None
        if self.swept is not None and (self.shares_run_dir or not config.run.dir):
            label = _label(config, overrides, self.swept)
        goes_on = config.init.checkpoint or config.model.is_pretrained
        if goes_on and command in ("train", "plan", "bench") and not config.foreign:
            config = import_function("training.inherit:inherit")(loaded, self.saved, begun_by(config, label))
        if config.init.checkpoint:
            check_stages(config)
        warnings = loaded.warnings + unused_key_warnings(config, loaded.typed, self.commands)
        if unknown := describe_foreign(config):
            if command != "eval":
                raise UserError(
                    f"This Codsworth does not know {unknown}. Remove that with ~KEY, or replace it. If an edited "
                    "Codsworth wrote this config, use that code, as `codsworth rerun` does."
                )
            warnings.append(f"This Codsworth does not know {unknown}, and goes on without.")
        for warning in warnings:
            if warning not in self.warned and detect().rank == 0:
                logger.warning(warning)
            self.warned.add(warning)

        given = KEYS if loaded.is_whole else loaded.typed
        if command == "train":
            return locate(config, given, label)
        if command == "ladder":
            refuse_url(str(config.run.dir), "A ladder's run.dir=")
            return locate(rungs.completed(config, loaded.typed), given, label and "", rungs.ladder_recipe)
        if command == "eval" and ("train.seq_len" in loaded.typed or config.train.seq_len != TrainConfig.seq_len):
            return changed(config, eval={"seq_len": config.eval.seq_len or config.train.seq_len})
        return config

    def _register_now(self, cfg: DictConfig) -> None:
        """Hydra's ${now:...} would give each rank, and each requeue, a folder of its own."""

        def now(pattern: str) -> str:
            if not self.time:
                self.time = datetime(2001, 1, 1)  # With any fixed time, the config is the same on all ranks.
                self.time = _agreed_time(self.started, load.resolved(cfg))
            return self.time.strftime(str(pattern))

        OmegaConf.register_new_resolver("now", now, replace=True)


def _agreed_time(started: datetime, values: Tree) -> datetime:
    """Rank 0's. Slurm resets a job's own times on a requeue, so the first start's is kept on disk."""

    def first_start() -> str:
        if not (job := slurm_job()):
            return started.isoformat()
        job_id, restarts = job
        # A job may train several runs.
        which = digest([str(values.get(key)) for key in ["run.dir", *recipe_keys(Config())]])
        record = RUNS / "jobs" / job_id / f"now-{which[:12]}.json"
        if not (restarts and record.exists()):
            write_json(record, started.isoformat())
        return read_json(record)

    if detect().world_size == 1:
        return datetime.fromisoformat(first_start())
    from codsworth.distributed.world import init_distributed

    dist = build({key: item for key, item in values.items() if key.startswith("dist.")}).dist
    with init_distributed(dist, RUNS, device="cpu") as world:
        return datetime.fromisoformat(world.on_main(first_start))


def _label(config: Config, words: Sequence[str], swept: list[str]) -> str:
    """The swept values that decide the result, since runs that differ in no other are one run."""
    parts = []
    for key, _, text in (word.lstrip("+").partition("=") for word in words):
        if key in swept and (owner(key) not in KEYS or owner(key) in recipe_keys(config)):
            ending = re.sub(r"[^\w.-]+", "_", text).strip("_").encode()[-32:]  # Paths differ at their ends.
            parts.append(f"{key.replace('/', '_')}={ending.decode(errors='ignore')}")
    return "+".join(parts).encode()[:120].decode(errors="ignore")  # A file's name may have 255 bytes in all.
