"""train.stages: giving a parallelized model the next stage's memory plan, context length and RoPE base."""

from collections.abc import Generator

import torch
from loguru import logger

from codsworth.checkpoint.save import Checkpointer
from codsworth.checkpoint.start import Start
from codsworth.config.schema import Config
from codsworth.config.stages import Stage, describe, stage_at, stages
from codsworth.data.dataset import Batch, TrainData
from codsworth.model.context import set_context
from codsworth.training.parallel import DataParallel
from codsworth.training.trainer import Trainer
from codsworth.tuning.tuner import Plans


def staged_batches(
    cfg: Config, steps: range, start: Start, data: TrainData, trainer: Trainer, checkpointer: Checkpointer
) -> Generator[Batch, None, None]:
    """The batches of `steps`. Asking for the first batch of a stage puts the model in that stage."""
    model, plans = trainer.model, trainer.plans
    # A resumed run may first have to evaluate the step that it took last.
    entered = enter_stage(cfg, start.step if start.resuming else steps.start, model, plans)

    def batches() -> Generator[Batch, None, None]:
        for stage, tuned in plans.tuned.items():
            if own_steps := stage.among(steps):
                if stage != entered:
                    checkpointer.wait()  # One that is being written still has to describe the model as it was.
                    logger.info(f"Next stage: {describe(stage, stage_at(cfg, own_steps.start - 1))}.")
                    enter_stage(cfg, own_steps.start, model, plans)
                yield from data.batches(own_steps, tuned.plan.micro_batch, model.mode.compiled, trainer.world)

    return batches()


def enter_stage(cfg: Config, step: int, model: DataParallel, plans: Plans) -> Stage:
    """That which holds `step`."""
    stage, before = stage_at(cfg, step), stage_at(cfg, step - 1)
    if stage.shape != before.shape:
        torch.cuda.empty_cache()  # Its blocks have the sizes of the last stage's tensors.
        if model.mode.compiled:
            torch.compiler.reset()  # A function may have only a few graphs, and after those runs eagerly.
    model.apply_plan(plans.at(step).plan)
    longest_so_far = max(one.seq_len for one in stages(cfg) if one.steps.start <= stage.steps.start)
    set_context(model.loaded, longest_so_far, stage.rope_theta)
    return stage
