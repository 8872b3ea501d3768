"""From eval.tasks to each task's items, and the solved examples that go before each."""

import os
import random
import re
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import NamedTuple

from loguru import logger

from codsworth.config.schema import EvalConfig
from codsworth.errors import UserError, some, suggest
from codsworth.evaluation import core
from codsworth.evaluation.items import Item, arc, hellaswag, lambada, own, piqa, read_items
from codsworth.files import Json, digest
from codsworth.prepare import remote

VALIDATION = "val"
CORE = "core"
_TAKEN = (VALIDATION, "val_loss", "val_bpb", CORE)  # Other scores go under these names.
SHOTS_SEED = 1234  # lm-eval's, and nanochat's
SHUFFLE_SEED = 1337  # nanochat's


@dataclass
class Task:
    """Prompts are put together only as they are scored, since ten shots make them eleven times the size of the file."""

    items: list[Item]
    examples: list[list[Item]]  # for each item
    shots: int = 0  # as eval.shots asked. Those of CORE's tasks are part of their definition.
    delimiter: str = " "
    counts_for_core: bool = False  # It has all of the pinned items.
    first_steps: list[int | None] | None = None  # with eval.contamination: the step that first trains on each item

    def prompt(self, index: int) -> tuple[str, list[str]]:
        """An item's context, and its whole text with each choice. All begin with the examples."""
        item = self.items[index]
        solved = ""
        for one in self.examples[index]:
            # lm-eval puts its space before a last word that already has one.
            delimiter = "  " if one.answer is None and not one.form else self.delimiter
            solved += one.texts(delimiter)[one.answer or 0] + "\n\n"
        context = solved + item.context + self.delimiter
        return context.rstrip(), [solved + text for text in item.texts(self.delimiter)]

    @cached_property
    def items_hash(self) -> str:
        """Of its prompts and answers. Scores compare only if this is the same."""
        return digest([digest([self.prompt(index), repr(item)]) for index, item in enumerate(self.items)])[:12]


Tasks = dict[str, Task]  # by the name that their scores go under


class HubTask(NamedTuple):
    dataset: str
    config: str | None
    split: str
    item: Callable[[Json], Item]
    examples: str = "train"  # the split that solved examples come from


# A new one is a function from a row to an Item, in items.py, and a line here.
TASKS = {
    "hellaswag": HubTask("Rowan/hellaswag", None, "validation", hellaswag),
    "arc_easy": HubTask("allenai/ai2_arc", "ARC-Easy", "test", arc),
    "piqa": HubTask("baber/piqa", None, "validation", piqa),
    "lambada_openai": HubTask("EleutherAI/lambada_openai", "default", "test", lambada, examples="test"),
}


def load_tasks(settings: EvalConfig) -> Tasks:
    """Any that come from the hub or from GitHub are downloaded and pinned on the way."""
    _check_replaceable("eval.items", settings.items, rb'{"task": .*"cropped": ', other=settings.output)
    _check_replaceable("eval.output", settings.output, rb'{\s*"[^"]+": {[^{}]*"n": ')
    names = [one for name in settings.tasks for one in (core.SUITE if name == CORE else [name]) if one != VALIDATION]
    tasks = {label: _load(name, settings) for label, name in _labels(names).items()}
    if CORE in settings.tasks and (others := [name for name in core.SUITE if not tasks[name].counts_for_core]):
        logger.warning(
            f"There will be no CORE score, which needs all of the pinned items, and those of {some(others)} differ. "
            "Remove eval.limit, and any eval.data_dir."
        )
    return tasks


def _check_replaceable(key: str, name: str | None, opening: bytes, other: str | None = None) -> None:
    """Only earlier results are overwritten, which are known by their `opening`."""
    if not name:
        return
    path = Path(name).expanduser().absolute()
    nearest = next(one for one in (path, *path.parents) if one.exists())
    is_free = os.access(nearest, os.W_OK) and nearest.is_dir() != (nearest == path)
    is_foreign = path.exists()
    if path.is_file():
        with path.open("rb") as file:  # It may be a whole corpus.
            is_foreign = not re.match(b"$|" + opening, file.read(1 << 20))
    if not is_free or is_foreign or path == Path(other or "").absolute():
        raise UserError(f"{key} is a file to write results to, and {path} is taken or read-only. Name a new one.")


