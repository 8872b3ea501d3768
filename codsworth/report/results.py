"""What runs cost and scored, at the end and on the way, and which of them differ only in their seed."""

import math
from collections import Counter, defaultdict
from collections.abc import Callable, Sequence
from contextlib import suppress
from fnmatch import fnmatchcase
from functools import cache
from typing import TypeVar

import numpy as np
from safetensors import SafetensorError

from codsworth.checkpoint import provenance
from codsworth.checkpoint.metrics import (
    BEFORE,
    Record,
    is_custom,
    is_item_count,
    is_number,
    is_score,
    last_record,
    read_history,
)
from codsworth.checkpoint.run_dir import RunDir
from codsworth.config.keys import differing_keys, value
from codsworth.config.stages import stage_at, stages
from codsworth.errors import UserError
from codsworth.evaluation.validation import Validation
from codsworth.files import digest
from codsworth.model.storage import WEIGHTS
from codsworth.model.tensor_files import TensorFiles

Settings = dict[str, object]  # by config key
KINDS = {"score": is_score, "count": is_item_count, "custom": is_custom}  # A custom metric is a callback's.
TITLES = {  # These are plotted by default, and so are scores and callbacks' metrics.
    "loss": "Training loss",
    "val_loss": "Validation loss",
    "val_bpb": "Validation bits per byte",
    "lr": "Learning rate",
    "grad_norm": "Gradient norm",
    "tokens_per_s": "Tokens per second",
    "extra_loss": "Extra loss",
    "loss_scale": "Loss scale",
}
MAX_POINTS = 2048  # of a curve, which is several for each pixel


class Result:
    """The last value of each of a run's metrics up to a step, read in one pass over metrics.jsonl."""

    def __init__(self, run: RunDir, until: float = math.inf) -> None:
        self.run = run
        self.path = run.path
        self.config = run.config()
        self.latest: Record = {}
        self.kinds: dict[str, str | None] = {}  # by metric
        # The seconds are those in steps, without start-up, evaluation, saving, or steps that were lost to a kill.
        self.cost: Record = {"step": 0, "tokens": 0, "flops": None, "seconds": 0}
        self.scored_at = 0
        self.cost_of_scores = self.cost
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
            self.scored_at = record["step"]
            self.cost_of_scores = dict(self.cost)

    def metrics(self, kind: str) -> dict[str, float | None]:
        """Those of one of KINDS. None stands for a value that was not finite."""
        named = ((name, x) for name, x in self.latest.items() if self.kinds.get(name, "score") == kind)
        return {name: x for name, x in named if x is None or is_number(x)}

    def totals(self) -> dict[str, float | None]:
        """Up to the last evaluation, or so far if there has been none."""
        cost = self.cost_of_scores
        return {
            "parameters": self.parameters(),
            "tokens": cost["tokens"],
            "flops": cost["flops"],
            "hours": cost["seconds"] / 3600,
        }

    def later_code(self) -> list[Record]:
        """The launches under other source than the first."""
        return [launch for launch in self.run.provenance()["launches"] if launch.get("changed_source")]

    def code(self) -> str | None:
        later = sorted({repr(launch.get("code", launch)) for launch in self.later_code()})
        return digest([repr(provenance.source_files(self.run / "code")), later])[:6]

    def val_text(self) -> str | None:
        """A hash of the text that its latest val_loss and val_bpb are of. Where no score says, the stores tell."""
        if "val_text" in self.latest or not self.scored_at:
            return self.latest.get("val_text")
        stage = stage_at(self.config, self.scored_at)
        with suppress(UserError):
            corpus = self.run.corpus()
            return Validation(
                corpus, self.config.data, stage.weights, stage.seq_len, self.config.eval.max_tokens, 1
            ).text
        return self.run.provenance()["data"]["fingerprint"][:8]

    def parameters(self) -> int | None:
        """As the run counted them when it finished, or else what its newest checkpoint holds."""
        if count := self.run.summary().get("parameters"):
            return count
        with suppress(SafetensorError, OSError):
            return sum(map(math.prod, TensorFiles(self.run / "checkpoints/latest", WEIGHTS).shapes.values())) or None
        return None


