"""What a launch tells the user before its first step, and records in the run folder."""

import shutil
from typing import Any

from loguru import logger

from codsworth.checkpoint import provenance
from codsworth.checkpoint.metrics import copy_metrics
from codsworth.checkpoint.run_dir import RunDir
from codsworth.checkpoint.save import Checkpointer
from codsworth.checkpoint.start import Start, optimizer_name
from codsworth.config.checks import format_size
from codsworth.config.schema import Config
from codsworth.config.stages import stages, stages_from
from codsworth.data.dataset import TrainData
from codsworth.distributed.world import World
from codsworth.training.averaging import first_averaged_step
from codsworth.training.schedule import decay_start, lr_multiplier
from codsworth.training.trainer import Trainer

MOST_TRUNCATED = 0.1  # of the conversations


def log_launch(
    cfg: Config,
    run_dir: RunDir,
    start: Start,
    data: TrainData,
    trainer: Trainer,
    checkpointer: Checkpointer,
    world: World,
) -> dict[str, Any]:
    """Returns what each of this launch's checkpoints says about it. Every rank must call this."""
    machine, auto = provenance.describe_machine(trainer.model.mode, world), trainer.optimizer.auto

    def write() -> None:
        provenance.record_launch(run_dir, cfg, data, machine, start.step, start.checkpoint)
        trainer.plans.write(run_dir.plan)
        # Steps after the checkpoint will be taken again. A branch inherits the steps that led to it.
        origin = RunDir(start.checkpoint.resolve().parents[1]) if start.checkpoint and not start.resuming else run_dir
        copy_metrics(origin.metrics, run_dir.metrics, start.step)
        if not cfg.optim.factory:  # Its own arguments may win.
            logger.info(trainer.optimizer.describe_auto())
        _log_data(cfg, data)
        _log_schedule(cfg)
        _log_disk_use(cfg, run_dir, trainer, checkpointer.in_background)

    world.on_main(write)
    about = {"optimizer": optimizer_name(cfg.optim), "auto": auto, "data": data.corpus.fingerprint}
    return about | {"hardware": machine, "versions": provenance.versions()}


def _log_data(cfg: Config, data: TrainData) -> None:
    for index, (store, (_, epochs)) in enumerate(zip(data.corpus.train, data.epochs())):
        again = ", reshuffled each time" if epochs > 1 else ""
        logger.info(
            f"{cfg.train.steps:,} steps take {epochs:.3g} epochs of {store.path} ({store.tokens:,} tokens){again}."
        )
        seq_len = max((stage.seq_len for stage in stages(cfg) if stage.weights[index]), default=0)
        if store.has_masks and seq_len and (longer := (next(store.lengths()) > seq_len + 1).mean()) > MOST_TRUNCATED:
            logger.warning(
                f"{longer:.0%} of the conversations in {store.path} are longer than the context of {seq_len}. "
                "They are cut, so answers lose their questions, and a sequence may have nothing to train on. "
                "Raise train.seq_len."
            )


def _log_schedule(cfg: Config) -> None:
    train, warmup = cfg.train, cfg.schedule.warmup if cfg.init.state == "weights" else 0
    if train.average and len({stage.rope_theta for stage in stages_from(cfg, first_averaged_step(train))}) > 1:
        logger.warning("train.average reaches back over a change of the RoPE base, so it mixes two models. Lower it.")
    if warmup and lr_multiplier(cfg.schedule, train.steps, min(warmup, train.steps)) < 0.9:
        logger.warning(
            f"This run is too short for schedule.warmup={warmup}: it ends, or decays, before it reaches its peak "
            "learning rate. Lower schedule.warmup or schedule.decay."
        )


def _log_disk_use(cfg: Config, run_dir: RunDir, trainer: Trainer, in_background: bool) -> None:
    settings, footprint = cfg.checkpoint, trainer.plans.at(0).footprint
    copy = f"a copy of {format_size(footprint.checkpoint)} in host memory"
    logger.info(
        f"Saves in mid-run write {copy}." if in_background else f"Training waits for each save: {copy} does not fit."
    )
    lasting = cfg.train.steps // settings.keep_every if settings.keep_every else 0
    whole = settings.keep + 1 + (decay_start(cfg.schedule, cfg.train.steps) is not None)  # with one being written
    lasting_size = footprint.weights if settings.keep_weights_only else footprint.checkpoint
    needed, free = whole * footprint.checkpoint + lasting * lasting_size, shutil.disk_usage(run_dir.path).free
    logger.log(
        "WARNING" if needed > free else "INFO",
        f"Peak disk use: up to {format_size(needed)}, and {format_size(free)} is free.",
    )
