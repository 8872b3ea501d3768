"""Opening a run's data and making its model, with the checks that belong to each."""

from collections import Counter

import torch
from loguru import logger

from codsworth.cluster import memory
from codsworth.cluster.world import World
from codsworth.config.schema import Config, ModelConfig
from codsworth.config.validation import format_size
from codsworth.data.corpus import Corpus, open_corpus
from codsworth.errors import UserError
from codsworth.evaluation.tasks import Item, load_tasks
from codsworth.model.creation import Loaded, check_takes_masks, create_model, padded_vocab
from codsworth.model.interface import parameter_count
from codsworth.run.folder import CONVENTIONS, RunFolder
from codsworth.run.parent import with_parent_located
from codsworth.training import conventions
from codsworth.training.auto import configure_torch

MOST_IN_GAINS = 0.2  # of the weights. Even a model of a few thousand parameters has far fewer gains and biases.


def open_data(config: Config, folder: RunFolder, world: World) -> tuple[Corpus, dict[str, list[Item]]]:
    """The corpus, prepared if need be, and the tasks, which come first so that a mistyped one costs no time."""
    tasks = world.on_main(lambda: {} if folder.is_finished() else load_tasks(config.eval))
    corpus = open_corpus(world.on_main(lambda: with_parent_located(config)), world)
    world.on_main(lambda: folder.check_data(config, corpus.fingerprint))
    return corpus, tasks


def make_model(config: Config, tokenizer_size: int, world: World, under: int = CONVENTIONS) -> Loaded:
    """On this rank's device. `under` is the version of the run's conventions."""
    configure_torch(config.train, world.device)
    _check_weights_fit(config.model, tokenizer_size, memory.tightest_budget(world, config.train.memory_limit))
    torch.default_generator.manual_seed(config.seed)  # On the CPU, so that a seed means the same weights anywhere.
    loaded = create_model(
        conventions.model_config(config.model, under), tokenizer_size, config.train.seq_len, world.device
    )
    if config.data.mask_documents:
        check_takes_masks(loaded)
    _check_roles(loaded)
    return loaded


def check_batch_is_shareable(config: Config, world_size: int) -> None:
    """Bitwise mode can leave a rank idle, since it needs no backward pass to take part in the sum."""
    if config.train.global_batch < world_size and not config.train.bitwise:
        raise UserError(
            f"train.global_batch={config.train.global_batch} cannot be shared among {world_size} ranks. "
            "Use fewer ranks, or raise it."
        )


def _check_weights_fit(shape: ModelConfig, tokenizer_size: int, budget: memory.Budget) -> None:
    """Before our model is built, since building it could already get the process killed."""
    if shape.name or shape.factory:
        return
    block = shape.width * (2 * (shape.heads + shape.kv_heads) * shape.head_dim + 3 * shape.ffn)
    table = padded_vocab(shape, tokenizer_size) * shape.width
    weights = 4 * (shape.layers * block + table * (1 if shape.tied else 2))
    if 2 * weights > budget.room:
        raise UserError(
            f"The model's weights and gradients alone need {format_size(2 * weights)} on each rank, and optimizer "
            f"state about as much again, but {budget.limit} leaves {format_size(max(budget.room, 0))}. "
            "Use a smaller model or more memory; `codsworth plan` shows what a run needs."
        )


def _check_roles(loaded: Loaded) -> None:
    sizes: Counter[str] = Counter()
    for parameter, role in loaded.model.roles().items():
        sizes[role] += parameter.numel()
    logger.debug(f"Parameters by role: {dict(sizes)}")
    if (share := sizes["gain"] / parameter_count(loaded.model)) > MOST_IN_GAINS:
        logger.warning(
            f"{share:.0%} of the weights are no matrices, so they train at optim.gain_lr with no decay. "
            "If that is wrong, subclass codsworth.LanguageModel and say what they are in roles()."
        )
