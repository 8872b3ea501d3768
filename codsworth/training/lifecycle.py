"""All that can befall a run on its way: locks, signals, requeues, divergence, and a lack of memory."""

import gc
import math
from collections.abc import Iterator
from contextlib import ExitStack, closing, contextmanager, suppress

from loguru import logger

from codsworth.callbacks.interface import Callbacks, Run
from codsworth.checkpoint import checkpoints, provenance
from codsworth.checkpoint.metrics import LARGEST_LOSS, Record, amend_last_record, last_record
from codsworth.checkpoint.run_dir import RunDir
from codsworth.cluster import requeue
from codsworth.config.schema import Config
from codsworth.config.stages import describe, stage_at
from codsworth.console import log_to_file
from codsworth.distributed import signals
from codsworth.distributed.lock import locked
from codsworth.distributed.session import init_distributed
from codsworth.distributed.world import World
from codsworth.errors import Diverged
from codsworth.evaluation.scheduled import Evaluation
from codsworth.training.optim import check_optimizer
from codsworth.training.saving import Saver
from codsworth.training.setup import check_batch_is_shareable
from codsworth.training.staging import Staging
from codsworth.training.trainer import Trainer
from codsworth.tuning import memory
from codsworth.tuning.saved_plan import OutOfMemory


@contextmanager
def job(config: Config, folder: RunDir) -> Iterator[World]:
    """Join the other ranks, and hold the run folder. A run that a signal stops leaves this quietly, to come back."""
    check_optimizer(config.optim)
    memory.steady_allocator()
    divergence = None
    with init_distributed(config.dist, folder.path) as world, ExitStack() as held:
        check_batch_is_shareable(config, world.world_size, config.train.steps)  # Earlier stages may be over.
        world.on_main(lambda: folder.check_recipe(config))
        if not world.on_main(folder.is_finished):  # Nothing in a finished run's folder is touched.
            world.on_main(lambda: held.enter_context(locked(folder.path, world)))
            held.enter_context(log_to_file(folder / f"logs/rank{world.rank}.log"))
            logger.info(f"Run folder: {folder.path}")
        try:
            yield world
        except signals.Interrupted as stop:
            logger.info(str(stop))
            requeue.after_signal(world, config.cluster, stop)
        except Diverged as error:
            divergence = str(error)  # Raised once all ranks have left in good order, so that a sweep can go on.
        except Exception:
            if signals.received:  # Slurm may signal every process of a job, and a compiler's do not survive that.
                requeue.requeue(config.cluster, folder.path, 0, signals.received)
            raise
    gc.collect()  # The next run of a sweep must find the memory free.
    if divergence:
        raise Diverged(divergence)


def has_finished(config: Config, folder: RunDir, world: World) -> bool:
    if finished := world.on_main(folder.is_finished):
        logger.info(folder.finished_notice(config))
        provenance.warn_of_changed_source(folder)
        steps = checkpoints.steps_in(folder.checkpoints)
        if world.is_main and steps and not (folder.checkpoints / checkpoints.LATEST).is_dir():
            with suppress(OSError):  # A copy lost the link, and may be read-only.
                checkpoints.link_latest(checkpoints.path_of(folder.checkpoints, steps[-1]))
    return finished


