"""Opening a run's data and making its model, with the checks that belong to each."""

from collections import Counter, defaultdict

import torch
from loguru import logger

from codsworth.checkpoint.parent import with_parent_located
from codsworth.checkpoint.run_dir import CONVENTIONS, RunDir
from codsworth.config.schema import Config, ModelConfig
from codsworth.config.stages import in_stage, stages, stages_from
from codsworth.config.validation import format_size
from codsworth.data.corpus import Corpus, open_corpus
from codsworth.distributed.world import World
from codsworth.errors import UserError
from codsworth.evaluation.tasks import Item, load_tasks
from codsworth.model.context import check_base_can_change
from codsworth.model.creation import (
    LoadedModel,
    check_takes_masks,
    create_model,
    describe_model,
    padded_vocab,
    with_weights,
)
from codsworth.model.interface import LanguageModel, parameter_count
from codsworth.model.pretrained import read_settings
from codsworth.model.shards import Share
from codsworth.training import conventions
from codsworth.training.auto import configure_torch
from codsworth.training.start import Start
from codsworth.tuning import memory
from codsworth.tuning.sharding import Groups, possible_groups

MOST_IN_GAINS = 0.2  # of the weights. Even a model of a few thousand parameters has far fewer gains and biases.


def open_data(config: Config, folder: RunDir, world: World) -> tuple[Corpus, dict[str, list[Item]]]:
    """The corpus, prepared if need be, and the tasks, which come first so that a mistyped one costs no time."""
    tasks = world.on_main(lambda: {} if folder.is_finished() else load_tasks(config.eval))
    corpus = open_corpus(world.on_main(lambda: with_parent_located(config)), world)
    world.on_main(lambda: folder.check_data(config, corpus.fingerprint))
    return corpus, tasks


def make_model(config: Config, tokenizer_size: int, world: World, under: int = CONVENTIONS) -> LoadedModel:
    """On this rank's device. `under` is the version of the run's conventions.

    If the run may be sharded, this is only a stand-in for the tuner, and `give_weights` makes the real one.
    """
    configure_torch(config.train, world.device)
    widest = max(possible_groups(config.train, world.world_size, 1).sizes)
    _check_weights_fit(config.model, tokenizer_size, widest, memory.tightest_budget(world, config.train.memory_limit))
    longest = in_longest_stage(config)
    torch.default_generator.manual_seed(config.seed)  # On the CPU, so that a seed means the same weights anywhere.
    shape = conventions.model_config(longest.model, under)
    loaded = create_model(shape, tokenizer_size, longest.train.seq_len, world.device, stand_in=widest > 1)
    for base in {stage.rope_theta for stage in stages(config)} - {longest.model.rope_theta}:
        check_base_can_change(loaded, base)
    if config.data.mask_documents:
        check_takes_masks(loaded)
    _check_roles(loaded)
    return loaded


def in_longest_stage(config: Config) -> Config:
    """What the model is built for, since it may have a table of positions. It must be able to take every other."""
    longest = in_stage(config, max(stages(config), key=lambda stage: stage.seq_len))
    for stage in stages(config) if config.model.name and config.train.stages else ():
        read_settings(in_stage(config, stage).model, stage.seq_len)  # It refuses a context or a base.
    return longest


def give_weights(
    loaded: LoadedModel, tokenizer_size: int, seed: int, shard: int, start: Start, world: World
) -> LoadedModel:
    """The real model for a stand-in, now that the size of a shard group is known."""
    # Drawing billions of weights takes minutes, which a resume can spare if a checkpoint replaces every tensor.
    is_all_replaced = start.checkpoint and loaded.identity and not list(loaded.model.buffers())
    if not loaded.is_stand_in or (shard > 1 and (is_all_replaced or start.any_weights)):
        return loaded
    torch.default_generator.manual_seed(seed)
    with world.idle():
        return with_weights(loaded, tokenizer_size, Share(world.rank % shard, shard))


def shard_groups(config: Config, model: LanguageModel, gpu: bool, world_size: int, node_size: int) -> Groups:
    """A CPU's network is too slow to shard by choice, and a user's own parts may not be written for it."""
    own_parts = config.model.factory or config.optim.factory or config.callbacks
    groups = possible_groups(config.train, world_size, node_size, last_resort=not gpu or bool(own_parts))
    obstacle = _obstacle_to_sharding(model)
    if obstacle and 1 not in groups.sizes:
        raise UserError(
            f"{describe_model(config.model)} cannot be sharded, because {obstacle}. Change that, or remove train.shard."
        )
    return Groups() if obstacle else groups


def _obstacle_to_sharding(model: LanguageModel) -> str | None:
    blocks = model.get_blocks()
    homes = defaultdict(set)  # for each parameter, the blocks that have it; None is the rest of the model
    names = [f"{name}." for name, module in model.named_modules() if module in blocks]
    for name, parameter in model.named_parameters(remove_duplicate=False):
        homes[parameter].add(next((block for block in names if name.startswith(block)), None))
    obstacles = {
        "it has no list of blocks, nor get_blocks()": not blocks,
        "a parameter has the shape () and not (1,)": any(not parameter.ndim for parameter in homes),
        "a block shares a parameter with another part": len(names) < len(blocks) or max(map(len, homes.values())) > 1,
        "its layerdrop skips blocks at random": any(getattr(module, "layerdrop", 0) for module in model.modules()),
    }
    return next((obstacle for obstacle, found in obstacles.items() if found), None)


def check_batch_is_shareable(config: Config, world_size: int, from_step: int = 1) -> None:
    """Bitwise mode can leave a rank idle, since it needs no backward pass to take part in the sum."""
    for stage in () if config.train.bitwise else stages_from(config, from_step):
        if stage.global_batch < world_size:
            key = "train.global_batch" if stage.global_batch == config.train.global_batch else "A stage's global_batch"
            raise UserError(
                f"{key}={stage.global_batch} cannot be shared among {world_size} ranks. Use fewer ranks, or raise it."
            )


def _check_weights_fit(shape: ModelConfig, tokenizer_size: int, shard: int, budget: memory.Budget) -> None:
    """Before our model is built, since building it could already get the process killed."""
    if shape.name or shape.factory:
        return
    block = shape.width * (2 * (shape.heads + shape.kv_heads) * shape.head_dim + 3 * shape.ffn)
    table = padded_vocab(shape, tokenizer_size) * shape.width
    # A sharded run still gathers one block, the embedding and the head.
    weights = 4 * (max(shape.layers // shard, 1) * block + table * (1 if shape.tied else 2))
    if 2 * weights > budget.room:
        raise UserError(
            f"The model's weights and gradients alone need {format_size(2 * weights)} on each rank, and optimizer "
            f"state about as much again, but {budget.limit} leaves {format_size(max(budget.room, 0))}. "
            "Use a smaller model, more memory or more ranks; `codsworth plan` shows what a run needs."
        )


def _check_roles(loaded: LoadedModel) -> None:
    sizes: Counter[str] = Counter()
    for parameter, role in loaded.model.roles().items():
        sizes[role] += parameter.numel()
    logger.debug(f"Parameters by role: {dict(sizes)}")
    if (share := sizes["gain"] / parameter_count(loaded.model)) > MOST_IN_GAINS:
        logger.warning(
            f"{share:.0%} of the weights are no matrices, so they train at optim.gain_lr with no decay. "
            "If that is wrong, subclass codsworth.LanguageModel and say what they are in roles()."
        )
