"""What runs cost and what they scored, and which of them are one experiment with several seeds."""

import math
from collections import Counter
from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import TypeVar

from safetensors import SafetensorError

from codsworth.checkpoint import checkpoints, provenance
from codsworth.checkpoint.metrics import Record, is_custom, is_item_count, is_number, is_score, read_history
from codsworth.checkpoint.run_dir import RunDir
from codsworth.config.keys import differing_keys, value
from codsworth.files import digest, read_json
from codsworth.model.storage import WEIGHTS
from codsworth.model.tensor_files import TensorFiles

Settings = dict[str, object]  # by config key
KINDS = {"score": is_score, "count": is_item_count, "custom": is_custom}  # A custom metric is a callback's.


class Result:
    """The last value of each of a run's metrics up to a step, read in one pass over metrics.jsonl."""

    def __init__(self, run: RunDir, until: float = math.inf) -> None:
        self.run, self.config = run, run.config()
        self.latest: Record = {}
        self.kinds: dict[str, str | None] = {}  # by metric
        # The seconds are those in steps, without start-up, evaluation, saving, or steps that were lost to a kill.
        self.cost: Record = {"step": 0, "tokens": 0, "flops": None, "seconds": 0}
        self.scored_at, self.cost_of_scores = 0, self.cost
        for record in read_history(run.path):
            if record["step"] > until:
                break
            self.add(record)

    def add(self, record: Record) -> None:
        if not record.keys() <= self.kinds.keys():
            for name in record:
                self.kinds.setdefault(name, next((kind for kind in KINDS if KINDS[kind](name, record)), None))
        self.latest |= record
        self.cost["step"] = record["step"]
        for name in ("tokens", "flops"):
            if is_number(record.get(name)):
                self.cost[name] = record[name]
        self.cost["seconds"] += sum(filter(is_number, map(record.get, ("data_s", "compute_s", "optimizer_s"))))
        if "val_loss" in record:
            self.scored_at, self.cost_of_scores = record["step"], dict(self.cost)

    def metrics(self, kind: str) -> dict[str, float | None]:
        """Those of one of KINDS. None stands for a value that was not finite."""
        return {name: x for name, x in self.latest.items() if self.kinds[name] == kind and (x is None or is_number(x))}

    def totals(self) -> dict[str, float | None]:
        """Up to the last evaluation, or so far if there has been none."""
        cost = self.cost_of_scores
        return {
            "parameters": self.parameters(),
            "tokens": cost["tokens"],
            "flops": cost["flops"],
            "hours": cost["seconds"] / 3600,
        }

    def parameters(self) -> int | None:
        """As the run counted them when it finished, or else what its newest checkpoint holds."""
        if self.run.is_finished() and (count := read_json(self.run / "summary.json").get("parameters")):
            return count
        for step in reversed(checkpoints.steps_in(self.run.checkpoints)):
            with suppress(SafetensorError, OSError):
                weights = TensorFiles(checkpoints.path_of(self.run.checkpoints, step), WEIGHTS)
                return sum(map(math.prod, weights.shapes.values())) or None
        return None


R = TypeVar("R", bound=Result)


def differing_settings(results: Sequence[Result]) -> list[Settings]:
    """For each run, the keys other than the seed in which the runs differ, and `code` if their source does."""
    keys = [key for key in differing_keys([result.config for result in results]) if key != "seed"]
    settings = [{key: value(result.config, key) for key in keys} for result in results]
    codes = [digest(repr(provenance.source_files(result.run / "code/codsworth")))[:6] for result in results]
    return [one | {"code": code} for one, code in zip(settings, codes)] if len(set(codes)) > 1 else settings


def group_seeds(results: list[R], step_of: Callable[[R], int]) -> list[tuple[Settings, list[R]]]:
    """The runs that differ only in their seed. A seed that comes again is no new sample, and starts another group."""
    groups: dict[object, tuple[Settings, list[R]]] = {}
    repeats: Counter[object] = Counter()
    for result, settings in zip(results, differing_settings(results)):
        experiment, seed = (repr(settings), step_of(result)), result.config.seed
        repeats[experiment, seed] += 1
        groups.setdefault((experiment, repeats[experiment, seed]), (settings, []))[1].append(result)
    return list(groups.values())
