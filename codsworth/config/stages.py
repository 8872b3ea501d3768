"""train.stages: what is in force at each step. A run that names no stages has one."""

import math
import reprlib
from bisect import bisect_left
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

from codsworth.config import mixture
from codsworth.config.coercion import as_number, coerce
from codsworth.config.keys import KEYS
from codsworth.config.schema import Config
from codsworth.errors import UserError, suggest

# An entry's values have the types and bounds of these keys.
_LIKE = {
    "from_step": "train.steps",
    "global_batch": "train.global_batch",
    "seq_len": "train.seq_len",
    "rope_theta": "model.rope_theta",
}
STARTS, CHANGES = ("from_step", "from_share"), ("global_batch", "seq_len", "weights", "rope_theta")
LONGEST_BLOCK = 16  # times the longest context. The rows of a block stay together, so a longer one spoils the shuffle.


@dataclass(frozen=True)
class Stage:
    steps: range  # They count from 1.
    global_batch: int
    seq_len: int
    weights: tuple[float, ...]  # of the corpora
    rope_theta: float

    @property
    def shape(self) -> tuple[int, int]:
        return self.global_batch, self.seq_len

    @property
    def tokens(self) -> int:
        """With any padding."""
        return len(self.steps) * self.global_batch * self.seq_len

    def among(self, steps: range) -> range:
        """Those of the steps that lie in this stage."""
        return range(max(steps.start, self.steps.start), min(steps.stop, self.steps.stop))


def stages(config: Config) -> list[Stage]:
    """In order, and none without a step. Each entry changes what it names, and inherits the rest."""
    train, end = config.train, config.train.steps + 1
    found = [
        Stage(range(1, end), train.global_batch, train.seq_len, mixture.weights(config.data), config.model.rope_theta)
    ]
    for entry in train.stages:
        first, before = min(_first_step(entry, train.steps), end), found.pop()
        changes = {name: entry[name] for name in CHANGES if name in entry}
        changes["weights"] = tuple(changes.get("weights", before.weights))
        found.append(replace(before, steps=range(before.steps.start, first)))
        found.append(replace(before, steps=range(first, end), **changes))
    return [stage for stage in found if stage.steps]


def stages_from(config: Config, step: int) -> list[Stage]:
    """The one that holds `step`, and those after it."""
    return [stage for stage in stages(config) if step < stage.steps.stop]


def stage_at(config: Config, step: int) -> Stage:
    """The first stage stands for what comes before it, and the last for what comes after."""
    found = stages(config)
    return next((stage for stage in found if step < stage.steps.stop), found[-1])


def in_stage(config: Config, stage: Stage) -> Config:
    """The config of a run that has this stage's batch, context and RoPE base throughout."""
    train = replace(config.train, global_batch=stage.global_batch, seq_len=stage.seq_len, stages=())
    return replace(config, train=train, model=replace(config.model, rope_theta=stage.rope_theta))


def total_tokens(config: Config) -> int:
    return sum(stage.tokens for stage in stages(config))


def steps_for(config: Config, tokens: int) -> int:
    """How many steps it takes to reach that many tokens. A from_share moves along with the number that is tried."""

    def tokens_in(steps: int) -> int:
        return total_tokens(replace(config, train=replace(config.train, steps=steps)))

    return bisect_left(range(tokens + 1), tokens, key=tokens_in)


def block_length(run: Sequence[Stage]) -> int:
    """The shortest stretch that every stage can cut into whole rows: as a rule, the longest context."""
    return math.lcm(*(stage.seq_len for stage in run))


def describe(stage: Stage, before: Stage | None) -> str:
    """Its steps, and what it changes."""
    shown = {
        "global_batch": f"{stage.global_batch}",
        "seq_len": f"{stage.seq_len}",
        "weights": ":".join(f"{weight:g}" for weight in stage.weights),
        "rope_theta": f"{stage.rope_theta:g}",
    }
    if before:
        names = [name for name in shown if getattr(stage, name) != getattr(before, name)]
    else:
        names = ["global_batch", "seq_len", *["weights"] * (len(stage.weights) > 1)]
    changes = ", ".join(f"{name} {shown[name]}" for name in names) or "no change"
    return f"steps {stage.steps[0]:,} to {stage.steps[-1]:,}, {changes}"


