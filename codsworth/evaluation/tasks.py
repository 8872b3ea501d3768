"""Benchmark tasks, with lm-eval's prompts. A new one is a function from a row to an Item, in TASKS."""

import math
import random
import re
import statistics
from collections import Counter
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from codsworth.config.schema import EvalConfig
from codsworth.errors import UserError, first_line, require, suggest
from codsworth.prepare import json_values, remote
from codsworth.prepare.documents import reading
from codsworth.prepare.records import Bad
from codsworth.prepare.streams import Input, as_text, open_stored

VALIDATION = "val"
_TAKEN = (VALIDATION, "val_loss", "val_bpb")  # The validation scores go under these names.
SHOTS_SEED = 1234  # lm-eval's
Row = dict[str, Any]  # JSON, as the file has it


@dataclass(frozen=True)
class Item:
    context: str
    choices: list[str]  # Each follows the context after a space.
    answer: int | None  # None: there is one choice, and it is right if it is the model's own top prediction.
    shots: int = field(default=0, repr=False)  # the solved examples that the context begins with

    @property
    def solved(self) -> str:
        """As an example. lm-eval puts its space before a last word that already has one."""
        return (
            f"{self.context}  {self.choices[0]}"
            if self.answer is None
            else f"{self.context} {self.choices[self.answer]}"
        )


@dataclass(frozen=True)
class Task:
    dataset: str
    config: str | None
    split: str
    item: Callable[[Row], Item]
    examples: str = "train"  # the split that solved examples come from


def _hellaswag(row: Row) -> Item:
    def tidy(text: str) -> str:  # Rows from wikiHow carry its markup.
        return re.sub(r"\[.*?\]", "", text.strip().replace(" [title]", ". ")).replace("  ", " ")

    context = tidy(f"{row['activity_label']}: {row['ctx_a']} {row['ctx_b'].capitalize()}")
    return Item(context, [tidy(ending) for ending in _listed(row["endings"])], _index(row["label"]))


def _arc(row: Row) -> Item:
    texts, labels = _listed(row["choices"]["text"]), _listed(row["choices"]["label"])
    return Item(f"Question: {row['question']}\nAnswer:", texts, labels.index(row["answerKey"]))


def _piqa(row: Row) -> Item:
    return Item(f"Question: {row['goal']}\nAnswer:", [row["sol1"], row["sol2"]], _index(row["label"]))


def _lambada(row: Row) -> Item:
    context, _, word = row["text"].rpartition(" ")
    return Item(context, [word], None)


def _own(row: Row) -> Item:
    """{"context": text, "choices": [texts], "answer": an index from 0, or the right choice's text}."""
    choices, answer = _listed(row["choices"]), row["answer"]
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


def load_tasks(settings: EvalConfig) -> dict[str, list[Item]]:
    """Each task's items. Any that come from the hub are downloaded and pinned on the way."""
    tasks = {}
    for name, label in _labels([name for name in settings.tasks if name != VALIDATION]).items():
        items = _items(name, _files(name, settings.data_dir))
        tasks[label] = items[: settings.limit]
        if settings.shots:
            tasks[label] = _with_examples(name, tasks[label], items, settings)
    return tasks


def _items(name: str, files: list[tuple[str, int]]) -> list[Item]:
    parse = TASKS[_stem(name)].item if _stem(name) in TASKS else _own
    items = [_checked(parse, where, row) for file in files for where, row in _rows(*file)]
    if not items:
        raise UserError(f"The task {name} has no items. Check its file{f' {files[0][0]}' if files else ''}.")
    return items


