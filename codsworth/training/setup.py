"""From a config to a Trainer: build the model, fit it to the hardware, parallelize it, and give it an optimizer."""

from functools import partial

import torch
from loguru import logger

from codsworth.checkpoint.start import Start
from codsworth.config.checks import format_size
from codsworth.config.schema import Config, ModelConfig
from codsworth.config.sizing import size_of
from codsworth.config.stages import in_stage, stages, stages_from
from codsworth.distributed.devices import neighbours_on_a_node
from codsworth.distributed.world import World
from codsworth.errors import UserError, suggest
from codsworth.model.creation import LoadedModel, check_takes_masks, create_model, padded_vocab
from codsworth.model.interface import parameter_count
from codsworth.model.pretrained import read_settings
from codsworth.model.storage import init_weights
from codsworth.training.bitwise import BitwiseParallel
from codsworth.training.fp8 import convert_to_fp8
from codsworth.training.fp16 import Fp16Trainer
from codsworth.training.optim import OPTIMIZERS, build_optimizer
from codsworth.training.parallel import DataParallel
from codsworth.training.schedule import SCHEDULES
from codsworth.training.staging import check_base_can_change
from codsworth.training.trainer import Trainer
from codsworth.tuning import memory
from codsworth.tuning.hardware import ComputeMode, choose_mode, configure_torch, device_name
from codsworth.tuning.plan import shard_sizes
from codsworth.tuning.tuner import Cluster, Plans, tune_memory


def build_trainer(cfg: Config, tokenizer_size: int, start: Start, world: World) -> Trainer:
    """Every rank must call this. A model that starts from a checkpoint gets its weights when that is loaded."""
    check_config(cfg, world.world_size, start.step + 1)
    loaded = build_model(cfg, tokenizer_size, world)
    mode = choose_mode(cfg, loaded, start.precision, world)
    logger.info(
        f"{parameter_count(loaded.model):,} parameters on {world.world_size} x {device_name(world.device)}: "
        f"{mode.precision}, {'compiled' if mode.compiled else 'eager'}, {torch.get_num_threads()} threads a rank."
    )
    if mode.precision == "fp8":  # before the tuner, which measures what these layers keep
        convert_to_fp8(loaded.model, mode)
    optimizer_memory = build_optimizer(loaded, cfg, mode.dtype, world).memory()
    budget = partial(memory.own_budget, world, cfg.train.memory_limit)
    cluster = Cluster(world.world_size, neighbours_on_a_node(world.roster), budget, world.gather)
    # From the step that was taken last, whose evaluation a signal may have cut short.
    plans = tune_memory(loaded, mode, optimizer_memory, cfg, cluster, start.step, start.plans)
    logger.info(plans)

    model = parallelize(loaded, mode, plans, cfg, world)
    if not start.checkpoint:
        with world.idle():
            init_weights(loaded, cfg.seed)
    optimizer = build_optimizer(loaded, cfg, mode.dtype, world, start.auto)  # FSDP has replaced the parameters.
    trainer = (Fp16Trainer if mode.precision == "fp16" else Trainer)(model, optimizer, plans, cfg, world)
    trainer.step = start.step
    return trainer


def build_model(cfg: Config, tokenizer_size: int, world: World) -> LoadedModel:
    configure_torch(cfg.train, world.device)
    widest = max(shard_sizes(cfg.train, world.world_size, 1).sizes)
    _check_weights_fit(cfg.model, tokenizer_size, widest, memory.tightest_budget(world, cfg.train.memory_limit))
    longest = in_longest_stage(cfg)
    torch.default_generator.manual_seed(cfg.seed)  # for what a constructor draws; on the CPU, so the same anywhere
    loaded = create_model(longest.model, tokenizer_size, longest.train.seq_len, world.device, may_shard=widest > 1)
    for base in {stage.rope_theta for stage in stages(cfg)} - {longest.model.rope_theta}:
        check_base_can_change(loaded, base)
    if cfg.data.mask_documents:
        check_takes_masks(loaded)
    if loaded.identity and not loaded.identity.is_qwen3:
        logger.info("The model's maths is not Qwen3's, so transformers loads it only with trust_remote_code=True.")
    gains = sum(parameter.numel() for parameter, role in loaded.model.roles().items() if role == "gain")
    if gains > parameter_count(loaded.model) / 5:  # Even a tiny transformer has far fewer gains and biases.
        logger.warning(f"{gains:,} weights are no matrices, and train at optim.gain_lr. See LanguageModel.roles.")
    return loaded


def parallelize(loaded: LoadedModel, mode: ComputeMode, plans: Plans, cfg: Config, world: World) -> DataParallel:
    kind = BitwiseParallel if cfg.train.bitwise else DataParallel
    if plans.shard > 1:
        from codsworth.training.fsdp import FullySharded as kind  # FSDP takes a while to import.
    # Blocks that any stage checkpoints must learn how before they are sharded.
    plan = max((tuned.plan for tuned in plans.tuned.values()), key=lambda plan: plan.activation_checkpointing)
    model = kind(loaded, mode, plan, cfg.train, world)
    if not model.module.chunked:
        logger.info("This model's logits are not just its hidden states times its head, so the loss uses all at once.")
    return model


def in_longest_stage(cfg: Config) -> Config:
    """What the model is built for, since it may have a table of positions. It must be able to take every other."""
    for stage in stages(cfg) if cfg.model.name and cfg.train.stages else ():
        read_settings(in_stage(cfg, stage).model, stage.seq_len)  # It refuses a context length or a RoPE base.
    return in_stage(cfg, max(stages(cfg), key=lambda stage: stage.seq_len))


def check_config(cfg: Config, world_size: int, from_step: int = 1) -> None:
    """What the schema alone cannot know."""
    for section, name, known in ("optim", cfg.optim.name, OPTIMIZERS), ("schedule", cfg.schedule.name, SCHEDULES):
        if name not in known:
            raise UserError(f"{section}.name={name} is not in training/{section}.py. {suggest(name, known)}")
    # Bitwise mode can leave a rank idle, since it needs no backward pass to take part in the sum.
    for stage in () if cfg.train.bitwise else stages_from(cfg, from_step):
        if stage.global_batch < world_size:
            raise UserError(
                f"A global_batch of {stage.global_batch} cannot be split among {world_size} ranks. Use fewer ranks, or "
                "raise train.global_batch, that of the stage, or the smallest of ladder.sizes."
            )


def _check_weights_fit(shape: ModelConfig, tokenizer_size: int, shard: int, budget: memory.Budget) -> None:
    """Before our model is built, since even its placeholders could get the process killed."""
    if shape.name or shape.factory:
        return
    # A sharded run still gathers one block, the embedding and the head.
    table = padded_vocab(shape, tokenizer_size) * shape.width
    weights = 4 * (size_of(shape) // min(shard, shape.layers) + table * (1 if shape.tied else 2))
    if 2 * weights > budget.room:
        raise UserError(
            f"The model's weights and gradients alone need {format_size(2 * weights)} on each rank, and optimizer "
            f"state about as much again, but {budget.limit} leaves {format_size(max(budget.room, 0))}. "
            "Use a smaller model, more memory or more ranks; `codsworth plan` shows what a run needs."
        )
