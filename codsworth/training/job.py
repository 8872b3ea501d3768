"""How a run begins, what it says and records then, and how it ends: finished, stopped, diverged, or out of memory."""

import gc
import math
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress

from loguru import logger

from codsworth import bucket
from codsworth.checkpoint import checkpoints, provenance
from codsworth.checkpoint.metrics import LARGEST_LOSS, Record, copy_metrics, describe_scores, last_record
from codsworth.checkpoint.run_dir import RunDir
from codsworth.checkpoint.start import Start, optimizer_name
from codsworth.checkpoint.uploads import Uploads, in_bucket
from codsworth.cluster import requeue
from codsworth.config.schema import Config
from codsworth.config.stages import stages_from
from codsworth.console import log_to_file, quoted
from codsworth.data.dataset import TrainData
from codsworth.distributed import signals
from codsworth.distributed.launch import slurm_job
from codsworth.distributed.lock import locked
from codsworth.distributed.world import World, init_distributed
from codsworth.errors import Diverged, explaining_disk_errors, one_line
from codsworth.files import Json, revalidate, write_json
from codsworth.model.creation import LoadedModel
from codsworth.model.interface import parameter_count
from codsworth.report.plot import can_draw, draw
from codsworth.report.results import Result
from codsworth.training.averaging import first_averaged_step
from codsworth.training.schedule import lr_multiplier
from codsworth.training.setup import check_config
from codsworth.training.trainer import Trainer
from codsworth.tuning import memory
from codsworth.tuning.tuner import OutOfMemory


@contextmanager
def running(cfg: Config, run_dir: RunDir) -> Iterator[World]:
    """Join the other ranks, and hold the run folder. A run that a signal stops leaves this quietly, to come back."""
    gc.collect()  # The last run of a sweep must have left the memory free.
    memory.steady_allocator()
    divergence = None
    with init_distributed(cfg.dist, run_dir.path) as world, ExitStack() as held:
        check_config(cfg, world.world_size, cfg.train.steps)  # before hours of preparation; early stages may be over
        if url := bucket.url_of(run_dir.path):
            held.enter_context(in_bucket(cfg, run_dir, world))
        world.on_main(run_dir.check_recipe, cfg)
        if not world.on_main(run_dir.is_finished):  # Nothing in a finished run's folder is touched.
            world.on_main(lambda: url or held.enter_context(locked(run_dir.path, world)))
            revalidate(run_dir.path)
            held.enter_context(log_to_file(run_dir / f"logs/rank{world.rank}.log"))
            held.enter_context(explaining_disk_errors(run_dir.path))
            if world.is_main and cfg.cluster.requeue and (job := slurm_job()):
                held.enter_context(requeue.before_the_kill(job[0]))
            logger.info(f"Run folder: {run_dir.path}")
        try:
            yield world
        except signals.Interrupted as stop:
            logger.info(str(stop))
            requeue.after_signal(world, cfg.cluster, stop)
        except Diverged as error:
            divergence = str(error)  # Raised once all ranks have left in good order, so that a sweep can go on.
        except Exception:
            if signals.received:  # Slurm may signal every process of a job, and a compiler's do not survive that.
                requeue.requeue(cfg.cluster, run_dir.path, 0, signals.received)
            raise
    if divergence:
        raise Diverged(divergence)


def has_finished(cfg: Config, run_dir: RunDir, world: World) -> bool:
    if finished := world.on_main(run_dir.is_finished):
        logger.info(run_dir.finished_notice(cfg))
        provenance.warn_of_changed_source(run_dir)
        newest = checkpoints.newest(run_dir.checkpoints)
        if world.is_main and newest and not newest.with_name("latest").is_dir():
            with suppress(OSError):  # A copy lost the link, and may be read-only.
                checkpoints.link_latest(newest)
    return finished


