"""The tuner: a memory plan for every stage before the first step, so that a run which begins can also end."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import asdict, dataclass, fields
from pathlib import Path
from typing import NamedTuple

import psutil
import torch

from codsworth.config.checks import format_size
from codsworth.config.schema import Config
from codsworth.config.stages import Stage, describe, in_stage, stages_from
from codsworth.console import table
from codsworth.errors import CodsworthError, UserError
from codsworth.files import Json, read_json, write_json
from codsworth.model.creation import LoadedModel, describe_model
from codsworth.model.interface import LanguageModel
from codsworth.model.loss import ModelWithLoss
from codsworth.tuning import memory
from codsworth.tuning.footprint import Footprint, OptimizerMemory
from codsworth.tuning.hardware import ComputeMode, device_name
from codsworth.tuning.plan import Estimate, Plan, ShardSizes, candidates, choose, shard_sizes

TUNED_KEYS = ("micro_batch", "activation_checkpointing", "loss_chunk")


class OutOfMemory(CodsworthError):
    exit_code = 3


@dataclass
class Cluster:
    """The ranks to plan for: a real job's, or those that `codsworth plan` imagines."""

    world_size: int
    node_size: int
    budget: Callable[[], memory.Budget]  # this rank's, now
    gather: Callable[[Estimate], list[Estimate]]
    rank: int = 0


class Tuned(NamedTuple):
    """A stage's plan, and the grounds for it."""

    plan: Plan
    estimate: Estimate  # of the rank with the least room
    footprint: Footprint
    made_for: Json  # A later launch takes the same plan only if all of this is the same.
    predicted_bytes: int


def tune_memory(
    loaded: LoadedModel,
    mode: ComputeMode,
    optimizer: OptimizerMemory,
    cfg: Config,
    cluster: Cluster,
    from_step: int = 1,
    saved: Sequence[Json] = (),
) -> "Plans":
    """For the stage of `from_step` and those after it. `saved` has earlier launches' plans. All ranks call this."""
    module = ModelWithLoss(loaded.model, mode.dtype, config=cfg.model)
    remaining = stages_from(cfg, from_step)

    weights = sum(parameter.nbytes for parameter in module.parameters())
    # What they take now, which is less while the blocks share their placeholders.
    held = sum(storage.nbytes() for storage in {parameter.untyped_storage() for parameter in module.parameters()})

    def tune(stage: Stage, shards: ShardSizes) -> Tuned:
        train = (staged := in_stage(cfg, stage)).train
        made_for = {
            "device": device_name(mode.device),
            "world_size": cluster.world_size,
            "compiled": mode.compiled,
            **{key: getattr(train, key) for key in (*TUNED_KEYS, "memory_limit")},
            **({} if train.shard == "auto" else {"shard": str(train.shard)}),
            "recipe": [*stage.shape, train.bitwise, weights + optimizer.whole_state],
        }
        plans = list(candidates(train, len(module.model.get_blocks()), mode.gpu, shards, cluster.world_size))
        earlier = None
        for record in saved:
            # The ranks may lie otherwise on the nodes now.
            if record.get("made_for") == made_for and record.get("shard", 1) in shards.sizes:
                earlier = Plan(*(record.get(field.name, 1) for field in fields(Plan)))
        remedies = [f"train.{key}=auto" for key in (*TUNED_KEYS, "shard") if getattr(train, key) != "auto"]
        remedies.append("train.micro_batch=1" if train.bitwise else "more ranks to shard over")
        remedies.append(f"a shorter train.seq_len than {stage.seq_len} from step {stage.steps.start}")

        # A short probe first. If nothing fits, a full one might cross the limit.
        for probe_len in sorted({min(128, train.seq_len), train.seq_len}):
            footprint = Footprint(module, loaded.vocab_size, optimizer, mode, staged, cluster.world_size, probe_len)
            needs = {plan: footprint.by_part(plan) for plan in filter(None, [*plans, earlier])}
            free = cluster.budget()
            # Against the unrounded room and half the headroom, so that a reading which wobbles changes no saved plan.
            still_fits = earlier and sum(needs[earlier].values()) <= free.room + held + memory.CPU_HEADROOM // 2
            budget = memory.Budget(memory.rounded(free.room + held), free.limit)
            estimate = Estimate(needs, budget, ", ".join(remedies), earlier if still_fits else None)
            plan, tightest = choose(cluster.gather(estimate))
        in_use = torch.cuda.memory_allocated() if mode.device.type == "cuda" else psutil.Process().memory_info().rss
        return Tuned(plan, tightest, footprint, made_for, in_use - held + tightest.total(plan))

    # Stages of one shape share a plan. The weights are laid out once, so all take the widest sharding of any.
    shapes = {stage.shape: stage for stage in reversed(remaining)}
    shards = _shard_sizes(loaded, mode, cfg, cluster)
    tuned = {shape: tune(stage, shards) for shape, stage in shapes.items()}
    widest = max(one.plan.shard for one in tuned.values())
    for shape, stage in shapes.items():
        if tuned[shape].plan.shard != widest:
            tuned[shape] = tune(stage, ShardSizes((widest,), widest))
    return Plans({stage: tuned[stage.shape] for stage in remaining}, widest, bool(cfg.train.stages))


