"""From what the user asked for to configs that are equal on all ranks, with each warning said once."""

from collections.abc import Sequence
from datetime import datetime
from functools import partial
from pathlib import Path

from loguru import logger

from codsworth.checkpoint.sweeps import in_their_folders
from codsworth.checkpoint.version_choice import under_their_versions
from codsworth.config import effects
from codsworth.config.compose import Composed, ConfigLike, compose_any, compose_runs, sweep
from codsworth.config.interpolation import Clock
from codsworth.config.recipe import changed, recipe_hash, run_path
from codsworth.config.schema import Config, TrainConfig
from codsworth.distributed.launch import detect, slurm_job
from codsworth.files import digest, read_json, write_json
from codsworth.tools.ladder.rungs import as_ladders, with_size

RUNS = Path("runs")
ABOUT_A_RUN = ("train", "prepare", "plan", "bench", "ladder")  # Their overrides may name a run that has begun.


def from_python(given: ConfigLike) -> Config:
    """The config for `codsworth.train`."""
    clock = _clock()
    [composed] = under_their_versions(lambda version: [compose_any(given, clock, version)], [()])
    _warn([composed], ["train"])
    return in_their_folders([composed], [()])[0]


def from_command_line(
    commands: Sequence[str], overrides: list[str], multirun: bool, saved: Path | None, config_dir: Path
) -> list[Config]:
    """`commands` is one command, or "submit" and the one that it submits."""
    words = sweep(overrides) if multirun else [overrides]
    is_ladder = commands[-1] == "ladder"
    if is_ladder and not saved:
        words = [with_size(one) for one in words]
    compose = partial(compose_runs, commands[-1], words, saved, config_dir, _clock())
    runs = under_their_versions(compose, words, is_ladder) if commands[-1] in ABOUT_A_RUN else compose()
    _warn(runs, commands)
    if commands[-1] == "train":
        return in_their_folders(runs, words)
    if is_ladder:
        return as_ladders(runs)
    return [_with_scoring_context(run) if commands[-1] == "eval" else run.config for run in runs]


def _with_scoring_context(run: Composed) -> Config:
    """For `eval`, a train.seq_len that was given is the context, even if it equals the default."""
    config = run.config
    given = "train.seq_len" in run.typed or config.train.seq_len != TrainConfig.seq_len
    return changed(config, eval={"seq_len": config.train.seq_len}) if given and not config.eval.seq_len else config


def _warn(runs: list[Composed], commands: Sequence[str]) -> None:
    if detect().rank == 0:
        for warning in effects.warnings(runs, commands):
            logger.warning(warning)


def _clock() -> Clock | None:
    """What ${now:...} asks. A lone process outside Slurm has nobody to agree with."""
    if detect().world_size == 1 and not slurm_job():
        return None
    times: list[datetime] = []

    def once(config: Config) -> datetime:  # A command is composed under each recipe version, the first one first.
        if not times:
            times.append(_agreed_time(config))
        return times[0]

    return once


def _agreed_time(config: Config) -> datetime:
    """Rank 0's time. The ranks meet once just for this, because the folder that they would meet in may depend on it."""
    if detect().world_size == 1:
        return _time_of_first_start(config)
    from codsworth.distributed.session import init_distributed

    with init_distributed(config.dist, RUNS, device="cpu") as world:
        return datetime.fromisoformat(world.on_main(lambda: _time_of_first_start(config).isoformat()))


def _time_of_first_start(config: Config) -> datetime:
    """A requeued job must find its run again. Slurm resets a job's own times on a requeue, so ours is kept on disk."""
    if not (job := slurm_job()):
        return datetime.now()
    job_id, restarts = job
    which = digest([str(run_path(config)), recipe_hash(config)])[:12]  # One job may run several commands.
    record = RUNS / "jobs" / job_id / f"now-{which}.json"
    if not (restarts and record.exists()):
        record.parent.mkdir(parents=True, exist_ok=True)
        write_json(record, datetime.now().isoformat())
    return datetime.fromisoformat(read_json(record))