def _first_step(entry: Mapping[str, Any], steps: int) -> int:
    return entry["from_step"] if "from_step" in entry else round(entry["from_share"] * steps) + 1


def typed_entries(entries: Sequence[Mapping[str, object]]) -> tuple[dict[str, Any], ...]:
    """Each entry checked by itself, in the one spelling that is saved and hashed."""
    found = []
    for index, entry in enumerate(entries):
        place = f"train.stages[{index}]"
        if unknown := [name for name in entry if name not in (*STARTS, *CHANGES)]:
            raise UserError(f"{place} has {unknown[0]}, which no stage can. {suggest(unknown[0], STARTS + CHANGES)}")
        if len(entry.keys() & STARTS) != 1:
            raise UserError(f"{place} must say once where it begins. Give it either from_step or from_share.")
        if not entry.keys() & CHANGES:
            raise UserError(f"{place} changes nothing. Give it any of {', '.join(CHANGES)}, or remove it.")
        found.append({name: _typed(place, name, entry[name]) for name in (*STARTS, *CHANGES) if name in entry})
    return tuple(found)


def _typed(place: str, name: str, value: object) -> object:
    if name in _LIKE:
        return coerce(f"{place}.{name}", KEYS[_LIKE[name]], value, limit_of=_LIKE[name])
    if name == "weights":
        if not isinstance(value, list) or not value:
            raise UserError(f"{place}.weights must be a list such as [3,7], in the order of data.mixture.")
        return list(mixture.as_weights(value, place))
    if (share := as_number(value)) is None or not 0 <= share < 1:
        raise UserError(
            f"{place}.from_share={reprlib.repr(value)} must be at least 0 and below 1, such as 0.8. "
            "For a step, write from_step."
        )
    return share


def check_stages(config: Config) -> None:
    """Against each other, and against the rest of the config."""
    steps, corpora, entries = config.train.steps, len(config.data.mixture), config.train.stages
    for index, entry in enumerate(entries):
        place = f"train.stages[{index}]"
        if entry.get("from_step", 0) > steps:
            raise UserError(
                f"{place} begins at step {entry['from_step']:,}, and the run ends at step {steps:,}. "
                "Begin it earlier, remove it, or raise train.steps or train.tokens."
            )
        if index and not _follows(entry, entries[index - 1], steps):
            raise UserError(
                f"{place} begins at step {_first_step(entry, steps):,}, and the stage before it at step "
                f"{_first_step(entries[index - 1], steps):,}. List the stages in order, each with its own beginning."
            )
        if "weights" in entry and len(entry["weights"]) != corpora:
            raise UserError(
                f"{place} has {len(entry['weights'])} weights, and data.mixture has {corpora} corpora. "
                "Give a weight for each entry of data.mixture, and 0 to leave one out."
            )
        if "rope_theta" in entry and config.model.factory:
            raise UserError(f"{place}.rope_theta cannot reach into the model of model.factory. Remove it.")
    run = stages(config)
    contexts = sorted({stage.seq_len for stage in run})
    if config.data.packing == "packed" and block_length(run) > LONGEST_BLOCK * contexts[-1]:
        raise UserError(
            f"The contexts of train.stages ({', '.join(map(str, contexts))}) share no short block to shuffle. "
            "Choose ones that divide the longest, or set data.packing=whole."
        )
    all_weights = [mixture.weights(config.data), *(entry["weights"] for entry in entries if "weights" in entry)]
    for index, name in enumerate(mixture.names(config.data)):
        if not name and not any(weights[index] for weights in all_weights):
            raise UserError(
                f"data.mixture[{index}] would never be read. Give it a weight above 0, there or in train.stages, "
                "or a name to be scored under."
            )


def _follows(entry: Mapping[str, Any], before: Mapping[str, Any], steps: int) -> bool:
    if "from_share" in entry and "from_share" in before:
        return entry["from_share"] > before["from_share"]
    return _first_step(entry, steps) > _first_step(before, steps)


def without_steps(config: Config) -> list[int]:
    """The entries whose share of a short run comes to less than a step."""
    firsts = [_first_step(entry, config.train.steps) for entry in config.train.stages] + [config.train.steps + 1]
    return [index for index in range(len(firsts) - 1) if firsts[index] >= firsts[index + 1]]
