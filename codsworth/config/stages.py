"""train.stages and data.mixture: what is in force at each step. A run that names no stages has one."""

import math
import re
from bisect import bisect_left
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, fields, replace
from typing import Any

from codsworth.config.keys import changed, checked
from codsworth.config.schema import Config, DataConfig, StageEntry
from codsworth.errors import UserError, suggest

ENTRY_KEYS = {field.name: field for field in fields(StageEntry)}
STARTS = {"from_step", "from_share"}
LONGEST_BLOCK = 16  # times the longest seq_len. A block's sequences stay together, so a longer one spoils the shuffle.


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

    def within(self, steps: range) -> "Stage":
        return replace(self, steps=range(max(self.steps.start, steps.start), min(self.steps.stop, steps.stop)))


def stages(config: Config) -> list[Stage]:
    """In order, and none without a step. Each entry changes what it names, and inherits the rest."""
    train = config.train
    end = train.steps + 1
    found = [Stage(range(1, end), train.global_batch, train.seq_len, weights(config.data), config.model.rope_theta)]
    for entry, first in zip(train.stages, first_steps(config)):
        before = found.pop()
        changes = {name: entry[name] for name in entry.keys() - STARTS}
        found.append(before.within(range(first)))
        found.append(replace(before, steps=range(first, end), **changes))
    return [stage for stage in found if stage.steps]


def first_steps(config: Config) -> list[int]:
    """Of each entry of train.stages."""
    train = config.train
    return [entry.get("from_step") or round(entry["from_share"] * train.steps) + 1 for entry in train.stages]


def stages_from(config: Config, step: int) -> list[Stage]:
    """The one that holds `step`, and those after it."""
    return [stage for stage in stages(config) if step < stage.steps.stop]


def stage_at(config: Config, step: int) -> Stage:
    """The first stage stands for what comes before it, and the last for what comes after."""
    return stages_from(config, min(step, config.train.steps))[0]


def in_stage(config: Config, stage: Stage) -> Config:
    """The config of a run that has this stage's batch size, sequence length and RoPE base throughout."""
    train = {"global_batch": stage.global_batch, "seq_len": stage.seq_len, "stages": ()}
    return changed(config, train=train, model={"rope_theta": stage.rope_theta})


def total_tokens(config: Config) -> int:
    return sum(stage.tokens for stage in stages(config))


def with_tokens(config: Config, tokens: int) -> Config:
    """With as many steps as it takes to reach that many tokens. A from_share moves with the number that is tried."""
    steps = bisect_left(range(tokens + 1), tokens, key=lambda n: total_tokens(changed(config, train={"steps": n})))
    return changed(config, train={"steps": checked("train.steps", steps), "tokens": None})


def block_length(run: Sequence[Stage]) -> int:
    """The shortest stretch of tokens that every stage can cut into whole sequences: as a rule, the longest seq_len."""
    return math.lcm(*(stage.seq_len for stage in run))


def describe(stage: Stage) -> str:
    weights = ":".join(f"{weight:g}" for weight in stage.weights)
    return (
        f"steps {stage.steps[0]:,} to {stage.steps[-1]:,}, global_batch {stage.global_batch}, "
        f"seq_len {stage.seq_len}, weights {weights}, rope_theta {stage.rope_theta:g}"
    )


def weights(data: DataConfig) -> tuple[float, ...]:
    """Of the corpora, as the run begins. Data that is no mixture is one corpus."""
    given = [entry.get("weight", 1) for entry in data.mixture] or [1]
    return checked("The weights of data.mixture", given, ENTRY_KEYS["weights"])


def corpus_names(data: DataConfig) -> tuple[str | None, ...]:
    """A corpus that has one is scored by itself too, as val_loss/NAME."""
    return tuple(None if entry.get("name") is None else str(entry["name"]) for entry in data.mixture) or (None,)


def checked_entry(place: str, entry: Mapping[str, object]) -> dict[str, Any]:
    """An entry of train.stages, in the one spelling that is saved and compared."""
    for name in entry.keys() - ENTRY_KEYS:
        raise UserError(f"{place} has {name}, which no stage can. {suggest(name, ENTRY_KEYS)}")
    if len(entry.keys() & STARTS) != 1:
        raise UserError(f"{place} must say once where it begins. Give it either from_step or from_share.")
    if len(entry) == 1:
        raise UserError(f"{place} changes nothing. Give it global_batch, seq_len, weights or rope_theta, or remove it.")
    return {name: checked(f"{place}.{name}", entry[name], key) for name, key in ENTRY_KEYS.items() if name in entry}


def check_stages(config: Config) -> None:
    """Against each other, and against the rest of the config."""
    steps = config.train.steps
    corpora = len(config.data.mixture)
    entries = config.train.stages
    # Unrounded, because two fractions of a short run may fall on one step and still be in order.
    starts = [entry.get("from_step") or entry["from_share"] * steps + 1 for entry in entries]
    for index, entry in enumerate(entries):
        place = f"train.stages[{index}]"
        if entry.get("from_step", 0) > steps:
            raise UserError(
                f"{place} begins at step {starts[index]:,}, and the run ends at step {steps:,}. "
                "Begin it earlier, remove it, or raise train.steps or train.tokens."
            )
        if index and starts[index] <= starts[index - 1]:
            raise UserError(
                f"{place} begins at step {starts[index]:,.0f}, and the stage before it at step "
                f"{starts[index - 1]:,.0f}. List the stages in order, each with its own beginning."
            )
        if "weights" in entry and len(entry["weights"]) != corpora:
            raise UserError(
                f"{place} has {len(entry['weights'])} weights, and data.mixture has {corpora} corpora. "
                "Give a list such as [3,7], with a weight for each entry of data.mixture, and 0 to leave one out."
            )
        if "rope_theta" in entry and config.model.factory:
            raise UserError(f"{place}.rope_theta cannot reach into the model of model.factory. Remove it.")

    run = stages(config)
    lengths = sorted({stage.seq_len for stage in run})
    if config.data.packing == "packed" and block_length(run) > LONGEST_BLOCK * lengths[-1]:
        raise UserError(
            f"The sequence lengths of train.stages, {lengths}, have no short common multiple to shuffle by. "
            "Choose ones that divide the longest, or set data.packing=whole."
        )

    mixes = [weights(config.data), *(entry["weights"] for entry in entries if "weights" in entry)]
    if not all(map(any, mixes)):
        raise UserError("The weights in data.mixture or train.stages leave nothing to train on. Make one above 0.")
    names = corpus_names(config.data)
    for index, name in enumerate(names):
        if name is None and not any(mix[index] for mix in mixes):
            raise UserError(
                f"data.mixture[{index}] would never be read. Give it a weight above 0, there or in train.stages, "
                "or a name to be scored under."
            )
        if name is not None and (names.count(name) > 1 or not re.fullmatch(r"[\w.-]+", name)):
            raise UserError(f"{name!r} cannot name a corpus. Give each its own name, of letters, digits, _, . and -.")
