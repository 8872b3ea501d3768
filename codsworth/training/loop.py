"""Training, from top to bottom. docs/step.md walks through one step."""

from pathlib import Path

from codsworth.callbacks.creation import create_callbacks
from codsworth.callbacks.interface import Run
from codsworth.cluster.roster import neighbours_on_a_node
from codsworth.cluster.world import World
from codsworth.config.compose import ConfigLike
from codsworth.config.recipe import run_path
from codsworth.config.schema import Config
from codsworth.data.batches import RowCollator, read_ahead, worker_options
from codsworth.data.corpus import Corpus
from codsworth.data.loader import DistributedLoader, MapDataset, create_distributed_dataloader
from codsworth.data.samples import DataPosition, Samples
from codsworth.evaluation.scheduled import Evaluation
from codsworth.evaluation.tasks import Item
from codsworth.model.creation import Loaded
from codsworth.model.loss import Objective
from codsworth.model.wrapped import as_written, unwrapped
from codsworth.run.folder import RunFolder
from codsworth.run.parts import Stateful
from codsworth.run.request import from_python
from codsworth.training import conventions, lifecycle
from codsworth.training.auto import choose_mode
from codsworth.training.averaging import WeightAverage
from codsworth.training.launch_record import introduce, record_launch
from codsworth.training.optimizers import create_optimizers
from codsworth.training.parallelize import parallelize
from codsworth.training.saving import Saver, restore
from codsworth.training.schedule import rate_share
from codsworth.training.setup import give_weights, make_model, open_data, shard_groups
from codsworth.training.start import Start, find_start
from codsworth.training.step import Trainer
from codsworth.tuning.saved_plan import Tuned, read_plan
from codsworth.tuning.training_step import TrainingStep
from codsworth.tuning.tuner import tune_batch_size


def train(config: ConfigLike) -> Path:
    """Train, or resume, under any launcher. Returns the run folder.

    Args:
        config: Overrides as on the command line, or a nested dict or DictConfig of the keys that differ from the demo.
    """
    config = from_python(config)
    folder = RunFolder(run_path(config))
    with lifecycle.job(config, folder) as world:
        corpus, tasks = open_data(config, folder, world)
        if not lifecycle.has_finished(folder, world):
            _train(config, folder, corpus, tasks, world)
    return folder.path


def _train(config: Config, folder: RunFolder, corpus: Corpus, tasks: dict[str, list[Item]], world: World) -> None:
    samples = Samples(corpus, config)
    start = world.on_main(lambda: find_start(config, folder, corpus.fingerprint))
    loaded, tuned = make_tuned_model(config, corpus.tokenizer.size, start, folder.plan, world)
    trainer = make_trainer(config, loaded, tuned, start, world)
    loader = make_loader(config, samples, corpus.tokenizer.end_id, tuned, world)
    evaluation = Evaluation(
        config, corpus, tasks, loaded, trainer.objective, tuned.mode, tuned.plan.micro_batch, start.conventions, world
    )
    callbacks = create_callbacks(config, folder, loaded.model, tuned.mode, evaluation, world)

    # With the model, these make up a checkpoint.
    position = DataPosition(samples, loader)
    parts: dict[str, Stateful] = {
        "optimizer": trainer.optimizers,
        "trainer": trainer,
        "data": position,
        "callbacks": callbacks,
    }
    average = WeightAverage(unwrapped(loaded.model), config.train)
    if config.train.average:
        parts["average"] = average
    restore(start, loaded, parts)
    if not start.resuming:
        samples.skip(config.init.skip_batches)
    about = record_launch(config, folder, start, corpus, samples, tuned, world)
    saver = Saver(folder, loaded, corpus.tokenizer, parts, about, tuned.background_save, config, world)

    run = Run(config, as_written(loaded.model), start.step, world, folder.path)
    supervisor = lifecycle.Supervisor(run, trainer, evaluation, callbacks, saver, tuned)
    with supervisor.watching(), read_ahead(loader, supervisor.steps, samples.targets) as batches:
        for step in supervisor.steps:
            share = rate_share(config.schedule, config.train.steps, step, warm=config.init.state == "all")
            record, flags = trainer.step(step, batches, share, supervisor.poll)
            average.add(step)
            run.step = step
            if evaluation.due(step):
                record |= supervisor.evaluate(step)
            callbacks.on_step(run, record)
            supervisor.save_if_due(record, flags)
            if supervisor.stopping:
                break


def make_tuned_model(
    config: Config, tokenizer_size: int, start: Start, plan_file: Path | None, world: World
) -> tuple[Loaded, Tuned]:
    """Make the model, choose the precision, and fit the batch size and the sharding to the memory."""
    train, ranks = config.train, world.world_size
    loaded = make_model(config, tokenizer_size, world, start.conventions)
    mode = choose_mode(train, loaded, start.precision, world)
    objective = Objective(loaded.model, mode.dtype)
    introduce(loaded, objective.chunked, mode, world)

    optimizer = create_optimizers(loaded.model, loaded.model.roles(), config.optim, False, mode.dtype, world).memory()
    groups = shard_groups(config, loaded.model, mode.gpu, ranks, neighbours_on_a_node(world.roster))
    workload = TrainingStep(objective, loaded.vocab_size, optimizer, mode, config, groups)
    workload.saved = world.on_main(lambda: read_plan(plan_file, workload, ranks))
    size = tune_batch_size(objective, workload, train.global_batch, memory_limit=train.memory_limit)
    tuned = Tuned(size.choice, workload, ranks)
    return give_weights(loaded, tokenizer_size, config.seed, tuned.plan.shard, start, world), tuned


def make_trainer(config: Config, loaded: Loaded, tuned: Tuned, start: Start, world: World) -> Trainer:
    """Parallelize the model as planned, and give it its optimizers."""
    model, mode = loaded.model, tuned.mode
    objective = Objective(model, mode.dtype)
    gradient_sum = parallelize(objective, mode, tuned.plan, config.train, world)
    loaded.place_own_rows()
    roles = conventions.roles(model, start.conventions)
    optimizers = create_optimizers(model, roles, config.optim, loaded.is_pretrained, mode.dtype, world)
    return Trainer(objective, gradient_sum, optimizers, mode, config, world)


def make_loader(config: Config, samples: MapDataset, end_id: int, tuned: Tuned, world: World) -> DistributedLoader:
    """For each step, this rank's share of the global batch, as micro-batches of the tuned size."""
    collator = RowCollator(end_id, config.data.mask_documents)
    if tuned.mode.compiled:
        collator = collator.in_fixed_shapes(tuned.plan.micro_batch, config.train.seq_len)
    return create_distributed_dataloader(
        samples,
        tuned.plan.micro_batch,
        global_batch=config.train.global_batch,
        same_micro_batches=config.train.bitwise,
        shuffle=False,  # The samples come shuffled.
        collate_fn=collator,
        rank=world.rank,
        world_size=world.world_size,
        **worker_options(config.data, world.device),
    )
