import json
import random
import unicodedata
from pathlib import Path

import pytest
from harness import SMALL, call, contents, metrics, read, run, stories, write_jsonl


@pytest.fixture
def planted():
    """Twenty items. The first ten lie in the corpus in other clothes, and of the next five only twelve words do."""
    draw = random.Random(0)
    words = lambda count: ["".join(draw.choices("bdfgklmnéü", k=3)) for _ in range(count)]  # noqa: E731
    questions = [words(draw.choice([9, 16])) if n < 10 else words(16) for n in range(20)]
    write_jsonl("quiz.jsonl", [{"context": " ".join(one) + "?", "choices": words(2), "answer": 0} for one in questions])
    asked = " ".join(words(14))  # An instruction, which every item of this task has.
    write_jsonl("drill.jsonl", [{"context": f"{asked} {n}", "continuation": "yes"} for n in range(9)])
    documents = [story[:40] for story in stories(40)]
    for n, one in enumerate(questions[:15]):
        documents[n] += [", ", "\n  "][n % 2].join(["", *(one if n < 10 else one[:12])]).upper()
    write_jsonl("a.jsonl", [*documents[:-1], asked])
    Path("val.txt").write_text(stories(1, seed=9)[0])
    return [
        "data.source=a.jsonl",
        "data.val_source=val.txt",
        "data.tokenizer=bpe",
        "data.vocab_size=300",
        "train.seq_len=128",
    ]


def items():
    return [json.loads(line) for line in Path("items.jsonl").read_text().splitlines()]


def test_seen_items_are_counted_by_checkpoint_and_the_rest_are_scored(planted):
    tasks = ["eval.tasks=quiz.jsonl", "eval.contamination=true", "eval.items=items.jsonl"]
    keys = ["data.packing=padded", "train.global_batch=5", "checkpoint.every=4", "eval.tasks_every=4"]
    call("train", *SMALL, *planted, *tasks, *keys, "run.dir=run").ok()
    first_steps = [item["first_step"] for item in items()]
    Path("texts.jsonl").write_text(Path("a.jsonl").read_text())
    call("find", "run", "--file", "texts.jsonl", "--output", "found.json").ok()
    assert first_steps == [entry["steps"][0] for entry in read("found.json")[:10]] + [None] * 10
    middle, last = metrics("run")[3], metrics("run")[7]
    assert 0 < middle["quiz/seen"] == sum(step <= 4 for step in first_steps[:10]) < last["quiz/seen"] == 10
    assert last["quiz/clean_acc"] == pytest.approx(sum(item["acc"] for item in items()[10:]) / 10)

    run(["eval", "eval.model=run/checkpoints/step_00000004", *tasks, "eval.output=o.json"], ranks=2).ok()
    assert (read("o.json")["quiz"]["seen"], read("o.json")["quiz"]["clean_acc"]) == (
        middle["quiz/seen"],
        middle["quiz/clean_acc"],
    )
    assert [item["first_step"] for item in items()] == [step if step and step <= 4 else None for step in first_steps]
    call("compare", "run", "--output", "table.json").ok()
    assert {"quiz/seen", "quiz/clean_acc"} <= read("table.json")[0].keys()

    write_jsonl("b.jsonl", stories(40, seed=3))
    call("train", "init.checkpoint=run", "data.source=b.jsonl", "train.steps=2", *tasks, "run.dir=tuned").ok()
    assert metrics("tuned")[-1]["quiz/seen"] == 10 and items()[0]["first_step"] == 0

    Path("seen.json").write_text(json.dumps(read("found.json")[:10]))
    call("train", *SMALL, *planted, *tasks, *keys, "data.exclude=seen.json", "run.dir=clean").ok()
    assert metrics("clean")[-1]["quiz/seen"] == 0


