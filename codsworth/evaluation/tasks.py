"""Benchmark tasks, with lm-eval's prompts. A new one is a function from a row to an Item, in TASKS."""

import math
import random
import re
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import NamedTuple

import numpy as np

from codsworth.config.schema import EvalConfig
from codsworth.errors import UserError, first_line, require, suggest
from codsworth.files import Json
from codsworth.prepare import json_values, remote
from codsworth.prepare.documents import reading
from codsworth.prepare.records import Bad
from codsworth.prepare.streams import Input, as_text, open_stored

VALIDATION = "val"
_TAKEN = (VALIDATION, "val_loss", "val_bpb")  # The validation scores go under these names.
SHOTS_SEED = 1234  # lm-eval's


@dataclass(frozen=True)
class Item:
    context: str
    choices: list[str]  # Each follows the context after a space.
    answer: int | None  # None: there is one choice, and it is right if it is the model's own top prediction.
    shots: int = field(default=0, repr=False)  # the solved examples that the context begins with

    @property
    def solved(self) -> str:
        """As an example. lm-eval puts its space before a last word that already has one."""
        return f"{self.context}{'  ' if self.answer is None else ' '}{self.choices[self.answer or 0]}"


Tasks = dict[str, list[Item]]  # by the name that their scores go under


class Task(NamedTuple):
    dataset: str
    config: str | None
    split: str
    item: Callable[[Json], Item]
    examples: str = "train"  # the split that solved examples come from


def _hellaswag(row: Json) -> Item:
    def tidy(text: str) -> str:  # Rows from wikiHow carry its markup.
        return re.sub(r"\[.*?\]", "", text.strip().replace(" [title]", ". ")).replace("  ", " ")

    context = tidy(f"{row['activity_label']}: {row['ctx_a']} {row['ctx_b'].capitalize()}")
    return Item(context, [tidy(ending) for ending in _listed(row["endings"])], _index(row["label"]))


def _arc(row: Json) -> Item:
    texts = _listed(row["choices"]["text"])
    labels = _listed(row["choices"]["label"])
    return Item(f"Question: {row['question']}\nAnswer:", texts, labels.index(row["answerKey"]))


def _piqa(row: Json) -> Item:
    return Item(f"Question: {row['goal']}\nAnswer:", [row["sol1"], row["sol2"]], _index(row["label"]))


def _lambada(row: Json) -> Item:
    context, _, word = row["text"].rpartition(" ")
    return Item(context, [word], None)


def _own(row: Json) -> Item:
    """{"context": text, "choices": [texts], "answer": an index from 0, or the right choice's text}."""
    choices = _listed(row["choices"])
    answer = row["answer"]
    is_text = isinstance(answer, str) and answer in choices
    return Item(row["context"], choices, choices.index(answer) if is_text else _index(answer))


def _listed(choices: object) -> list[str]:
    if not isinstance(choices, list):
        raise TypeError("its choices are not a list")
    return choices


def _index(answer: object) -> int:
    """A whole number, however an export has spelt it. int() alone would take 1.7 and true for 1."""
    if not re.fullmatch(r"\s*-?\d{1,9}(\.0*)?\s*", str(answer)):
        raise ValueError(f"the answer {str(answer)[:40]} is neither a whole number nor one of the choices")
    return int(float(str(answer)))


TASKS = {
    "hellaswag": Task("Rowan/hellaswag", None, "validation", _hellaswag),
    "arc_easy": Task("allenai/ai2_arc", "ARC-Easy", "test", _arc),
    "piqa": Task("baber/piqa", None, "validation", _piqa),
    "lambada_openai": Task("EleutherAI/lambada_openai", "default", "test", _lambada, examples="test"),
}


def load_tasks(settings: EvalConfig) -> Tasks:
    """Each task's items. Any that come from the hub are downloaded and pinned on the way."""
    names = [name for name in settings.tasks if name != VALIDATION]
    return {label: _load(name, settings) for label, name in _labels(names).items()}


def _load(name: str, settings: EvalConfig) -> list[Item]:
    task = TASKS.get(_stem(name))
    parse = task.item if task else _own
    examples = []
    if name != _stem(name) or settings.data_dir:
        path = Path(name if name != _stem(name) else f"{settings.data_dir}/{name}.jsonl").expanduser()
        if not path.is_file():
            known = [file.stem for file in path.parent.glob("*.jsonl")]
            raise UserError(
                f"The task {name} needs the file {path}. {suggest(name, known) if known else 'Check the path.'}"
            )
        items = _read(path, parse)
        if settings.shots and (train := path.with_suffix(f".train{path.suffix}")).is_file():
            examples = _read(train, parse)
    elif task:
        items = _download(task, task.split)
        if settings.shots:
            examples = _download(task, task.examples)
    else:
        raise UserError(
            f"There is no task {name}. {suggest(name, [*TASKS, VALIDATION])} For your own, set eval.data_dir."
        )
    if not settings.shots:
        return items[: settings.limit]
    if examples:  # For a task that it scores on a validation split, lm-eval draws a spare, in case it draws the item.
        has_spare = bool(task and task.split != "test" and len(examples) > settings.shots)
    else:  # For LAMBADA it draws none, although the examples are the task's own items.
        has_spare = not (task and task.examples == task.split)
    return _few_shot(name, items[: settings.limit], examples or items, settings.shots, has_spare)


