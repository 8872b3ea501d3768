"""What runs cost and what they reached, and which of them are one experiment with several seeds."""

import math
from collections import Counter, defaultdict
from collections.abc import Hashable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from typing import NamedTuple

from safetensors import SafetensorError

from codsworth.checkpoint import checkpoints, provenance
from codsworth.checkpoint.metrics import Record, is_custom, is_item_count, is_number, is_score, read_history
from codsworth.checkpoint.run_dir import RunDir
from codsworth.config.recipe import differing_keys, value
from codsworth.config.schema import Config
from codsworth.files import digest, read_json
from codsworth.model.storage import WEIGHTS
from codsworth.model.tensor_files import TensorFiles

Settings = dict[str, object]  # by config key


class Spent(NamedTuple):
    """Up to and with a step."""

    step: int = 0
    tokens: float = 0
    flops: float | None = 0  # None where nothing recorded them, and they cannot be worked out
    seconds: float = 0  # in steps, which leaves out start-up, evaluation, saving, and steps that were lost to a kill


@dataclass
class Result:
    """The latest value of each thing that a run measured."""

    run: RunDir
    scored_at: int = 0
    spent: Spent = Spent()  # by then, or so far if nothing has been scored
    scores: dict[str, float | None] = field(default_factory=dict)
    counts: dict[str, float | None] = field(default_factory=dict)  # of each task's items
    custom: dict[str, float | None] = field(default_factory=dict)  # what callbacks added

    def totals(self) -> dict[str, float | None]:
        _, tokens, flops, seconds = self.spent
        return {"parameters": parameters(self.run), "tokens": tokens, "flops": flops, "hours": seconds / 3600}


def read_result(run: RunDir, until: float = math.inf) -> Result:
    result = Result(run)
    kept_in: dict[str, dict[str, float | None] | None] = {}

    def place_of(name: str, record: Record) -> dict[str, float | None] | None:
        kinds = (is_score, result.scores), (is_item_count, result.counts), (is_custom, result.custom)
        return next((kept for is_kind, kept in kinds if is_kind(name, record)), None)

    for record, spent in with_spent(run):
        if record["step"] > until:
            break
        if "val_loss" in record:
            result.scored_at = record["step"]
        if result.scored_at in (0, record["step"]):
            result.spent = spent
        for name, found in record.items():
            if name not in kept_in:
                kept_in[name] = place_of(name, record)
            if (kept := kept_in[name]) is not None and (found is None or is_number(found)):
                kept[name] = found
    return result


def with_spent(run: RunDir) -> Iterator[tuple[Record, Spent]]:
    tokens, seconds = 0.0, 0.0
    for record in read_history(run.path):
        if is_number(so_far := record.get("tokens")):
            tokens = so_far
        for phase in ("data_s", "compute_s", "optimizer_s"):
            if is_number(taken := record.get(phase)):
                seconds += taken
        if not is_number(flops := record.get("flops")):
            flops = None
        yield record, Spent(record["step"], tokens, flops, seconds)


def parameters(run: RunDir) -> int | None:
    """As the run counted them when it finished, or else what its newest checkpoint holds."""
    if run.is_finished() and (count := read_json(run / "summary.json").get("parameters")):
        return count
    return sum(map(math.prod, _stored_shapes(run).values())) or None


def _stored_shapes(run: RunDir) -> dict[str, tuple[int, ...]]:
    for step in reversed(checkpoints.steps_in(run.checkpoints)):
        with suppress(SafetensorError, OSError):
            return TensorFiles(checkpoints.path_of(run.checkpoints, step), WEIGHTS).shapes
    return {}


def differing_settings(runs: Sequence[RunDir], configs: Sequence[Config]) -> list[Settings]:
    """For each run, the keys other than the seed in which the runs differ, and `code` if their source does."""
    keys = [key for key in differing_keys(configs) if key != "seed"]
    codes = [digest(repr(provenance.source_files(run / "code/codsworth")))[:6] for run in runs]
    return [
        {key: value(config, key) for key in keys} | ({"code": code} if len(set(codes)) > 1 else {})
        for config, code in zip(configs, codes)
    ]


def pool_seeds(alike: Sequence[Hashable], configs: Sequence[Config]) -> list[list[int]]:
    """The indices of the runs that are alike. A seed that comes again is no new sample, and starts another group."""
    groups: dict[Hashable, list[int]] = defaultdict(list)
    repeats: Counter[Hashable] = Counter()
    for index, (kind, config) in enumerate(zip(alike, configs)):
        repeats[kind, config.seed] += 1
        groups[kind, repeats[kind, config.seed]].append(index)
    return list(groups.values())