def _with_examples(name: str, items: list[Item], whole: list[Item], settings: EvalConfig) -> list[Item]:
    """Each item after the very examples that lm-eval draws for it. `whole` is the task before eval.limit."""
    files, task = _example_files(name, settings.data_dir), TASKS.get(_stem(name))
    pool = _items(name, files) if files else whole
    if files:  # For a task that it scores on a validation split, lm-eval draws a spare, in case it draws the item.
        has_spare = bool(task and task.split != "test" and len(pool) > settings.shots)
    else:  # For LAMBADA it draws none, although the examples are the task's own items.
        has_spare = not (task and task.examples == task.split)
    if (others := len(pool) - has_spare * max(Counter(map(repr, pool)).values())) < settings.shots:
        raise UserError(
            f"The task {name} has {others} examples to put before an item, and eval.shots={settings.shots}. "
            f"Lower it, or put more in {_stem(name)}.train.jsonl beside the task's file."
        )
    draw, prompted = random.Random(SHOTS_SEED), []
    for item in items:
        examples = draw.sample(pool, settings.shots + has_spare)
        if has_spare and len(examples := [one for one in examples if one != item]) < settings.shots:
            examples = draw.sample([one for one in pool if one != item], settings.shots)  # The pool repeats the item.
        context = "\n\n".join([*(one.solved for one in examples[: settings.shots]), item.context])
        prompted.append(replace(item, context=context, shots=settings.shots))
    return prompted


def _labels(names: list[str]) -> dict[str, str]:
    """What each task's scores are called. Files that would share a name add their folders: a/test.jsonl is a-test."""
    stems = {name: _stem(name) for name in names}
    labels: dict[str, str] = {}
    for name, stem in stems.items():
        clashes = stem in _TAKEN or list(stems.values()).count(stem) > 1
        if clashes and (name != stem or stem in _TAKEN):
            folders = [part for part in Path(name).parent.parts if part not in ("/", "..", "~")]
            stem = "-".join([*(folders or ["file"]), stem])
        if stem in labels.values():
            raise UserError(f"Two of eval.tasks would both be scored as {stem}. Rename the file {name}.")
        labels[name] = stem
    return labels


def _stem(name: str) -> str:
    return Path(name).stem if name.lower().endswith(".jsonl") else name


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
    summary: dict[str, float] = {"n": len(items)} | ({"shots": items[0].shots} if items[0].shots else {})
    for name, column in columns.items():
        if column:
            error = statistics.stdev(map(float, column)) / math.sqrt(len(column)) if len(column) > 1 else 0.0
            summary |= {name: sum(column) / len(column), f"{name}_stderr": error}
    if items[0].answer is None:
        summary["perplexity"] = math.exp(min(700, -statistics.fmean(choices[0][0] for choices in scores)))
    return summary


def _files(name: str, data_dir: str | None) -> list[tuple[str, int]]:
    if path := _local_file(name, data_dir):
        if not path.is_file():
            known = [file.stem for file in path.parent.glob("*.jsonl")]
            raise UserError(
                f"The task {name} needs the file {path}. {suggest(name, known) if known else 'Check the path.'}"
            )
        return [(str(path), path.stat().st_size)]
    if name not in TASKS:
        raise UserError(
            f"There is no task {name}. {suggest(name, [*TASKS, VALIDATION])} For your own, set eval.data_dir."
        )
    return _from_hub(TASKS[name], TASKS[name].split)


def _example_files(name: str, data_dir: str | None) -> list[tuple[str, int]]:
    if not (path := _local_file(name, data_dir)):
        return _from_hub(TASKS[name], TASKS[name].examples)
    examples = path.with_name(f"{path.stem}.train{path.suffix}")
    return [(str(examples), examples.stat().st_size)] if examples.is_file() else []


def _local_file(name: str, data_dir: str | None) -> Path | None:
    if name.lower().endswith(".jsonl"):
        return Path(name).expanduser()
    return Path(f"{data_dir}/{name}.jsonl").expanduser() if data_dir else None


def _from_hub(task: Task, split: str) -> list[tuple[str, int]]:
    found = remote.resolve(task.dataset, task.config, split)
    remote.download(found)
    return found


def _rows(file: str, size: int) -> Iterator[tuple[str, object]]:
    """Without decompression, whose packages a run on a finished store does not need."""
    source = Input(file, "parquet" if file.endswith(".parquet") else "json", size)
    with reading(source), open_stored(source) as stored:
        if source.format == "parquet":
            table = require("pyarrow.parquet", "data", "A task from the hub").ParquetFile(stored).read()
            rows: Iterator[tuple[int, object]] = enumerate(table.to_pylist(), 1)
        else:
            rows = json_values.by_line(as_text(stored, file, "utf-8"))
        yield from ((f"{file}:{number}", row) for number, row in rows)


def _checked(parse: Callable[[Row], Item], where: str, row: object) -> Item:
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
