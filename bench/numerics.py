"""How far compiled half precision is from eager fp32, in one batch's loss and gradients. Prints JSON.

Usage: python -m bench.numerics OVERRIDES
"""

import json
import sys

import torch
from loguru import logger

from bench.steps import trainer_and_batches
from codsworth import connect
from codsworth.distributed.world import World
from codsworth.tuning import hardware


def loss_and_gradients(overrides: list[str], world: World) -> tuple[float, dict[str, torch.Tensor], bool]:
    trainer, batches = trainer_and_batches(overrides, 1, world)
    record, _ = trainer.finish_step(batch := next(batches), trainer.train_step(1, batch, 0.0), 0.0, [])
    grads = {name: parameter.grad.cpu() for name, parameter in trainer.model.loaded.model.named_parameters()}
    return record["loss"], grads, trainer.model.mode.compiled


if __name__ == "__main__":
    logger.remove()
    with connect() as world:
        half = "fp16" if hardware.fastest_precision(world.device) == "fp16" else "bf16"
        keys = [*sys.argv[1:], "optim.clip=0", "optim=adamw"]
        loss, grads, _ = loss_and_gradients([*keys, "train.precision=fp32", "train.compile=false"], world)
        fast_loss, fast, compiled = loss_and_gradients([*keys, f"train.precision={half}", "train.compile=true"], world)
    errors = {name: ((fast[name] - grad).norm() / grad.norm()).item() for name, grad in grads.items()}
    worst = max(errors, key=errors.__getitem__)
    figures = {"precision": half, "compiled": compiled, "loss": loss, "loss_error": abs(fast_loss - loss)}
    print(json.dumps(figures | {"worst_gradient": worst, "worst_gradient_error": errors[worst]}))
