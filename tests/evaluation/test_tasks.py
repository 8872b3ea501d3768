import re
from pathlib import Path

import pytest
from harness import write_jsonl

from codsworth.config.schema import EvalConfig
from codsworth.errors import UserError
from codsworth.evaluation.tasks import load_tasks


def item(context="It was", answer=1):
    return {"context": context, "choices": ["wet", "dry"], "answer": answer}


def test_names_collide_neither_with_each_other_nor_with_validation():
    files = ["a/test.jsonl", "b/test.jsonl", "val.jsonl", "b/quiz.jsonl"]
    for name in files:
        write_jsonl(name, [item(name)])
    tasks = load_tasks(EvalConfig(tasks=("val", *files)))
    assert {label: task.items[0].context for label, task in tasks.items()} == dict(
        zip(["a-test", "b-test", "file-val", "quiz"], files)
    )
    write_jsonl("a-test.jsonl", [item()])
    with pytest.raises(UserError, match="both be scored as a-test"):
        load_tasks(EvalConfig(tasks=(*files, "a-test.jsonl")))


@pytest.mark.parametrize("answer", [1, 1.0, "1", "dry"])
def test_an_answer_is_an_index_or_a_choice(answer):
    write_jsonl("quiz.jsonl", [item(answer=answer)])
    assert load_tasks(EvalConfig(tasks=("quiz.jsonl",)))["quiz"].items[0].answer == 1


@pytest.mark.parametrize("answer", [1.7, "0.5", True, None, -1, 2, float("inf"), "damp", [1]])
def test_any_other_answer_is_refused_with_its_line(answer):
    write_jsonl("quiz.jsonl", [item(), item(answer=answer)])
    with pytest.raises(UserError, match=re.escape("quiz.jsonl:2 is not an item: the answer")):
        load_tasks(EvalConfig(tasks=("quiz.jsonl",)))


def test_an_item_is_never_its_own_example():
    write_jsonl("quiz.jsonl", [item(name) for name in "aabc"])
    task = load_tasks(EvalConfig(tasks=("quiz.jsonl",), shots=2))["quiz"]
    for index, name in enumerate("aabc"):
        *examples, question = task.prompt(index)[0].split("\n\n")
        assert question == name and len(examples) == 2 and f"{name} dry" not in examples
    with pytest.raises(UserError, match=re.escape("put more in quiz.train.jsonl")):
        load_tasks(EvalConfig(tasks=("quiz.jsonl",), shots=3))
    write_jsonl("quiz.train.jsonl", [item("z", 0)] * 3)
    assert load_tasks(EvalConfig(tasks=("quiz.jsonl",), shots=3))["quiz"].prompt(0)[0] == "z wet\n\n" * 3 + "a"


def test_deep_nesting_is_refused_with_the_limit():
    Path("quiz.jsonl").write_text("[" * 100_000)
    with pytest.raises(UserError, match=re.escape("quiz.jsonl:1 is nested above the limit")):
        load_tasks(EvalConfig(tasks=("quiz.jsonl",)))