class Supervisor:
    """Stands around the loop of steps, and decides when to save and when to stop."""

    def __init__(
        self, run: Run, trainer: Trainer, staging: Staging, evaluation: Evaluation, callbacks: Callbacks, saver: Saver
    ) -> None:
        self._run, self._trainer, self._evaluation = run, trainer, evaluation
        self._callbacks, self._saver, self._staging = callbacks, saver, staging
        self._folder, train = RunDir(run.folder), run.config.train
        self.steps = range(run.step + 1, min(train.steps, train.stop_at or train.steps) + 1)
        self.stopping = False
        self._scores_before: Record = {}

    @contextmanager
    def watching(self, score_first: bool) -> Iterator[None]:
        """With `score_first`, the weights are validated before the first step."""
        run = self._run
        with self._shrinking_on_failure(), closing(self._saver), closing(self._callbacks):
            self._redo_interrupted_evaluation()
            if score_first and self.steps:
                self.enter_stage_of(self.steps[0])
                self._scores_before = self._evaluation.run_before(self.steps[0])
            if signals.agreed(run.world):
                raise self._interruption()
            self._callbacks.on_start(run)
            self._saver.check_storable()
            yield
            if run.step == run.config.train.steps:
                self._evaluation.draw_samples()
            self._callbacks.on_end(run)
        if self.stopping and not run.world.on_main(self._folder.is_finished):
            raise self._interruption()
        if run.step < run.config.train.steps:
            logger.info(f"Stopped after step {run.step}, as train.stop_at asks. Without it, the same command resumes.")

    def poll(self) -> dict[str, bool]:
        """What only this rank knows. The step passes it on, so that all ranks act on it together."""
        return {"stop": bool(signals.received), "save": self._saver.overdue()}

    def enter_stage_of(self, step: int) -> None:
        if step not in (before := self._staging.stage).steps:
            self._saver.wait()  # A checkpoint that is being written still has to describe the model as it is.
            self._staging.enter(stage_at(self._run.config, step))
            logger.info(f"Next stage: {describe(self._staging.stage, before)}.")

    def evaluate_if_due(self, step: int) -> Record:
        """A signal cuts an evaluation short, so that the save comes in time. The next launch does it again."""
        scores, self._scores_before = self._scores_before, {}
        try:
            scores |= self._evaluation.run(step) if self._evaluation.due(step) else {}
        except signals.Interrupted:
            self.stopping = True
        return scores

    def save_if_due(self, record: Record, flags: set[str]) -> None:
        step = self._run.step
        self._check_divergence(record)
        self.stopping |= "stop" in flags
        last = self.stopping or step == self.steps[-1]
        if last or "save" in flags or self._saver.due(step):
            wait = last or self._callbacks.hear_of_saves
            self._callbacks.on_save(self._run, self._saver.save(step, wait, healthy=not self._trainer.bad_in_a_row))

    def _interruption(self) -> signals.Interrupted:
        message = f"Stopped on a signal after step {self._run.step}. The same command resumes."
        return signals.Interrupted(message, self._run.folder, self._run.step)

    def _redo_interrupted_evaluation(self) -> None:
        step, world, file = self._run.step, self._run.world, self._folder.metrics
        if not step or not self._evaluation.due(step):
            return
        last = world.on_main(lambda: last_record(file))
        if last and "val_loss" not in last:
            scores = self._evaluation.run(step)
            world.on_main(lambda: amend_last_record(file, scores))

    def _check_divergence(self, record: Record) -> None:
        train, step, count = self._run.config.train, self._run.step, self._trainer.bad_in_a_row
        # The last update is followed by no step that would show what it did, so its score must.
        ends_ruined = step == train.steps and not record.get("val_loss", 0) < LARGEST_LOSS
        if count >= min(train.max_bad_steps, train.steps) or (count and ends_ruined):
            raise Diverged(
                f"{count} steps in a row had a non-finite or overflowing loss or gradient. "
                f"Look at the first with `codsworth inspect {self._run.folder} --step {step - count + 1}`, "
                "and try a lower optim.lr."
            )
        if ends_ruined:
            what = "not finite" if not math.isfinite(record["val_loss"]) else f"{record['val_loss']:.3g}"
            raise Diverged(f"The validation loss after the last step is {what}. Try a lower optim.lr.")

    @contextmanager
    def _shrinking_on_failure(self) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            if not memory.is_out_of_memory(error):
                raise
            error.__traceback__ = None  # Its frames hold the activations.
            failure = self._staging.tuned.shrink(self._folder.plan, self._staging.stage)
            if isinstance(failure, OutOfMemory):
                requeue.requeue(self._run.config.cluster, self._run.folder, self._run.step)
            raise failure from None
