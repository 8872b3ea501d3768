"""Benchmark tasks, zero-shot, with lm-eval's prompts. A new one is a function from a row to an Item, in TASKS."""

import json
import math
import re
import statistics
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from codsworth.config.schema import EvalConfig
from codsworth.data.prepare import remote
from codsworth.data.prepare.documents import reading
from codsworth.data.prepare.streams import Input, open_raw, open_text
from codsworth.errors import UserError, first_line, require, suggest

VALIDATION = "val"


@dataclass(frozen=True)
class Item:
    context: str
    choices: list[str]  # Each follows the context after a space.
    answer: int | None  # None: there is one choice, and it is right if it is the model's own top prediction.


@dataclass(frozen=True)
class Task:
    dataset: str
    config: str | None
    split: str
    item: Callable[[dict[str, Any]], Item]


def _hellaswag(row: dict[str, Any]) -> Item:
    def tidy(text: str) -> str:  # Rows from wikiHow carry its markup.
        return re.sub(r"\[.*?\]", "", text.strip().replace(" [title]", ". ")).replace("  ", " ")

    context = tidy(f"{row['activity_label']}: {row['ctx_a']} {row['ctx_b'].capitalize()}")
    return Item(context, [tidy(ending) for ending in row["endings"]], int(row["label"]))


def _arc(row: dict[str, Any]) -> Item:
    choices = row["choices"]
    return Item(f"Question: {row['question']}\nAnswer:", choices["text"], choices["label"].index(row["answerKey"]))


def _piqa(row: dict[str, Any]) -> Item:
    return Item(f"Question: {row['goal']}\nAnswer:", [row["sol1"], row["sol2"]], int(row["label"]))


def _lambada(row: dict[str, Any]) -> Item:
    context, _, word = row["text"].rpartition(" ")
    return Item(context, [word], None)


def _own(row: dict[str, Any]) -> Item:
    """{"context": text, "choices": [texts], "answer": an index from 0, or the right choice's text}."""
    choices, answer = row["choices"], row["answer"]
    if not isinstance(choices, list):
        raise TypeError("choices is not a list")
    return Item(
        row["context"], choices, choices.index(answer) if isinstance(answer, str) and answer in choices else int(answer)
    )


TASKS = {
    "hellaswag": Task("Rowan/hellaswag", None, "validation", _hellaswag),
    "arc_easy": Task("allenai/ai2_arc", "ARC-Easy", "test", _arc),
    "piqa": Task("baber/piqa", None, "validation", _piqa),
    "lambada_openai": Task("EleutherAI/lambada_openai", "default", "test", _lambada),
}


def load_tasks(settings: EvalConfig) -> dict[str, list[Item]]:
    """Each task's items. Any that come from the hub are downloaded and pinned on the way."""
    tasks = {}
    for name in settings.tasks:
        if name != VALIDATION:
            label = Path(name).stem if name.lower().endswith(".jsonl") else name
            parse = TASKS[label].item if label in TASKS else _own
            items = [
                _checked(parse, where, row) for file in _files(name, settings.data_dir) for where, row in _rows(file)
            ]
            if not items:
                raise UserError(f"The task {name} has no items. Check its file.")
            tasks[label] = items[: settings.limit]
    return tasks


def summarize(items: list[Item], scores: list[list[tuple[float, bool]]]) -> dict[str, float]:
    """`scores` has each choice's log-likelihood, and whether all its tokens were top predictions."""

    def best(values: list[float]) -> int:
        return max(range(len(values)), key=values.__getitem__)

    columns: dict[str, list[bool]] = {"acc": [], "acc_norm": []}
    for item, choices in zip(items, scores):
        if item.answer is None:
            columns["acc"].append(choices[0][1])
        else:
            columns["acc"].append(best([score for score, _ in choices]) == item.answer)
            per_character = [
                score / len(text) if text else -math.inf for (score, _), text in zip(choices, item.choices)
            ]
            columns["acc_norm"].append(best(per_character) == item.answer)
    summary: dict[str, float] = {"n": len(items)}
    for name, column in columns.items():
        if column:
            error = statistics.stdev(map(float, column)) / math.sqrt(len(column)) if len(column) > 1 else 0.0
            summary |= {name: sum(column) / len(column), f"{name}_stderr": error}
    if items[0].answer is None:
        summary["perplexity"] = math.exp(min(700, -statistics.fmean(choices[0][0] for choices in scores)))
    return summary


def _files(name: str, data_dir: str | None) -> list[str]:
    own = name.lower().endswith(".jsonl")
    if own or data_dir:
        path = Path(name if own else f"{data_dir}/{name}.jsonl").expanduser()
        if not path.is_file():
            known = [file.stem for file in path.parent.glob("*.jsonl")]
            raise UserError(
                f"The task {name} needs the file {path}. {suggest(name, known) if known else 'Check the path.'}"
            )
        return [str(path)]
    if name not in TASKS:
        raise UserError(
            f"There is no task {name}. {suggest(name, [*TASKS, VALIDATION])} For your own, set eval.data_dir."
        )
    task = TASKS[name]
    found = remote.resolve(task.dataset, task.config, task.split)
    remote.download(found)
    return [file for file, _ in found]


def _rows(file: str) -> Iterator[tuple[str, Any]]:
    source = Input(file, "parquet" if file.endswith(".parquet") else "json", 0)
    with reading(source):
        if source.format == "parquet":
            with open_raw(source) as (raw, _):
                rows = require("pyarrow.parquet", "data", "A task from the hub").ParquetFile(raw).read().to_pylist()
            yield from ((f"{file}:{number}", row) for number, row in enumerate(rows, 1))
        else:
            with open_text(source, "utf-8") as lines:
                yield from ((f"{file}:{number}", line) for number, line in enumerate(lines, 1) if line.strip())


def _checked(parse: Callable[[dict[str, Any]], Item], where: str, row: Any) -> Item:
    try:
        item = parse(json.loads(row) if isinstance(row, str) else row)
        "".join([item.context, *item.choices]).encode()
        if item.answer is not None and not 0 <= item.answer < len(item.choices):
            raise ValueError(f"the answer {item.answer} is not one of the {len(item.choices)} choices, counted from 0")
    except (KeyError, ValueError, TypeError, AttributeError) as error:
        problem = f"it has no field {error}" if isinstance(error, KeyError) else first_line(error)
        form = '{"context": "...", "choices": ["...", "..."], "answer": 0}' if parse is _own else "the hub's fields"
        raise UserError(f"{where} is not an item: {problem}. Each line needs {form}, in UTF-8.") from None
    return item
