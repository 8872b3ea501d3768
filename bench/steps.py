"""Variants of one step, taking turns in one process, which shows smaller differences than separate runs can."""

import time
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, nullcontext

from loguru import logger

from bench.common import ratio
from bench.configs import compose
from codsworth import connect
from codsworth.checkpoint.start import Start
from codsworth.data.dataset import Batch, load_micro_batches
from codsworth.data.lineage import expected_tokenizer_size
from codsworth.distributed.world import World
from codsworth.tools.bench import RandomDataset
from codsworth.training.setup import build_trainer
from codsworth.training.trainer import Trainer
from codsworth.tuning.memory import steady_allocator

Change = Callable[[Trainer], AbstractContextManager[object]]  # in force during each of a variant's steps


def trainer_and_batches(overrides: list[str], steps: int, world: World) -> tuple[Trainer, Iterator[Batch]]:
    config = compose(overrides)
    size = expected_tokenizer_size(config)
    trainer = build_trainer(config, size, Start(), world)
    model, stage = trainer.model, trainer.stages[0]
    dataset = RandomDataset(steps * stage.global_batch, stage.seq_len, size)
    loader = load_micro_batches(dataset, stage, 0, config, model.plan.micro_batch, model.mode.compiled, world)
    return trainer, iter([Batch(micro_batches, stage.global_batch * stage.seq_len) for micro_batches in loader])


def compare(base: list[str], variants: dict[str, list[str] | Change], rounds: int) -> None:
    """Prints each variant's speed relative to the base. A variant is more overrides, or a change to the code."""
    logger.remove()
    steady_allocator()
    seconds: dict[str, list[float]] = {name: [] for name in ("base", *variants)}
    with ExitStack() as stack:
        world, made = stack.enter_context(connect(device="cpu")), {}
        for name, variant in ({"base": []} | variants).items():
            more, change = (variant, nullcontext) if isinstance(variant, list) else ([], variant)
            made[name] = *trainer_and_batches([*base, *more], rounds + 1, world), change
        for step in range(rounds + 1):
            for name, (trainer, batches, change) in made.items():
                with change(trainer):
                    began = time.perf_counter()
                    trainer.train_step(step, next(batches), 0.01)
                    seconds[name].append(time.perf_counter() - began)
    for name in variants:
        print(f"  {name}: {ratio(seconds['base'][1:], seconds[name][1:])}", flush=True)
