"""Training, from top to bottom."""

import gc
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, closing, contextmanager, suppress
from functools import partial
from pathlib import Path
from typing import Any

import torch
from loguru import logger

from codsworth.cluster import memory, requeue, signals
from codsworth.cluster.lock import locked
from codsworth.cluster.session import join
from codsworth.cluster.world import World
from codsworth.config.compose import as_config
from codsworth.config.recipe import run_path
from codsworth.config.schema import Config
from codsworth.data.batches import read_ahead
from codsworth.data.corpus import open_corpus
from codsworth.errors import Diverged, UserError
from codsworth.evaluation.sampling import generate
from codsworth.evaluation.tasks import load_tasks
from codsworth.files import write_json
from codsworth.run import provenance
from codsworth.run.console import Progress, describe_scores, log_to_file, quoted
from codsworth.run.folder import RunFolder
from codsworth.run.metrics import append_metrics, read_metrics, rewrite_metrics
from codsworth.run.parent import with_parent_located
from codsworth.run.tracking import Tracker
from codsworth.training.optimizers import check_optimizer
from codsworth.training.schedule import rate_share
from codsworth.training.setup import Run, set_up
from codsworth.tuning import tuner


def train(config: Config | Mapping[str, Any] | Sequence[str]) -> Path:
    """Train, or resume, under any launcher. Returns the run folder.

    Args:
        config: Overrides as on the command line, or a nested dict or DictConfig of the keys that differ from the demo.
    """
    config = as_config(config)
    check_optimizer(config.optim)
    folder = RunFolder(run_path(config))
    memory.steady_allocator()
    with join(config.dist, folder.path) as world, ExitStack() as stack:
        divergence = _launch(config, folder, world, stack)
    gc.collect()  # The next run of a sweep must find the memory free.
    if divergence:
        raise Diverged(divergence)
    return folder.path


def _launch(config: Config, folder: RunFolder, world: World, stack: ExitStack) -> str | None:
    """Returns what went wrong, if the run diverged."""
    try:
        if run := _start(config, folder, world, stack):
            with _shrinking_on_failure(run), closing(run.saver):
                _train(run, stack.enter_context(closing(Tracker(config, folder, world.is_main))))
    except signals.Interrupted as stop:
        logger.info(str(stop))
        requeue.after_signal(world, config.cluster, stop)
    except Diverged as error:
        return str(error)
    except Exception:
        if signals.received:  # Slurm signals every process of a job, and a compiler's do not survive that.
            requeue.requeue(config.cluster, folder.path, 0, signals.received)
        raise
    return None


def _train(run: Run, tracker: Tracker) -> None:
    config, world = run.config, run.world
    steps = range(run.step + 1, min(config.train.steps, config.train.stop_at or config.train.steps) + 1)
    schedule = partial(rate_share, config.schedule, config.train.steps, warm=config.init.state == "all")
    _redo_interrupted_evaluation(run, tracker)
    if signals.agreed(world):
        raise _interruption(run)
    progress = Progress(steps.start, config.train.steps, config.log.every, world.is_main)
    with closing(progress), read_ahead(run.batches, steps, config.data, world.device) as batches:
        for step in steps:
            with _traced(run, step):
                record = run.trainer.step(step, batches, schedule(step))
            run.step, record["mfu"] = step, record["tokens_per_s"] / run.tokens_per_s_at_peak
            if run.evaluation.due(step):
                with suppress(signals.Interrupted):
                    record |= run.evaluation.run(step)
            if world.is_main:
                append_metrics(run.folder / "metrics.jsonl", record)
                progress.show(record)
                tracker.log(record)
            _check_divergence(run, record)
            stopping, overdue = world.sum([bool(signals.received), run.saver.overdue()])
            last = bool(stopping) or step == steps[-1]
            if last or overdue or run.saver.due(step):
                run.saver.save(run.state(), last)
            if stopping:
                raise _interruption(run)
    if run.step < config.train.steps:
        logger.info(f"Stopped after step {run.step}, as train.stop_at asks. Without it, the same command resumes.")
    else:
        world.on_main(lambda: _finish(run, tracker))


def _interruption(run: Run) -> signals.Interrupted:
    message = f"Stopped on a signal after step {run.step}. The same command resumes."
    return signals.Interrupted(message, run.folder.path, run.step)


