"""What a launch tells the user before its first step, and writes into the run folder."""

import shutil
from typing import Any

import torch
from loguru import logger

from codsworth.checkpoint import provenance
from codsworth.checkpoint.metrics import copy_metrics
from codsworth.checkpoint.run_dir import RunDir
from codsworth.config.schema import Config
from codsworth.config.stages import stages_from
from codsworth.config.validation import format_size
from codsworth.data.corpus import Corpus
from codsworth.data.samples import Samples
from codsworth.distributed.world import World
from codsworth.model.creation import LoadedModel
from codsworth.model.interface import parameter_count
from codsworth.model.mode import ComputeMode
from codsworth.training.averaging import first_averaged_step
from codsworth.training.optim import optimizer_name
from codsworth.training.schedule import decay_start, rate_share
from codsworth.training.start import Start
from codsworth.tuning import hardware as chips
from codsworth.tuning.stages import TunedRun

MOST_CUT = 0.1  # of the conversations


def describe_machine(mode: ComputeMode, world: World) -> dict[str, Any]:
    return {
        "device": chips.device_name(world.device),
        "cuda": torch.version.cuda,
        "world_size": world.world_size,
        "nodes": len({member.node_rank for member in world.roster}),
        "threads": torch.get_num_threads(),
        "precision": mode.precision,
        "compiled": mode.compiled,
    }


def introduce(loaded: LoadedModel, chunked: bool, mode: ComputeMode, world: World) -> None:
    logger.info(
        f"{parameter_count(loaded.model):,} parameters on {world.world_size} x {chips.device_name(world.device)}: "
        f"{mode.precision}, {'compiled' if mode.compiled else 'eager'}, {torch.get_num_threads()} threads a rank."
    )
    if loaded.identity and not loaded.identity.is_qwen3:
        logger.info("The model's maths is not Qwen3's, so transformers loads it only with trust_remote_code=True.")
    if not chunked:
        logger.info("This model's logits are not just its hidden states times its head, so the loss uses all at once.")


def record_launch(
    config: Config,
    folder: RunDir,
    start: Start,
    corpus: Corpus,
    samples: Samples,
    tuned: TunedRun,
    auto: dict[str, float],
    world: World,
) -> dict[str, Any]:
    """Returns what each of this launch's checkpoints says about it. Every rank must call this."""
    machine = describe_machine(tuned.mode, world)

    def write() -> None:
        stores = [str(path.resolve()) for path in corpus.folders]
        data = {
            "fingerprint": corpus.fingerprint,
            "stores": stores,
            "weights": corpus.weights,
            "first_position": samples.first.to_dict(),
        }
        provenance.record_launch(folder, config, data, machine, start.step, start.checkpoint, start.conventions)
        tuned.write(folder.plan)
        # Steps after the checkpoint will be taken again. A branch inherits the steps that led to it.
        origin = RunDir(start.checkpoint.resolve().parents[1]) if start.checkpoint and not start.resuming else folder
        copy_metrics(origin.metrics, folder.metrics, start.step)
        if auto:
            logger.info(f"Set by rule: {' '.join(f'optim.{key}={found:.3g}' for key, found in auto.items())}.")
        _forecast(config, folder, corpus, samples, tuned)

    world.on_main(write)
    return {
        "conventions": start.conventions,
        "recipe": getattr(config, "recipe", "v2"),
        "optimizer": optimizer_name(config.optim),
        "rates_for": start.length(config)._asdict(),
        "auto": auto,
        "data": corpus.fingerprint,
        "hardware": machine,
        "versions": provenance.versions(),
    }


def _forecast(config: Config, folder: RunDir, corpus: Corpus, samples: Samples, tuned: TunedRun) -> None:
    train, settings, footprint = config.train, config.checkpoint, tuned.first.workload.footprint
    for store, (_, epochs) in zip(corpus.train, samples.epochs()):
        again = ", reshuffled each time" if epochs > 1 else ""
        logger.info(f"{train.steps:,} steps take {epochs:.3g} epochs of {store.path} ({store.tokens:,} tokens){again}.")
    _warn_of_long_conversations(config, corpus)
    averaged = stages_from(config, first_averaged_step(train)) if train.average else []
    if len({stage.rope_theta for stage in averaged}) > 1:
        logger.warning("train.average reaches back over a change of the RoPE base, so it mixes two models. Lower it.")
    warmup = config.schedule.warmup if config.init.state == "weights" else 0
    if warmup and rate_share(config.schedule, train.steps, min(warmup, train.steps)) < 0.9:
        logger.warning(f"This run is too short for schedule.warmup={warmup}, so it never reaches its peak rate.")
    copy = f"a copy of {format_size(footprint.whole_state)} in host memory"
    waits = f"Training waits for each save: {copy} does not fit."
    logger.info(f"Saves in mid-run write {copy}." if tuned.background_save else waits)
    lasting = train.steps // settings.keep_every if settings.keep_every else 0
    whole = settings.keep + 1 + (decay_start(config.schedule, train.steps) is not None)  # with one being written
    lasting_size = footprint.fixed["weights"] if settings.keep_weights_only else footprint.whole_state
    needed, free = whole * footprint.whole_state + lasting * lasting_size, shutil.disk_usage(folder.path).free
    logger.log(
        "WARNING" if needed > free else "INFO",
        f"Peak disk use: up to {format_size(needed)}, and {format_size(free)} is free.",
    )


def _warn_of_long_conversations(config: Config, corpus: Corpus) -> None:
    for index, store in enumerate(corpus.train):
        contexts = [stage.seq_len for stage in stages_from(config, 1) if stage.weights[index]]
        if store.has_masks and contexts and (share := (next(store.lengths()) > max(contexts) + 1).mean()) > MOST_CUT:
            logger.warning(
                f"{share:.0%} of the conversations in {store.path} are longer than the context of {max(contexts)}. "
                "They are cut, so answers lose their questions, and a row may have nothing to train on. "
                "Raise train.seq_len."
            )
