"""train.stages: giving a parallelized model the next stage's memory plan, context length and RoPE base."""

from collections.abc import Generator
from dataclasses import replace
from functools import partial

import torch
from loguru import logger
from torch import nn

from codsworth.checkpoint.start import Start
from codsworth.config.schema import Config, ModelConfig
from codsworth.config.stages import Stage, describe, stage_at, stages
from codsworth.data.dataset import Batch, TrainData
from codsworth.errors import UserError
from codsworth.model.creation import LoadedModel, describe_model
from codsworth.model.identity import identify
from codsworth.model.pretrained import Pretrained, read_settings
from codsworth.training.checkpointer import Checkpointer
from codsworth.training.parallel import DataParallel
from codsworth.training.trainer import Trainer
from codsworth.tuning.tuner import Plans


def staged_batches(
    cfg: Config, steps: range, start: Start, data: TrainData, trainer: Trainer, checkpointer: Checkpointer
) -> Generator[Batch, None, None]:
    """The batches of `steps`. Asking for the first batch of a stage puts the model in that stage."""
    model = trainer.model
    plans = trainer.plans
    # A resumed run may first have to evaluate the step that it took last.
    entered = enter_stage(cfg, start.step if start.resuming else steps.start, model, plans)

    def batches() -> Generator[Batch, None, None]:
        for stage, tuned in plans.tuned.items():
            if own_steps := stage.within(steps).steps:
                if stage != entered:
                    checkpointer.wait()  # One that is being written still has to describe the model as it was.
                    logger.info(f"Next stage: {describe(stage)}.")
                    enter_stage(cfg, own_steps.start, model, plans)
                yield from data.batches(own_steps, tuned.plan.micro_batch, model.mode.compiled, trainer.world)

    return batches()


def enter_stage(cfg: Config, step: int, model: DataParallel, plans: Plans) -> Stage:
    """That which holds `step`."""
    stage = stage_at(cfg, step)
    before = stage_at(cfg, step - 1)
    if stage.shape != before.shape:
        torch.cuda.empty_cache()  # Its blocks have the sizes of the last stage's tensors.
        if model.mode.compiled:
            torch.compiler.reset()  # A function may have only a few graphs, and after those runs eagerly.
    model.apply_plan(plans.at(step).plan)
    longest_so_far = max(one.seq_len for one in stages(cfg) if one.steps.start <= stage.steps.start)
    set_context(model.loaded, longest_so_far, stage.rope_theta)
    return stage


def set_context(loaded: LoadedModel, context: int, rope_theta: float) -> None:
    config = replace(loaded.config, rope_theta=rope_theta)
    if config != loaded.config and isinstance(loaded.model, Pretrained):
        settings = loaded.model.settings
        settings.rope_parameters = read_settings(config, 1).get_text_config().rope_parameters
        for module in _rotary_modules(loaded.model):
            for name, fresh in type(module)(settings).named_buffers():
                setattr(module, name, fresh.to(module.get_buffer(name)))
    elif config != loaded.config:
        _set_our_base(loaded.model, rope_theta)
    if loaded.identity and (config, context) != (loaded.config, loaded.context):
        loaded.identity = identify(config, context)
    loaded.config = config
    loaded.context = context


def check_base_can_change(loaded: LoadedModel, base: float) -> None:
    """Before the first step, since a model that ignored its new base would be saved as one that has it."""
    if isinstance(loaded.model, Pretrained):
        follows = bool(_rotary_modules(loaded.model))
        fix = "Branch with another model.rope_theta instead"
    else:
        changed = identify(loaded.config, 64, partial(_set_our_base, base=base))
        follows = changed.matches(identify(replace(loaded.config, rope_theta=base), 64).probe)
        fix = "Make it read self.config.rope_theta in each forward pass"
    if not follows:
        raise UserError(
            f"{describe_model(loaded.config)} keeps the RoPE base that it was built with, so no stage can change it. "
            f"{fix}, or take rope_theta out of train.stages."
        )


def _set_our_base(model: nn.Module, base: float) -> None:
    for module in model.modules():
        if isinstance(config := getattr(module, "config", None), ModelConfig):
            module.config = replace(config, rope_theta=base)  # type: ignore[assignment]


def _rotary_modules(model: Pretrained) -> list[nn.Module]:
    """transformers works out the frequencies once, in the constructor of a small module that has no weights."""
    return [
        module
        for module in model.modules()
        if getattr(module, "config", None) is model.settings
        and any(name.endswith("inv_freq") for name, _ in module.named_buffers(recurse=False))
    ]
