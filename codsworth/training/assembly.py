"""From a config to a trainer: the model, the plans that fit it into memory, and the optimizers."""

from pathlib import Path

from codsworth.config.schema import Config
from codsworth.config.stages import Stage, in_stage, stages_from
from codsworth.distributed.roster import neighbours_on_a_node
from codsworth.distributed.world import World
from codsworth.model.creation import LoadedModel
from codsworth.model.loss import ModelWithLoss
from codsworth.training import conventions
from codsworth.training.auto import choose_mode
from codsworth.training.launch_record import introduce
from codsworth.training.optim import create_optimizers
from codsworth.training.parallel import parallelize
from codsworth.training.rules import Scale
from codsworth.training.setup import check_batch_is_shareable, give_weights, make_model, shard_groups
from codsworth.training.start import Start
from codsworth.training.trainer import Trainer
from codsworth.tuning.saved_plan import read_plan
from codsworth.tuning.sharding import Groups
from codsworth.tuning.stages import Chosen, TunedRun, choose_for_stages
from codsworth.tuning.training_step import TrainingStep
from codsworth.tuning.tuner import tune_batch_size


def make_tuned_model(
    config: Config, tokenizer_size: int, start: Start, plan_file: Path | None, world: World
) -> tuple[LoadedModel, TunedRun]:
    """Make the model, choose the precision, and fit each stage's batch size and the sharding to the memory."""
    ranks = world.world_size
    check_batch_is_shareable(config, ranks, start.step + 1)
    loaded = make_model(config, tokenizer_size, world, start.conventions)
    mode = choose_mode(config, loaded, start.precision, world)
    objective = ModelWithLoss(loaded.model, mode.dtype)
    introduce(loaded, objective.chunked, mode, world)
    scale = Scale.of(config, loaded.model)
    optimizer = create_optimizers(loaded.model, loaded.model.roles(), config.optim, scale, mode.dtype, world).memory()

    def tune(stage: Stage, groups: Groups) -> Chosen:
        workload = TrainingStep(objective, loaded.vocab_size, optimizer, mode, in_stage(config, stage), groups)
        workload.saved = world.on_main(lambda: read_plan(plan_file, workload, ranks))
        size = tune_batch_size(objective, workload, stage.global_batch, memory_limit=config.train.memory_limit)
        return size.choice, workload

    groups = shard_groups(config, loaded.model, mode.gpu, ranks, neighbours_on_a_node(world.roster))
    # From the step that was taken last, whose evaluation a signal may have cut short.
    chosen = choose_for_stages(stages_from(config, start.step), groups, tune)
    tuned = TunedRun(chosen, ranks, is_staged=bool(config.train.stages))
    return give_weights(loaded, tokenizer_size, config.seed, tuned.first.plan.shard, start, world), tuned


def make_trainer(config: Config, loaded: LoadedModel, tuned: TunedRun, start: Start, world: World) -> Trainer:
    """Parallelize the model as planned, and give it its optimizers."""
    model, mode = loaded.model, tuned.mode
    objective = ModelWithLoss(model, mode.dtype)
    # Blocks that any stage recomputes must learn how before they are sharded.
    plan = max((one.plan for one in tuned.stages.values()), key=lambda plan: plan.activation_checkpointing)
    gradient_sum = parallelize(objective, mode, plan, config.train, world)
    loaded.place_own_rows()
    roles = conventions.roles(model, start.conventions)
    scale = Scale.of(config, model, start.length(config), loaded.is_pretrained)
    optimizers = create_optimizers(model, roles, config.optim, scale, mode.dtype, world)
    return Trainer(objective, gradient_sum, optimizers, mode, config, world)