def _few_shot(name: str, items: list[Item], pool: list[Item], shots: int, has_spare: bool) -> list[Item]:
    """Each item after the very examples that lm-eval draws for it from `pool`."""
    if (available := len(pool) - (max(Counter(map(repr, pool)).values()) if has_spare else 0)) < shots:
        raise UserError(
            f"The task {name} has {available} examples to put before an item, and eval.shots={shots}. "
            f"Lower it, or put more in {_stem(name)}.train.jsonl beside the task's file."
        )
    rng = random.Random(SHOTS_SEED)
    prompted = []
    for item in items:
        examples = rng.sample(pool, shots + has_spare)
        if has_spare and len(examples := [one for one in examples if one != item]) < shots:
            examples = rng.sample([one for one in pool if one != item], shots)  # The pool repeats the item.
        context = "\n\n".join([*(one.solved for one in examples[:shots]), item.context])
        prompted.append(replace(item, context=context, shots=shots))
    return prompted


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


def _download(task: Task, split: str) -> list[Item]:
    remote.download(files := remote.resolve(task.dataset, task.config, split))
    return [item for url, _ in files for item in _read(remote.local_path(url) or Path(url), task.item)]


def _read(path: Path, parse: Callable[[Json], Item]) -> list[Item]:
    """Without decompression, whose packages a run on a finished store does not need."""
    source = Input.local(path, "parquet" if path.suffix == ".parquet" else "json")
    with reading(source), open_stored(source) as stored:
        if source.format == "parquet":
            table = require("pyarrow.parquet", "data", "A task from the hub").ParquetFile(stored).read()
            rows: Iterator[tuple[int, object]] = enumerate(table.to_pylist(), 1)
        else:
            rows = json_values.by_line(as_text(stored, str(path), "utf-8"))
        if not (items := [_checked(parse, f"{path}:{number}", row) for number, row in rows]):
            raise UserError(f"The task's file {path} has no items. Check it.")
    return items


def _checked(parse: Callable[[Json], Item], where: str, row: object) -> Item:
    if isinstance(row, Bad):
        raise UserError(f"{where} {row.problem}.")
    try:
        if not isinstance(row, dict):
            raise TypeError("it is not a JSON object")
        item = parse(row)
        "".join([item.context, *item.choices]).encode()
        if item.answer is not None and not 0 <= item.answer < len(item.choices):
            raise ValueError(f"the answer {item.answer} is not one of the {len(item.choices)} choices, counted from 0")
    except (KeyError, ValueError, TypeError, AttributeError) as error:
        problem = f"it has no field {error}" if isinstance(error, KeyError) else first_line(error)
        form = '{"context": "...", "choices": ["...", "..."], "answer": 0}' if parse is _own else "the hub's fields"
        raise UserError(f"{where} is not an item: {problem}. Each line needs {form}, in UTF-8.") from None
    return item


def summarize(items: list[Item], scores: list[list[tuple[float, bool]]]) -> dict[str, float]:
    """`scores` has each choice's log-likelihood, and whether it is the greedy continuation."""
    correct = defaultdict(list)
    for item, choices in zip(items, scores):
        log_likelihoods, is_greedy = zip(*choices)
        if item.answer is None:
            correct["acc"].append(is_greedy[0])
        else:
            per_character = [x / len(text) if text else -math.inf for x, text in zip(log_likelihoods, item.choices)]
            correct["acc"].append(np.argmax(log_likelihoods) == item.answer)
            correct["acc_norm"].append(np.argmax(per_character) == item.answer)
    summary: dict[str, float] = {"n": len(items)} | ({"shots": items[0].shots} if items[0].shots else {})
    for name, hits in correct.items():
        accuracy = float(np.mean(hits))
        summary |= {name: accuracy, f"{name}_stderr": math.sqrt(accuracy * (1 - accuracy) / max(len(hits) - 1, 1))}
    if items[0].answer is None:
        summary["perplexity"] = math.exp(min(700, -sum(choices[0][0] for choices in scores) / len(scores)))
    return summary
