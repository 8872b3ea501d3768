"""Fitting a run to this machine: read the budget, probe, agree on a plan, keep it, and shrink it after a failure."""

from dataclasses import asdict, dataclass, fields
from pathlib import Path
from typing import Any

import psutil
import torch
from loguru import logger

from codsworth.cluster import chips, memory
from codsworth.cluster.memory import Budget
from codsworth.cluster.world import World
from codsworth.config.schema import Config, TrainConfig
from codsworth.config.validation import format_size
from codsworth.errors import CodsworthError, UserError
from codsworth.files import read_json, write_json
from codsworth.model.kernels import SHORT_CONTEXT
from codsworth.model.loss import Objective
from codsworth.run.console import table
from codsworth.training.execution import Execution
from codsworth.tuning.plan import Footprint, Plan, candidates, choose, memory_by_part, peak, smaller, smallest
from codsworth.tuning.probe import measure

SHORT_PROBE = 2 * SHORT_CONTEXT  # long enough for the same attention kernel as a full row
TUNED_KEYS = ("micro_batch", "activation_checkpointing", "loss_chunk")


class OutOfMemory(CodsworthError):
    exit_code = 3


@dataclass(frozen=True)
class Tuned:
    plan: Plan
    footprint: Footprint
    background_save: bool
    record: dict[str, Any]  # plan.json


def check_weights_fit(config: Config, vocab_size: int, world: World) -> None:
    """Before the model is built, since building it could already get the process killed."""
    shape = config.model
    block = shape.width * (2 * (shape.heads + shape.kv_heads) * shape.head_dim + 3 * shape.ffn)
    weights = 0 if shape.name else 4 * (shape.layers * block + vocab_size * shape.width * (1 if shape.tied else 2))
    budget = memory.tightest_budget(world, config.train.memory_limit)
    if 2 * weights > budget.room:
        raise UserError(
            f"The model's weights and gradients alone need {format_size(2 * weights)} on each rank, and optimizer "
            f"state about as much again, but {budget.limit} leaves {format_size(max(budget.room, 0))}. "
            "Use a smaller model or more memory; `codsworth plan` shows what a run needs."
        )


def tune(
    objective: Objective, optimizers: list[Any], execution: Execution, config: Config, world: World, file: Path
) -> Tuned:
    train, on_cpu = config.train, world.device.type == "cpu"
    weights = sum(parameter.nbytes for parameter in objective.parameters())
    # A short row first: if that shows that nothing fits, a full one might cross the limit.
    for length in sorted({min(SHORT_PROBE, train.seq_len), train.seq_len}):
        footprint = world.broadcast(
            measure(objective, optimizers, execution, config, world.world_size, length, world.device.type)
        )
        tightest = memory.tightest_budget(world, train.memory_limit)
        budget = Budget(memory.rounded(tightest.room + weights), tightest.limit)
        plan = fit(footprint, train, world.world_size, budget)

    setting = {
        "device": chips.device_name(world.device),
        "world_size": world.world_size,
        "compiled": execution.compiled,
        **{key: getattr(train, key) for key in (*TUNED_KEYS, "memory_limit")},
        "recipe": [train.global_batch, train.seq_len, train.bitwise, footprint.whole_state],
    }
    saved: dict[str, Any] = world.on_main(lambda: read_json(file) if file.exists() else {})
    reason = why(footprint, train, world.world_size, plan)
    if saved.get("made_for") == setting:
        earlier = Plan(**{field.name: saved[field.name] for field in fields(Plan)})
        # Against the unrounded room and half the headroom, so that a reading which wobbles changes no plan.
        if peak(footprint, earlier, train.seq_len) <= tightest.room + weights + memory.CPU_HEADROOM // 2:
            plan, reason = earlier, "it is the saved plan, which keeps a resume exact"
    logger.info(explain(footprint, train, plan, budget, reason))

    needed = peak(footprint, plan, train.seq_len)
    host_room = budget.room - needed if on_cpu else memory.host_budget(1).room
    background = footprint.whole_state <= host_room
    copy = f"a copy of {format_size(footprint.whole_state)} in host memory"
    logger.info(
        f"Saves in mid-run write {copy}." if background else f"Training waits for each save: {copy} does not fit."
    )
    before = psutil.Process().memory_info().rss if on_cpu else torch.cuda.memory_allocated()
    record = asdict(plan) | {"predicted_peak_bytes": before - weights + needed, "made_for": setting}
    return Tuned(plan, footprint, background, record)


def shrink(tuned: Tuned, config: Config, world: World, file: Path) -> CodsworthError:
    """Memory ran out on this rank. Its peers may be stuck in a collective, so the way on is a restart."""
    plan = smaller(tuned.footprint, config.train, world.world_size, tuned.plan)
    if plan is None:
        return CodsworthError(
            "Memory ran out, and the config leaves no smaller plan. Free some memory, then run this again."
        )
    write_json(file, tuned.record | asdict(plan))
    return OutOfMemory(
        f"Memory ran out. The same command goes on from the last checkpoint with a smaller plan: {describe(plan)}."
    )


def describe(plan: Plan) -> str:
    return (
        f"micro-batch {plan.micro_batch}, accumulation {plan.accumulation}, "
        f"{plan.activation_checkpointing} blocks recomputed, loss chunk {plan.loss_chunk}"
    )


def why(footprint: Footprint, train: TrainConfig, world_size: int, plan: Plan) -> str:
    plans = list(candidates(footprint, train, world_size))
    if plan == plans[0]:
        return "it is the fastest that the config allows, and it fits"
    faster = plans[plans.index(plan) - 1]
    return f"the next faster one would need {format_size(peak(footprint, faster, train.seq_len))}"


def explain(footprint: Footprint, train: TrainConfig, plan: Plan, budget: Budget, reason: str) -> str:
    parts = memory_by_part(footprint, plan, train.seq_len)
    rows = [(f"  {name}", format_size(size), "") for name, size in parts.items()]
    rows.append(("  total", format_size(sum(parts.values())), f"of {format_size(budget.room)} within {budget.limit}"))
    return f"Plan: {describe(plan)}, because {reason}.\n{table(rows)}"


def fit(footprint: Footprint, train: TrainConfig, world_size: int, budget: Budget) -> Plan:
    """The fastest plan within the budget, or an error that says what would help."""
    if plan := choose(footprint, train, world_size, budget.room):
        return plan
    parts = memory_by_part(footprint, smallest(footprint, train, world_size), train.seq_len)
    remedies = [f"train.{key}=auto" for key in TUNED_KEYS if getattr(train, key) != "auto"]
    remedies += ["train.micro_batch=1"] if train.bitwise else []
    raise UserError(
        f"Nothing fits. The smallest plan needs {format_size(sum(parts.values()))} on each rank "
        f"({', '.join(f'{name} {format_size(size)}' for name, size in parts.items())}), and {budget.limit} leaves "
        f"{format_size(max(budget.room, 0))}. Try {', '.join([*remedies, 'a shorter train.seq_len'])}, "
        "a smaller model or more memory."
    )