def test_a_task_that_is_all_seen_has_no_clean_score_and_a_model_without_a_run_is_refused(planted):
    call("train", *SMALL, *planted, "run.dir=run").ok()
    tasks = ["eval.tasks=quiz.jsonl,drill.jsonl", "eval.contamination=true", "eval.limit=5", "eval.output=o.json"]
    call("eval", "eval.model=run", *tasks).ok()
    assert read("o.json")["quiz"]["seen"] == 5 and "clean_acc" not in read("o.json")["quiz"]
    assert read("o.json")["drill"]["seen"] == 0
    call("export", "run", "--output", "model").ok()
    call("eval", "eval.model=model", *tasks).refused("needs to know what model has trained on")


def test_items_are_seen_in_other_scripts_and_with_decomposed_accents():
    questions = [
        "भारत की सबसे लंबी नदी कौन सी है और वह किस पर्वत से निकलती है बताइए",
        "日本でいちばん高い山の名前は何ですか、そしてそれはどの県にありますか。",
        "中国最长的河流叫什么名字？",
        "Où a été élevé le célèbre général qui préférait les éléphants?",
    ]
    planted = [*questions[:2], f"{questions[2]}长江", unicodedata.normalize("NFD", questions[3])]
    questions.append("世界上最高的山峰叫什么名字？")
    write_jsonl("quiz.jsonl", [{"context": one, "choices": ["长江", "b"], "answer": 0} for one in questions])
    write_jsonl("a.jsonl", planted)
    write_jsonl("val.jsonl", stories(3))
    keys = ["data.source=a.jsonl", "data.val_source=val.jsonl", "data.tokenizer=bytes", "eval.items=items.jsonl"]
    call("train", *SMALL, *keys, "eval.tasks=quiz.jsonl", "eval.contamination=true").ok()
    assert [item["first_step"] is not None for item in items()] == [True] * 4 + [False]


def test_an_instruction_of_some_items_is_no_evidence_and_a_question_counts_without_its_choices(planted):
    instruction = json.loads(Path("drill.jsonl").read_text().splitlines()[0])["context"][:-2]
    question = "where would someone keep a heavy coat during the summer"
    drills = [{"context": f"{instruction} {n}" if n < 60 else f"( {n}", "continuation": ")"} for n in range(130)]
    write_jsonl("drill.jsonl", drills)
    listed = f"Question: {question}?\nChoices:\nA. attic\nB. oven\nAnswer:"
    write_jsonl("quiz.jsonl", [{"query": listed, "choices": ["A", "B"], "gold": 0}])
    write_jsonl("a.jsonl", [instruction, question, *stories(2)])
    done = call(
        "train", *SMALL, *planted, "eval.tasks=quiz.jsonl,drill.jsonl", "eval.contamination=true", "run.dir=run"
    )
    assert "70 items of drill have too few words" in done.ok().output
    assert (metrics("run")[-1]["quiz/seen"], metrics("run")[-1]["drill/seen"]) == (1, 0)


def test_history_is_not_taken_from_a_stranger_or_from_half_of_a_mean(planted):
    call("train", *SMALL, *planted, "run.dir=parent").ok()
    write_jsonl("b.jsonl", stories(40, seed=3))
    call("train", "init.checkpoint=parent", "data.source=b.jsonl", "train.steps=2", "run.dir=child").ok()
    tasks = ["eval.tasks=quiz.jsonl", "eval.contamination=true", "eval.output=o.json"]
    call("average", "parent", "child", "--output", "mean").ok()
    call("eval", "eval.model=mean", *tasks).refused("the mean of several runs")
    Path("parent").rename("moved")
    call("train", *SMALL, *planted, "run.dir=parent").ok()
    assert "is gone" in call("eval", "eval.model=child", *tasks).ok().output and read("o.json")["quiz"]["seen"] == 0


def test_no_output_replaces_an_input_or_a_part_of_a_run(planted):
    call("train", *SMALL, *planted, "run.dir=run").ok()
    before = contents(".")
    for taken in "quiz.jsonl", "run/checkpoints/latest/config.json":
        call("eval", "eval.model=run", "eval.tasks=quiz.jsonl", f"eval.output={taken}").refused("is taken")
    call("find", "run", "--file", "val.txt", "--output", "val.txt").refused("among the inputs")
    call("compare", "run", "--output", "run/summary.json").refused("part of a run")
    assert contents(".") == before