def _start(config: Config, folder: RunFolder, world: World, stack: ExitStack) -> Run | None:
    """None if the run has already finished, in which case nothing in its folder is touched."""
    if config.train.global_batch < world.world_size and not config.train.bitwise:
        raise UserError(
            f"train.global_batch={config.train.global_batch} cannot be shared among {world.world_size} ranks. "
            "Start fewer ranks, or raise it."
        )
    world.on_main(lambda: folder.check_recipe(config))
    if not world.on_main(folder.is_finished):
        world.on_main(lambda: stack.enter_context(locked(folder.path, world)))
        stack.enter_context(log_to_file(folder / f"logs/rank{world.rank}.log"))
        logger.info(f"Run folder: {folder.path}")
    tasks = world.on_main(lambda: {} if folder.is_finished() else load_tasks(config.eval))
    corpus = open_corpus(world.on_main(lambda: with_parent_located(config)), world)
    world.on_main(lambda: folder.check_data(config, corpus.fingerprint))
    if not world.on_main(folder.is_finished):
        return set_up(config, folder, corpus, tasks, world)
    logger.info(folder.finished_notice())
    provenance.warn_of_changed_source(folder)
    return None


def _redo_interrupted_evaluation(run: Run, tracker: Tracker) -> None:
    """A signal cuts an evaluation short, so that the save comes in time."""
    file = run.folder / "metrics.jsonl"
    if (
        run.step
        and run.evaluation.due(run.step)
        and run.world.on_main(lambda: any("val_loss" not in r for r in read_metrics(file)[-1:]))
    ):
        scores = run.evaluation.run(run.step)
        if run.world.is_main:
            *earlier, last = read_metrics(file)
            rewrite_metrics(file, [*earlier, last | scores])
            tracker.log(last | scores)


def _check_divergence(run: Run, record: dict[str, Any]) -> None:
    if "skipped" in record:
        logger.warning(
            f"Skipped step {run.step} ({record['skipped']}): loss {record['loss']:.4g}, "
            f"gradient norm {record['grad_norm']:.4g}."
        )
    if (count := run.trainer.history.bad_in_a_row) >= min(run.config.train.max_bad_steps, run.config.train.steps):
        raise Diverged(
            f"{count} steps in a row had a non-finite or overflowing loss or gradient. "
            f"Look at the first with `codsworth inspect {run.folder.path} --step {run.step - count + 1}`, "
            "and try a lower optim.lr."
        )


def _finish(run: Run, tracker: Tracker) -> None:
    from codsworth.run.report import draw

    folder, tokenizer = run.folder, run.evaluation.tokenizer
    run.loaded.model.eval()
    opening = tokenizer.decode(run.corpus.val[0].read(0, min(8, run.config.train.seq_len)))
    samples = [opening + "".join(generate(run.loaded, tokenizer, opening, 48, seed=seed)) for seed in range(2)]
    logger.info("Samples:\n" + "\n\n".join(map(quoted, samples)))
    tracker.log_samples(run.step, samples)
    draw([folder], folder / "report.png")
    last = read_metrics(folder / "metrics.jsonl")[-1]
    write_json(folder / "summary.json", last | {"samples": samples})
    logger.info(
        f"Finished: {describe_scores(last)}\n"
        f"  model   {folder / 'checkpoints/latest'}\n"
        f"  curves  {folder / 'report.png'}"
    )


@contextmanager
def _shrinking_on_failure(run: Run) -> Iterator[None]:
    try:
        yield
    except Exception as error:
        if not memory.is_out_of_memory(error):
            raise
        error.__traceback__ = None  # Its frames hold the activations.
        failure = tuner.shrink(run.tuned, run.config, run.world, run.folder / "plan.json")
        if isinstance(failure, tuner.OutOfMemory):
            requeue.requeue(run.config.cluster, run.folder.path, run.step)
        raise failure from None


@contextmanager
def _traced(run: Run, step: int) -> Iterator[None]:
    if step not in run.config.log.profile:
        yield
        return
    with torch.profiler.profile(record_shapes=True) as profile:
        yield
    (run.folder / "traces").mkdir(exist_ok=True)
    profile.export_chrome_trace(str(run.folder / f"traces/step{step}-rank{run.world.rank}.json"))