R = TypeVar("R", bound=Result)


def differing_settings(results: Sequence[Result]) -> list[Settings]:
    """For each run, the keys other than the seed in which the runs differ, and `code` and `val_text` if those do."""
    keys = [key for key in differing_keys([result.config for result in results]) if key != "seed"]
    settings = [{key: value(result.config, key) for key in keys} for result in results]
    for name, found in ("code", list(map(Result.code, results))), ("val_text", list(map(Result.val_text, results))):
        if len(set(found) - {None}) > 1:
            settings = [one | {name: its} for one, its in zip(settings, found)]
    return settings


def group_seeds(results: list[R], step_of: Callable[[R], int]) -> list[tuple[Settings, list[R]]]:
    """The runs that differ only in their seed. A seed that comes again is no new sample, and starts another group."""
    groups: dict[object, tuple[Settings, list[R]]] = {}
    repeats: Counter[object] = Counter()
    for result, settings in zip(results, differing_settings(results)):
        experiment = (repr(settings), step_of(result))
        seed = result.config.seed
        repeats[experiment, seed] += 1
        groups.setdefault((experiment, repeats[experiment, seed]), (settings, []))[1].append(result)
    return list(groups.values())


class Curve:
    """Points that share a bin merge into one. That downsamples a long run in bounded memory, and pools seeds."""

    def __init__(self) -> None:
        self.bins: dict[int, tuple[float, ...]] = {}

    def add(self, index: int, x: float, y: float) -> None:
        count, sum_x, sum_y, low, high = self.bins.get(index, (0, 0, 0, y, y))
        self.bins[index] = count + 1, sum_x + x, sum_y + y, min(low, y), max(high, y)

    def columns(self) -> tuple[np.ndarray, ...]:
        """Bin by bin: the mean x, and the mean, lowest and highest y."""
        count, sum_x, sum_y, low, high = np.array([self.bins[index] for index in sorted(self.bins)], float).T
        return sum_x / count, sum_y / count, low, high


class RunCurves(Result):
    """The metrics that match `patterns`, or else the usual ones, against `x`, which is a key of `cost`."""

    def __init__(self, run: RunDir, x: str, patterns: Sequence[str]) -> None:
        if not (last := last_record(run.metrics)):
            raise UserError(f"{run.path} has taken no step yet. Try again when it has.")
        self.curves: dict[str, Curve] = defaultdict(Curve)
        self.marks: list[tuple[str, float]] = []  # the x of each "restart" and "stage"
        self._x = x
        self._patterns = patterns
        self._steps_per_bin = last["step"] // MAX_POINTS + 1
        self._wants = cache(self._is_wanted)
        self._marked = {launch["after_step"] + 1: "restart" for launch in run.provenance()["launches"][1:]}
        self._marked |= {stage.steps.start: "stage" for stage in stages(run.config())[1:]}
        super().__init__(run)

    def add(self, record: Record) -> None:
        step = record["step"]
        x_before = self.cost[self._x] or 0
        super().add(record)
        if self.cost[self._x] is None:
            raise UserError(f"{self.run.path} did not record its FLOPs. Use --x tokens.")
        if step in self._marked:
            self.marks.append((self._marked[step], x_before))
        if f"{BEFORE}val_loss" in record:  # A run that starts from trained weights is scored before its first step.
            earlier = {name.removeprefix(BEFORE): y for name, y in record.items() if name.startswith(BEFORE)}
            self.kinds |= dict.fromkeys(earlier, "score")
            self._add_points(step - 1, x_before, earlier)
        self._add_points(step, self.cost[self._x], record)

    def _add_points(self, step: int, x: float, record: Record) -> None:
        index = math.ceil(step / self._steps_per_bin)
        for name, y in record.items():
            if self._wants(name) and is_number(y):
                self.curves[name].add(index, x, y)

    def _is_wanted(self, name: str) -> bool:
        if self._patterns:
            return any(matches(name, pattern) for pattern in self._patterns)
        kind = self.kinds[name]
        return name in TITLES or kind == "custom" or (kind == "score" and "/perplexity" not in name)


def matches(name: str, pattern: str) -> bool:
    return name == pattern or fnmatchcase(name, pattern)
