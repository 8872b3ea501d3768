"""Training, from top to bottom. docs/step.md walks through one step."""

from contextlib import closing
from pathlib import Path

from codsworth.callbacks.creation import create_callbacks
from codsworth.callbacks.interface import Run
from codsworth.checkpoint.parts import Stateful
from codsworth.checkpoint.request import from_python
from codsworth.checkpoint.run_dir import RunDir
from codsworth.config.compose import ConfigLike
from codsworth.config.recipe import run_path
from codsworth.config.schema import Config
from codsworth.data.corpus import Corpus
from codsworth.data.samples import DataPosition, Samples
from codsworth.distributed.world import World
from codsworth.evaluation.scheduled import Evaluation
from codsworth.evaluation.tasks import Item
from codsworth.model.wrapped import as_written, unwrapped
from codsworth.training import lifecycle
from codsworth.training.assembly import make_trainer, make_tuned_model
from codsworth.training.averaging import WeightAverage
from codsworth.training.first_position import first_position
from codsworth.training.launch_record import record_launch
from codsworth.training.saving import Saver, restore
from codsworth.training.schedule import rate_share
from codsworth.training.setup import open_data
from codsworth.training.staging import Staging, batches_of
from codsworth.training.start import find_start


def train(config: ConfigLike) -> Path:
    """Train, or resume, under any launcher. Returns the run folder.

    Args:
        config: Overrides as on the command line, or a nested dict or DictConfig of the keys that differ from the demo.
    """
    config = from_python(config)
    folder = RunDir(run_path(config))
    with lifecycle.job(config, folder) as world:
        corpus, tasks = open_data(config, folder, world)
        if not lifecycle.has_finished(config, folder, world):
            _train(config, folder, corpus, tasks, world)
    return folder.path


def _train(config: Config, folder: RunDir, corpus: Corpus, tasks: dict[str, list[Item]], world: World) -> None:
    start = world.on_main(lambda: find_start(config, folder, corpus.fingerprint))
    samples = Samples(corpus, config, world.on_main(lambda: first_position(config, folder, start, corpus)))
    loaded, tuned = make_tuned_model(config, corpus.tokenizer.size, start, folder.plan, world)
    trainer = make_trainer(config, loaded, tuned, start, world)
    staging = Staging(config, loaded, trainer.objective, tuned)
    evaluation = Evaluation(
        config, corpus, tasks, loaded, trainer.objective, tuned.mode, tuned.micro_batches, start.conventions, world
    )
    callbacks = create_callbacks(config, folder, loaded.model, tuned.mode, evaluation, world)
    run = Run(config, as_written(loaded.model), start.step, world, folder.path)

    # With the model, these make up a checkpoint.
    parts: dict[str, Stateful] = {
        "optimizer": trainer.optimizers,
        "trainer": trainer,
        "data": DataPosition(samples, lambda: run.step),
        "callbacks": callbacks,
    }
    average = WeightAverage(unwrapped(loaded.model), config.train)
    if config.train.average:
        parts["average"] = average
    restore(start, loaded, parts)
    about = record_launch(config, folder, start, corpus, samples, tuned, trainer.optimizers.auto, world)
    saver = Saver(folder, loaded, corpus.tokenizer, parts, about, tuned, config, world)

    supervisor = lifecycle.Supervisor(run, trainer, staging, evaluation, callbacks, saver)
    batches = batches_of(supervisor.steps, samples, corpus.tokenizer.end_id, config, tuned, world)
    with supervisor.watching(start.brings_trained_weights(config)), closing(batches):
        for step in supervisor.steps:
            supervisor.enter_stage_of(step)
            share = rate_share(config.schedule, config.train.steps, step, warm=config.init.state == "all")
            record, flags = trainer.step(step, batches, share, supervisor.poll)
            average.add(step)
            run.step = step
            record |= supervisor.evaluate_if_due(step)
            callbacks.on_step(run, record)
            supervisor.save_if_due(record, flags)
            if supervisor.stopping:
                break
