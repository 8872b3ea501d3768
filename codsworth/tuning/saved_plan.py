"""plan.json: telling the user a plan, and keeping it for the next launch."""

from dataclasses import asdict, fields
from pathlib import Path
from typing import Any

import psutil
import torch

from codsworth.config.validation import format_size
from codsworth.console import table
from codsworth.errors import CodsworthError
from codsworth.files import read_json
from codsworth.tuning import hardware as chips
from codsworth.tuning import memory
from codsworth.tuning.estimate import Choice
from codsworth.tuning.plan import Plan, smaller
from codsworth.tuning.training_step import TUNED_KEYS, TrainingStep


class OutOfMemory(CodsworthError):
    exit_code = 3


def explain(choice: Choice, sent: int = 0) -> str:
    """`sent` is the bytes that a rank sends in a step."""
    parts, budget = choice.tightest.needs[choice.plan], choice.tightest.budget
    rows = [(f"  {name}", format_size(size), "") for name, size in parts.items()]
    rows.append(("  total", format_size(sum(parts.values())), f"of {format_size(budget.room)} within {budget.limit}"))
    rows += [("  traffic", format_size(sent), "sent by each rank in a step")] * bool(sent)
    return f"Plan: {choice.plan}, because {choice.reason()}.\n{table(rows)}"


def read_plan(file: Path | None, workload: TrainingStep, world_size: int) -> Plan | None:
    """An earlier launch's, if that ran the same step on the same hardware."""
    saved = read_json(file) if file and file.exists() else {}
    for record in [*reversed(saved.get("stages", [])), saved]:
        if record.get("made_for") == _setting(workload, world_size):
            return Plan(**{field.name: record[field.name] for field in fields(Plan) if field.name in record})
    return None


class Tuned:
    """What follows from a stage's plan. Make it straight after tuning, while only the weights exist."""

    def __init__(self, choice: Choice, workload: TrainingStep, world_size: int) -> None:
        self.plan, self.workload, self.mode, self._world_size = choice.plan, workload, workload.mode, world_size
        self.traffic_bytes = workload.traffic(self.plan, world_size)
        needed, on_card = choice.tightest.total(self.plan), self.mode.device.type == "cuda"
        in_use = torch.cuda.memory_allocated() if on_card else psutil.Process().memory_info().rss
        self.predicted_bytes = in_use - workload.held_bytes + needed
        self.record = asdict(self.plan) | {
            "predicted_peak_bytes": self.predicted_bytes,
            "made_for": _setting(workload, world_size),
        }
        host_room = memory.host_budget(1).room if on_card else choice.tightest.budget.room - needed
        # Sharded, every rank writes some blocks. A node's cards have one host, which is asked for room for them all.
        writers = min(world_size, max(1, workload.footprint.layers)) if self.plan.shard > 1 and not on_card else 1
        self.background_save = workload.footprint.whole_state * min(1, 1.5 / writers) <= host_room

    def smaller(self) -> Plan | None:
        return smaller(self.workload.footprint, self.workload.config.train, self._world_size, self.plan)


def _setting(workload: TrainingStep, world_size: int) -> dict[str, Any]:
    train = workload.config.train
    whole_state = workload.weight_bytes + workload.optimizer.whole_state
    return {
        "device": chips.device_name(workload.mode.device),
        "world_size": world_size,
        "compiled": workload.mode.compiled,
        **{key: getattr(train, key) for key in (*TUNED_KEYS, "memory_limit")},
        **({} if train.shard == "auto" else {"shard": str(train.shard)}),
        "recipe": [train.global_batch, train.seq_len, train.bitwise, whole_state],
    }
