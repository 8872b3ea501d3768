"""Where a launch starts: from nothing, from its run's newest checkpoint, or from the one that it branches off."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

from loguru import logger

from codsworth.checkpoint import checkpoints
from codsworth.checkpoint.run_dir import CONVENTIONS, RunDir
from codsworth.config.schema import Config, ModelConfig
from codsworth.config.stages import stage_at
from codsworth.errors import UserError
from codsworth.files import read_json
from codsworth.training.optim import optimizer_name
from codsworth.training.rules import Length


@dataclass(frozen=True)
class Start:
    checkpoint: Path | None = None  # whose weights to take
    state: dict[str, Any] | None = None  # its state.json, if all its other parts are to be taken too
    resuming: bool = False
    precision: str | None = None  # of the steps that came before
    conventions: int = CONVENTIONS
    any_weights: bool = False  # A benchmark has no use for those of the seed.

    @property
    def step(self) -> int:
        return self.state["step"] if self.state else 0

    def length(self, config: Config) -> Length:
        """What the rates are set for. A branch that takes its parent's optimizer keeps them, at any length."""
        return Length(**self.state["rates_for"]) if self.state and "rates_for" in self.state else Length.of(config)

    def brings_trained_weights(self, config: Config) -> bool:
        """Whether the run's first step is next, and somebody has trained its weights before."""
        is_pretrained = config.model.name and config.model.weights == "trained"
        return not self.resuming and bool(self.checkpoint or is_pretrained)


def find_start(config: Config, folder: RunDir, fingerprint: str) -> Start:
    """`fingerprint` is that of the corpus."""
    state = checkpoints.newest_sound(folder.checkpoints)
    resuming = state is not None
    if state:
        checkpoint: Path | None = checkpoints.path_of(folder.checkpoints, state["step"])
    elif (checkpoint := _parent(config, folder)) and config.init.state == "all":
        state = checkpoints.read_state(checkpoint)
        _check_branch(checkpoint, state, config, fingerprint)
    if checkpoint and not resuming:
        _tell_of_new_base(checkpoint, stage_at(config, state["step"] + 1 if state else 1).rope_theta)
    if folder.has_steps():
        return Start(checkpoint, state, resuming, folder.provenance()["hardware"]["precision"], folder.conventions())
    if state:
        return Start(checkpoint, state, resuming, state["hardware"]["precision"], state["conventions"])
    return Start(checkpoint)


def _parent(config: Config, folder: RunDir) -> Path | None:
    if not config.init.checkpoint:
        return None
    # A run folder, or its latest link, may have moved on since this branch began.
    recorded = folder.parent_checkpoint() if folder.has_steps() else None
    return Path(checkpoints.locate(str(recorded or config.init.checkpoint)))


def _tell_of_new_base(parent: Path, base: float) -> None:
    """A branch that has the default may only have forgotten its parent's."""
    theirs = read_json(parent / "config.json").get("codsworth", {}).get("model", {}).get("rope_theta", base)
    if theirs != base and base == ModelConfig.rope_theta:
        logger.warning(f"The RoPE base goes from {theirs:g} to the default. model.rope_theta={theirs:g} keeps it.")
    elif theirs != base:
        logger.info(f"The RoPE base goes from {theirs:g} to {base:g}.")


def _check_branch(parent: Path, state: dict[str, Any], config: Config, fingerprint: str) -> None:
    if not checkpoints.is_whole(state):
        raise UserError(
            f"{parent} was kept without its optimizer state. Use init.state=weights, or another checkpoint."
        )
    if state["optimizer"] != optimizer_name(config.optim):
        raise UserError(f"{parent} has the state of optim={state['optimizer']}. Use that, or init.state=weights.")
    if state["step"] >= config.train.steps:
        raise UserError(f"{parent} is at step {state['step']}, and train.steps counts from the very start. Raise it.")
    if state["data"] != fingerprint and not (config.data.source or config.data.dir or config.data.mixture):
        raise UserError(
            f"{parent} was not trained on the default corpus. Repeat its run's overrides, "
            "or add --config RUN/config.yaml."
        )
    before, now = state["parts"]["data"]["seq_len"], stage_at(config, state["step"] + 1).seq_len
    if config.train.stages and now < before:
        logger.warning(
            f"The context falls from the parent's {before} to {now}. If more steps have moved the stages' from_share, "
            "give each stage its from_step instead."
        )
    if state["decayed"]:
        logger.warning("The parent's rate had begun to decay. To extend a run, branch from before its decay.")
