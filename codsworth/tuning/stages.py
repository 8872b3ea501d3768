"""A plan for every stage before the first step, so that a run which begins can also end."""

from collections.abc import Callable, Sequence
from dataclasses import asdict
from pathlib import Path
from typing import Any

from loguru import logger

from codsworth.config.stages import Stage, describe
from codsworth.errors import CodsworthError, UserError
from codsworth.files import read_json, write_json
from codsworth.tuning.estimate import Choice
from codsworth.tuning.saved_plan import OutOfMemory, Tuned, explain
from codsworth.tuning.sharding import Groups
from codsworth.tuning.training_step import TrainingStep

Chosen = tuple[Choice, TrainingStep]


def choose_for_stages(
    stages: Sequence[Stage], groups: Groups, choose: Callable[[Stage, Groups], Chosen]
) -> dict[Stage, Chosen]:
    """Stages of one shape share a plan. The weights are laid out once, so all take the widest sharding of any."""

    def for_stage(stage: Stage, groups: Groups) -> Chosen:
        try:
            return choose(stage, groups)
        except UserError as error:
            if len(stages) == 1:
                raise
            raise UserError(f"In the stage of {describe(stage, None)}: {error}") from None

    shapes = {stage.shape: stage for stage in reversed(stages)}
    chosen = {shape: for_stage(stage, groups) for shape, stage in shapes.items()}
    shard = max(choice.plan.shard for choice, _ in chosen.values())
    for shape, (choice, _) in list(chosen.items()):
        if choice.plan.shard != shard:
            chosen[shape] = for_stage(shapes[shape], Groups((shard,), shard))
    return {stage: chosen[stage.shape] for stage in stages}


def explain_stages(chosen: dict[Stage, Chosen], world_size: int) -> list[str]:
    lines, before = [], None
    for stage, (choice, workload) in chosen.items():
        lines += [f"Stage: {describe(stage, before)}."] * (len(chosen) > 1)
        if not before or stage.shape != before.shape:
            lines.append(explain(choice, workload.traffic(choice.plan, world_size)))
        before = stage
    return lines


class TunedRun:
    """The plans of the stages that a launch has before it. Make it straight after tuning."""

    def __init__(self, chosen: dict[Stage, Chosen], world_size: int, is_staged: bool) -> None:
        for line in explain_stages(chosen, world_size):
            logger.info(line)
        self.stages = {stage: Tuned(choice, workload, world_size) for stage, (choice, workload) in chosen.items()}
        self.first, self._is_staged = next(iter(self.stages.values())), is_staged
        self.mode = self.first.mode
        self.micro_batches = {stage: tuned.plan.micro_batch for stage, tuned in self.stages.items()}
        self.background_save = all(tuned.background_save for tuned in self.stages.values())

    def at(self, step: int) -> Tuned:
        return next((tuned for stage, tuned in self.stages.items() if step in stage.steps), self.first)

    def write(self, file: Path) -> None:
        self._write(file, [tuned.record for tuned in self.stages.values()])

    def shrink(self, file: Path, stage: Stage) -> CodsworthError:
        """Memory ran out on this rank. Its peers may be stuck in a collective, so the way on is a restart."""
        if not (plan := self.stages[stage].smaller()):
            return CodsworthError(
                "Memory ran out, and the config leaves no smaller plan. Free some memory, then run this again."
            )
        changes = {stage.shape: asdict(plan)}
        self._write(file, [tuned.record | changes.get(one.shape, {}) for one, tuned in self.stages.items()])
        return OutOfMemory(
            f"Memory ran out. The same command goes on from the last checkpoint with a smaller plan: {plan}."
        )

    def _write(self, file: Path, records: list[dict[str, Any]]) -> None:
        """The launch's first plan, and under `stages` every stage's. Those that are over stay, for `verify`."""
        listed = [{"from_step": stage.steps.start} | record for stage, record in zip(self.stages, records)]
        earlier = read_json(file).get("stages", []) if file.exists() else []
        over = [record for record in earlier if record["from_step"] < listed[0]["from_step"]]
        write_json(file, records[0] | ({"stages": over + listed} if self._is_staged else {}))