def record_launch(cfg: Config, run_dir: RunDir, start: Start, data: TrainData, trainer: Trainer, world: World) -> Json:
    """Returns what each of this launch's checkpoints says about it. Every rank must call this."""
    machine = provenance.describe_machine(trainer.model.mode, world)

    def write() -> None:
        provenance.record_launch(run_dir, cfg, data, machine, start.step, start.checkpoint)
        trainer.plans.write(run_dir.plan)
        # Steps after the checkpoint will be taken again. A branch inherits the steps that led to it.
        origin = RunDir(start.checkpoint.resolve().parents[1]) if start.checkpoint and not start.resuming else run_dir
        copy_metrics(origin.metrics, run_dir.metrics, start.step)
        if Uploads.current:
            Uploads.current.begin(start.step)
        if not cfg.optim.factory:  # Its own arguments may win.
            logger.info(trainer.optimizer.describe_auto())
        _log_outlook(cfg, data)

    world.on_main(write)
    return {
        "optimizer": optimizer_name(cfg.optim),
        "auto": trainer.optimizer.auto,
        "data": data.corpus.fingerprint,
        "hardware": machine,
        "versions": provenance.versions(),
    }


def _log_outlook(cfg: Config, data: TrainData) -> None:
    """How much of the data the run will read, and what is likely to spoil it."""
    train = cfg.train
    for store, (_, epochs) in zip(data.corpus.train, data.epochs()):
        logger.info(f"{train.steps:,} steps take {epochs:.3g} epochs of {store.path} ({store.tokens:,} tokens).")
    if train.average and len({stage.rope_theta for stage in stages_from(cfg, first_averaged_step(train))}) > 1:
        logger.warning("train.average reaches back over a change of the RoPE base, so it mixes two models. Lower it.")
    if lr_multiplier(cfg, min(cfg.schedule.warmup, train.steps)) < 0.9:
        logger.warning(
            f"The learning rate never reaches its peak: in {train.steps} steps, it decays (schedule.decay="
            f"{cfg.schedule.decay}) before it has warmed up (schedule.warmup={cfg.schedule.warmup}). Lower either."
        )


def finish(run_dir: RunDir, loaded: LoadedModel, samples: list[str], world: World) -> None:
    """Leave a picture of the curves, and summary.json, which marks the run as finished."""

    def write() -> None:
        logger.info("Samples:\n" + "\n\n".join(map(quoted, samples)))
        curves = run_dir / "report.png"
        last = last_record(run_dir.metrics)
        if can_draw("`codsworth report`"):
            draw([run_dir], curves)
        totals = Result(run_dir).totals() | {"parameters": parameter_count(loaded.model)}
        write_json(run_dir / "summary.json", last | totals | {"samples": samples})
        logger.info(f"Finished: {describe_scores(last)}\n  model   {run_dir.checkpoints}/latest\n  curves  {curves}")

    world.on_main(write)


def pause(run_dir: RunDir, step: int, by_signal: bool) -> None:
    if by_signal:
        raise signals.Interrupted(
            f"Stopped on a signal after step {step}. The same command resumes.", run_dir.path, step
        )
    logger.info(f"Stopped after step {step}, as train.stop_at asks. Without it, the same command resumes.")


def check_divergence(cfg: Config, run_dir: RunDir, step: int, bad_steps: int, record: Record) -> None:
    # The last update is followed by no step that would show what it did, so its score must.
    ends_ruined = step == cfg.train.steps and not record.get("val_loss", 0) < LARGEST_LOSS
    if bad_steps >= min(cfg.train.max_bad_steps, cfg.train.steps) or (bad_steps and ends_ruined):
        raise Diverged(
            f"{bad_steps} steps in a row had a non-finite or overflowing loss or gradient. Look at the first with "
            f"`codsworth inspect {run_dir.path} --step {step - bad_steps + 1}`, and try a lower optim.lr."
        )
    if ends_ruined:
        what = f"{record['val_loss']:.3g}" if math.isfinite(record["val_loss"]) else "not finite"
        raise Diverged(f"The validation loss after the last step is {what}. Try a lower optim.lr.")


@contextmanager
def replanning_on_oom(cfg: Config, run_dir: RunDir, trainer: Trainer) -> Iterator[None]:
    """If memory runs out all the same, leave a smaller plan for the next launch."""
    try:
        yield
    except Exception as error:
        if not memory.is_out_of_memory(error):
            raise
        error.__traceback__ = None  # Its frames hold the activations.
        logger.error(one_line(error))
        failure = trainer.plans.shrink(run_dir.plan, trainer.step)
        if isinstance(failure, OutOfMemory):
            requeue.requeue(cfg.cluster, run_dir.path, trainer.step)
        raise failure from None