def _shard_sizes(loaded: LoadedModel, mode: ComputeMode, cfg: Config, cluster: Cluster) -> ShardSizes:
    """A CPU's network is too slow to shard by choice, and a user's own parts may not be written for it."""
    last_resort = not mode.gpu or bool(cfg.model.factory or cfg.optim.factory or cfg.callbacks)
    shards = shard_sizes(cfg.train, cluster.world_size, cluster.node_size, last_resort)
    obstacle = max(shards.sizes) > 1 and _obstacle_to_sharding(loaded.model)
    if obstacle and 1 not in shards.sizes:
        name = describe_model(cfg.model)
        raise UserError(f"{name} cannot be sharded, because {obstacle}. Change that, or remove train.shard.")
    return ShardSizes() if obstacle else shards


def _obstacle_to_sharding(model: LanguageModel) -> str | None:
    blocks = model.get_blocks()
    in_blocks = [parameter for block in blocks for parameter in block.parameters()]
    prefixes = tuple(f"{name}." for name, module in model.named_modules() if module in blocks)
    outside = {p for name, p in model.named_parameters(remove_duplicate=False) if not name.startswith(prefixes)}
    obstacles = {
        "it has no list of blocks, nor get_blocks()": not blocks,
        "a parameter has the shape () and not (1,)": any(not parameter.ndim for parameter in model.parameters()),
        "a block shares a parameter with another part": len(set(in_blocks) - outside) < len(in_blocks),
        "its layerdrop skips blocks at random": any(getattr(module, "layerdrop", 0) for module in model.modules()),
    }
    return next((obstacle for obstacle, found in obstacles.items() if found), None)


@dataclass
class Plans:
    """Those of the stages that a launch has before it."""

    tuned: dict[Stage, Tuned]
    shard: int
    is_staged: bool

    def at(self, step: int) -> Tuned:
        """The first stage stands for what comes before it."""
        return next(tuned for stage, tuned in self.tuned.items() if step < stage.steps.stop)

    def __str__(self) -> str:
        return "\n".join(
            f"Stage: {describe(stage)}.\n{_explain(tuned)}" if self.is_staged else _explain(tuned)
            for stage, tuned in self.tuned.items()
        )

    def fits_background_save(self) -> bool:
        """Whether the host has room for a copy of a checkpoint while training goes on. Ask before the first step."""
        footprint = self.at(0).footprint
        if footprint.mode.device.type == "cuda":  # A node's GPUs have one host, which needs room for them all.
            return footprint.checkpoint <= memory.host_budget(1).room
        writers = min(footprint.world_size, footprint.layers) if self.shard > 1 else 1  # Each writes some blocks.
        spare = min(one.estimate.budget.room - one.estimate.total(one.plan) for one in self.tuned.values())
        return footprint.checkpoint * min(1, 1.5 / writers) <= spare

    def write(self, file: Path, changed: Mapping[tuple[int, int], Plan] | None = None) -> None:
        """The launch's first plan, and under `stages` every stage's. Those that are over stay, for `verify`."""
        records = [
            asdict((changed or {}).get(stage.shape, tuned.plan))
            | {"predicted_peak_bytes": tuned.predicted_bytes, "made_for": tuned.made_for}
            for stage, tuned in self.tuned.items()
        ]
        listed = [{"from_step": stage.steps.start} | record for stage, record in zip(self.tuned, records)]
        earlier = read_json(file, {}).get("stages", [])
        over = [record for record in earlier if record["from_step"] < listed[0]["from_step"]]
        write_json(file, records[0] | ({"stages": over + listed} if self.is_staged else {}))

    def shrink(self, file: Path, step: int) -> CodsworthError:
        """Memory ran out on this rank. Its peers may be stuck in a collective, so the way on is a restart.

        The new plan needs half as much beyond the weights and their state, or else is the smallest.
        """
        tuned = self.at(step)
        estimate = tuned.estimate
        train = tuned.footprint.train
        state = sum(tuned.footprint.state(self.shard).values())
        was = estimate.total(tuned.plan)
        halved = (plan for plan in estimate.needs if estimate.total(plan) <= (state + was) // 2)
        plan = next(halved, None) or min(estimate.needs, key=estimate.total)
        if estimate.total(plan) >= was - memory.MIB:
            return CodsworthError(
                "Memory ran out, and the config leaves no smaller plan. Free some, and run this again."
            )
        self.write(file, {(train.global_batch, train.seq_len): plan})
        return OutOfMemory(
            f"Memory ran out. The same command goes on from the last checkpoint with a smaller plan: {plan}."
        )


def _explain(tuned: Tuned) -> str:
    plan = tuned.plan
    estimate = tuned.estimate
    plans = list(estimate.needs)
    if plan == estimate.saved:
        reason = "it is the saved plan, which keeps a resume exact"
    elif plan == plans[0]:
        reason = "it is the fastest that the config allows, and it fits"
    else:
        reason = f"the next faster one would need {format_size(estimate.total(plans[plans.index(plan) - 1]))}"
    rows = [(f"  {name}", format_size(size), "") for name, size in estimate.needs[plan].items()]
    budget = f"of {format_size(estimate.budget.room)} within {estimate.budget.limit}"
    rows.append(("  total", format_size(estimate.total(plan)), budget))
    if sent := tuned.footprint.traffic(plan):
        rows.append(("  traffic", format_size(sent), "sent by each rank in a step"))
    return f"Plan: {plan}, because {reason}.\n{table(rows)}"