def _load(name: str, settings: EvalConfig) -> Task:
    if name in core.SUITE:
        shots, delimiter, _, file = core.SUITE[name]
        path = _existing(name, f"{settings.data_dir}/{file}") if settings.data_dir else core.download(file)
        items = read_items(path, own)
        task = Task(*_as_nanochat(name, items, shots, settings.limit), delimiter=delimiter)
        task.counts_for_core = len(task.items) == len(items) and core.is_pinned(file, path.read_bytes())
        return task

    known = TASKS.get(_stem(name))
    parse = known.item if known else own
    shots = settings.shots
    pool = []
    if name != _stem(name) or (settings.data_dir and not name.startswith("core/")):
        path = _existing(name, name if name != _stem(name) else f"{settings.data_dir}/{name}.jsonl")
        items = read_items(path, parse)
        if shots and (train := path.with_suffix(f".train{path.suffix}")).is_file():
            pool = read_items(train, parse)
    elif known:
        items = _download(known, known.split)
        if shots:
            pool = _download(known, known.examples)
    else:
        hint = suggest(name, [*TASKS, VALIDATION, CORE, *core.SUITE])
        raise UserError(f"There is no task {name}. {hint} For your own, set eval.data_dir.")

    if items[0].form and not pool:
        return Task(*_as_nanochat(name, items, shots, settings.limit), shots)
    if pool:  # For a task that it scores on a validation split, lm-eval draws a spare, in case it draws the item.
        has_spare = bool(known and known.split != "test" and len(pool) > shots)
    else:  # For LAMBADA it draws none, although the examples are the task's own items.
        has_spare = bool(shots) and not (known and known.examples == known.split)
    scored = items[: settings.limit]
    return Task(scored, _as_lm_eval(name, scored, pool or items, shots, has_spare), shots)


def _existing(name: str, file: str) -> Path:
    if not (path := Path(file).expanduser()).is_file():
        known = [file.stem for file in path.parent.glob("*.jsonl") if name not in core.SUITE]
        raise UserError(
            f"The task {name} needs the file {path}. {suggest(name, known) if known else 'Check the path.'}"
        )
    return path


def _as_nanochat(name: str, items: list[Item], shots: int, limit: int | None) -> tuple[list[Item], list[list[Item]]]:
    """The first items of a shuffle, and for each the very examples that nanochat draws from the others among them."""
    _check_enough(name, len(items) - 1, shots)
    pool = list(items)
    random.Random(SHUFFLE_SEED).shuffle(pool)
    pool = pool[: limit and max(limit, shots + 1)]
    examples = []
    for index in range(len(pool[:limit])):
        drawn = random.Random(SHOTS_SEED + index).sample(range(len(pool) - 1), shots)
        examples.append([pool[other + (other >= index)] for other in drawn])
    return pool[:limit], examples


def _as_lm_eval(name: str, items: list[Item], pool: list[Item], shots: int, has_spare: bool) -> list[list[Item]]:
    """For each item, the very examples that lm-eval draws from `pool`."""
    _check_enough(name, len(pool) - (max(Counter(map(repr, pool)).values()) if has_spare else 0), shots)
    rng = random.Random(SHOTS_SEED)
    examples = []
    for item in items:
        drawn = rng.sample(pool, shots + has_spare)
        if has_spare and len(drawn := [one for one in drawn if one != item]) < shots:
            drawn = rng.sample([one for one in pool if one != item], shots)  # The pool repeats the item.
        examples.append(drawn[:shots])
    return examples


def _check_enough(name: str, available: int, shots: int) -> None:
    if available < shots:
        fix = f"Lower eval.shots, or put more in {_stem(name)}.train.jsonl beside the task's file"
        raise UserError(
            f"The task {name} has {available} examples to put before an item, and needs {shots}. "
            f"{'Copy its file again' if name in core.SUITE else fix}."
        )


def _labels(names: list[str]) -> dict[str, str]:
    """The names by what their scores are called. Files of one name add their folders: a/test.jsonl is a-test."""
    stems = {name: _stem(name) for name in names}
    labels = {}
    for name, label in stems.items():
        if label in _TAKEN or (name != label and list(stems.values()).count(label) > 1):
            folders = [part for part in Path(name).parent.parts if part not in ("/", "..", "~")]
            label = "-".join([*(folders or ["file"]), label])
        if label in labels:
            raise UserError(f"Two of eval.tasks would both be scored as {label}. Rename the file {name}.")
        labels[label] = name
    return labels


def _stem(name: str) -> str:
    return Path(name).stem if name.lower().endswith(".jsonl") else name


def _download(task: HubTask, split: str) -> list[Item]:
    remote.download(files := remote.resolve(task.dataset, task.config, split))
    return [item for url, _ in files for item in read_items(remote.local_path(url) or Path(url), task.item)]
