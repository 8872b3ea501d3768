"""Training, from top to bottom. One step is Trainer.train_step, in trainer.py."""

import time
from contextlib import closing
from pathlib import Path

from codsworth.checkpoint.locate import run_path
from codsworth.checkpoint.metrics import append_metrics
from codsworth.checkpoint.run_dir import RunDir
from codsworth.checkpoint.start import find_start, open_run_corpus
from codsworth.config.schema import Config
from codsworth.data.corpus import Corpus
from codsworth.data.dataset import TrainData
from codsworth.distributed import signals
from codsworth.distributed.world import World
from codsworth.evaluation.tasks import Tasks, load_tasks
from codsworth.training import job
from codsworth.training.callbacks import Callbacks
from codsworth.training.checkpointer import Checkpointer
from codsworth.training.evaluator import Evaluator
from codsworth.training.schedule import lr_multiplier
from codsworth.training.setup import build_trainer
from codsworth.training.staging import staged_batches


def train(cfg: Config) -> Path:
    """Train, or resume, under any launcher. Every rank runs this. Returns the run folder."""
    run_dir = RunDir(run_path(cfg))
    with job.running(cfg, run_dir) as world:  # the process group, the folder's lock, signals and requeueing
        tasks = world.on_main(lambda: {} if run_dir.is_finished() else load_tasks(cfg.eval))  # fails early, if at all
        corpus = open_run_corpus(cfg, run_dir, world)  # tokenizes the text, if that is yet to be done
        if not job.has_finished(cfg, run_dir, world):
            _train(cfg, run_dir, corpus, tasks, world)
    return run_dir.path


def _train(cfg: Config, run_dir: RunDir, corpus: Corpus, tasks: Tasks, world: World) -> None:
    start = world.on_main(find_start, cfg, run_dir, corpus)  # from step 0, a resume, or a branch
    data = TrainData(corpus, cfg, start.first_position)
    trainer = build_trainer(cfg, corpus.tokenizer.size, start, world)  # the model, its memory plan and its optimizer
    model = trainer.model
    metrics = run_dir.metrics
    evaluator = Evaluator(cfg, corpus, tasks, model, trainer.plans)
    callbacks = Callbacks(cfg, run_dir, model)
    checkpointer = Checkpointer(cfg, run_dir, trainer, data, callbacks)
    checkpointer.load(start)
    checkpointer.about = job.record_launch(cfg, run_dir, start, data, trainer, world)

    steps = range(start.step + 1, min(cfg.train.steps, cfg.train.stop_at or cfg.train.steps) + 1)
    if cfg.train.stages:
        batches = staged_batches(cfg, steps, start, data, trainer, checkpointer)
    else:
        batches = data.batches(steps, model.plan.micro_batch, model.mode.compiled, world)

    with job.replanning_on_oom(cfg, run_dir, trainer), closing(checkpointer), closing(callbacks), closing(batches):
        scores = evaluator.on_start(start, metrics)
        stop = signals.agreed(world)
        callbacks.on_start(start.step)
        checkpointer.check()

        for step in steps:
            if stop:
                break
            began = time.perf_counter()
            batch = next(batches)
            result = trainer.train_step(step, batch, lr_multiplier(cfg, step))

            # Only some ranks may know that it is time to stop or to save, so that travels with the loss.
            flags = bool(signals.received), checkpointer.is_overdue()
            record, (stop, overdue) = trainer.finish_step(batch, result, began, flags)
            try:
                scores |= evaluator.run_if_due(step)
            except signals.Interrupted:  # The save must come in time. The next launch evaluates again.
                stop = True
            record |= scores
            scores = {}
            callbacks.on_step(step, record)
            if world.is_main:
                append_metrics(metrics, record)

            if trainer.bad_steps or step == cfg.train.steps:
                job.check_divergence(cfg, run_dir, step, trainer.bad_steps, record)
            if (is_last := stop or step == steps[-1]) or overdue or checkpointer.is_due(step):
                wait = is_last or callbacks.awaits_saves
                callbacks.on_save(checkpointer.save(step, wait, prune=not trainer.bad_steps))

        callbacks.on_end()
        if evaluator.last_scored == cfg.train.steps:
            job.finish(run_dir, model.loaded, evaluator.generate_samples(), world)
        else:
            job.pause(run_dir, trainer.step, by_signal=stop)
