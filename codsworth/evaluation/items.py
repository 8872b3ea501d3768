"""From a row of a task's file to an item: the hub's forms with lm-eval's prompts, our own, and llm-foundry's three."""

import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Literal

from codsworth.errors import UserError, first_line, require
from codsworth.files import Json
from codsworth.prepare import json_values
from codsworth.prepare.documents import reading
from codsworth.prepare.records import Bad
from codsworth.prepare.streams import Input, as_text, open_stored


@dataclass(frozen=True)
class Item:
    context: str  # In a schema this comes last: each choice is a beginning, and is judged by how well this follows it.
    choices: list[str]
    answer: int | None  # None: there is one choice, and it is right if it is the model's own top prediction.
    # llm-foundry's forms are scored as nanochat does, and None as lm-eval does.
    form: Literal["multiple choice", "schema", "completion"] | None = None
    line: int = field(default=0, compare=False, repr=False)

    def texts(self, delimiter: str = " ") -> list[str]:
        """One for each choice."""
        if self.form == "schema":
            return [choice + delimiter + self.context for choice in self.choices]
        return [self.context + delimiter + choice for choice in self.choices]


def hellaswag(row: Json) -> Item:
    def tidy(text: str) -> str:  # Rows from wikiHow carry its markup.
        return re.sub(r"\[.*?\]", "", text.strip().replace(" [title]", ". ")).replace("  ", " ")

    context = tidy(f"{row['activity_label']}: {row['ctx_a']} {row['ctx_b'].capitalize()}")
    return Item(context, [tidy(ending) for ending in _listed(row["endings"])], _index(row["label"]))


def arc(row: Json) -> Item:
    texts = _listed(row["choices"]["text"])
    labels = _listed(row["choices"]["label"])
    return Item(f"Question: {row['question']}\nAnswer:", texts, labels.index(row["answerKey"]))


def piqa(row: Json) -> Item:
    return Item(f"Question: {row['goal']}\nAnswer:", [row["sol1"], row["sol2"]], _index(row["label"]))


def lambada(row: Json) -> Item:
    context, _, word = row["text"].rpartition(" ")
    return Item(context, [word], None)


def own(row: Json) -> Item:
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


def _multiple_choice(row: Json) -> Item:
    return Item(row["query"], _listed(row["choices"]), _index(row["gold"]), "multiple choice")


def _schema(row: Json) -> Item:
    return Item(row["continuation"], _listed(row["context_options"]), _index(row["gold"]), "schema")


def _completion(row: Json) -> Item:
    return Item(row["context"].strip(), [row["continuation"]], None, "completion")


# llm-foundry's files are known by a field of their first row, whatever they are called.
_BY_FIELD = {"query": _multiple_choice, "context_options": _schema, "continuation": _completion}
_EXAMPLES: dict[object, str] = {
    own: '{"context": "...", "choices": ["...", "..."], "answer": 0}',
    _multiple_choice: '{"query": "...", "choices": ["...", "..."], "gold": 0}',
    _schema: '{"context_options": ["...", "..."], "continuation": "...", "gold": 0}',
    _completion: '{"context": "...", "continuation": "..."}',
}


def read_items(path: Path, parse: Callable[[Json], Item]) -> list[Item]:
    """Without decompression, whose packages a run on a finished store does not need."""
    source = Input.local(path, "parquet" if path.suffix == ".parquet" else "json")
    with reading(source), open_stored(source) as stored:
        if source.format == "parquet":
            table = require("pyarrow.parquet", "data", "A task from the hub").ParquetFile(stored).read()
            rows: Iterator[tuple[int, object]] = enumerate(table.to_pylist(), 1)
        else:
            rows = json_values.by_line(as_text(stored, str(path), "utf-8"))
        items: list[Item] = []
        for number, row in rows:
            if not items and isinstance(row, dict) and not (parse is own and "answer" in row):
                parse = next((form for name, form in _BY_FIELD.items() if name in row), parse)
            items.append(replace(_checked(parse, f"{path}:{number}", row), line=number))
    if not items:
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
        if item.form in ("schema", "completion") and not row["continuation"].strip():
            raise ValueError("its continuation is empty")
        if item.answer is not None and not 0 <= item.answer < len(item.choices):
            raise ValueError(f"the answer {item.answer} is not one of the {len(item.choices)} choices, counted from 0")
    except (KeyError, ValueError, TypeError, AttributeError) as error:
        problem = f"it has no field {error}" if isinstance(error, KeyError) else first_line(error)
        form = _EXAMPLES.get(parse, "the hub's fields")
        raise UserError(f"{where} is not an item: {problem}. Each line needs {form}, in UTF-8.") from None
    return item
