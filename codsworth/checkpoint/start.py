"""Where a launch starts: from nothing, from its run's latest checkpoint, or from the one that it branches off."""

from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from codsworth.checkpoint import branch, checkpoints, migrate
from codsworth.checkpoint.run_dir import RunDir
from codsworth.config.schema import Config, OptimConfig
from codsworth.data.corpus import Corpus, open_corpus
from codsworth.data.dataset import initial_position
from codsworth.data.sampler import Position
from codsworth.distributed.world import World
from codsworth.files import read_json
from codsworth.model.storage import WEIGHTS
from codsworth.model.tensor_files import TensorFiles


@dataclass
class Start:
    checkpoint: Path | None = None  # whose weights to take
    state: dict[str, Any] | None = None  # its state.json, if all its other parts are to be taken too
    resuming: bool = False
    step: int = 0  # the last one done
    first_position: Position | None = None  # in the data: the run's, and not this launch's
    position: Position | None = None  # this launch's, if it resumes
    precision: str | None = None  # of the steps that came before
    auto: dict[str, float] = field(default_factory=dict)  # the values of the optimizer's `auto` keys in those steps
    plan: dict[str, Any] | None = None  # an earlier launch's plan.json


def open_run_corpus(cfg: Config, run_dir: RunDir, world: World) -> Corpus:
    """Prepared if need be, and refused if the run has begun on other data. Every rank must call this."""
    located = world.on_main(lambda: branch.with_parent_located(cfg)) if cfg.init.checkpoint else cfg
    corpus = open_corpus(located, world)
    world.on_main(lambda: run_dir.check_data(cfg, corpus.fingerprint))
    return corpus


def find_start(cfg: Config, run_dir: RunDir, corpus: Corpus) -> Start:
    start = Start(plan=read_json(run_dir.plan) if run_dir.plan.exists() else None)
    if state := checkpoints.latest_valid(run_dir.checkpoints):
        start.checkpoint, start.resuming = checkpoints.path_of(run_dir.checkpoints, state["step"]), True
        start.position = checkpoints.data_position(state, corpus, cfg, run_dir)
    elif cfg.init.checkpoint:
        start.checkpoint, state = branch.open_parent(cfg, run_dir, corpus, optimizer_name(cfg.optim))
    if state and start.checkpoint:
        start.state, start.step, start.precision = state, state["step"], state["hardware"]["precision"]
        start.auto = state["auto"] or migrate.auto_settings(
            start.checkpoint, state, cfg, TensorFiles(start.checkpoint, WEIGHTS)
        )

    if run_dir.has_steps():  # Its first launch decided these.
        start.precision = run_dir.provenance()["hardware"]["precision"]
        start.first_position = run_dir.first_position(corpus)
        return start
    first = initial_position(corpus, cfg, start.step)
    if start.checkpoint:
        first = branch.continue_data(first, start.checkpoint, cfg, corpus)
    elif cfg.init.skip_batches:
        first = branch.skip_batches(first, cfg, corpus)
    start.first_position = first
    return start


def optimizer_name(optim: OptimConfig) -> str:
    return optim.factory["_target_"] if optim.factory else optim.name
