import json
import math
import shutil
from pathlib import Path

import pytest
from harness import Job, call, column, metrics, read, run, same_weights, stories, until, write_jsonl

from codsworth import connect
from codsworth.config.schema import EvalConfig
from codsworth.data.tokenizer import load_tokenizer
from codsworth.evaluation.items import Item
from codsworth.evaluation.scoring import Scorer
from codsworth.evaluation.tasks import TASKS, Task, load_tasks
from codsworth.model import storage
from codsworth.model.loss import ModelWithLoss


@pytest.fixture
def tasks():
    """Made-up items with the hub's fields. Some are cut, and some contexts end in a space."""
    texts, words = stories(7), ["a kite", "some bread", "it", "the door"]
    rows = {
        "hellaswag": [
            {
                "activity_label": "A",
                "ctx_a": f"[step] {t[: 5 * n]} [title] so",
                "ctx_b": "he" * (n % 2),
                "endings": words,
                "label": str(n % 4),
            }
            for n, t in enumerate(texts)
        ],
        "arc_easy": [
            {
                "question": t[: 3 * n],
                "choices": {"text": words[: 2 + n % 3], "label": list("ABCD")},
                "answerKey": "AB"[n % 2],
            }
            for n, t in enumerate(texts)
        ],
        "piqa": [{"goal": t[:n], "sol1": words[n % 4][:4], "sol2": "x", "label": n % 2} for n, t in enumerate(texts)],
        "lambada_openai": [{"text": t} for t in texts],
        "mine": [{"context": "Zoë hid", "choices": words, "answer": "it"}],
    }
    for name, items in rows.items():
        write_jsonl(f"tasks/{name}.jsonl", items)
    return ["eval.data_dir=tasks", f"eval.tasks=[{','.join(rows)}]"]


def scored(name, items):
    loaded = storage.load(str(name), False)
    with connect() as world:
        scorer = Scorer(loaded, ModelWithLoss(loaded.model, chunk=16), load_tokenizer(name), 100)
        return {name: [one["log_likelihoods"] for one in scorer.score(name, items[name], world)] for name in items}


@pytest.mark.slow
@pytest.mark.parametrize(
    ("model", "shots"), [("ours", 0), ("ours", 2), pytest.param("distilbert/distilgpt2", 1, marks=pytest.mark.slow)]
)
def test_lm_eval_agrees(finished, tasks, model, shots):
    import datasets
    import lm_eval
    from lm_eval.tasks import TaskManager

    name = str(finished / "checkpoints/latest") if model == "ours" else model
    load = datasets.load_dataset
    files = {}
    for task_name, task in TASKS.items():
        own = Path(f"tasks/{task_name}.jsonl")
        files[task.dataset] = dict.fromkeys(("train", "validation", "test"), str(own))
        if task.examples != task.split:  # in another order, and without one of the items
            examples = own.with_suffix(".train.jsonl")
            examples.write_text("".join(own.read_text().splitlines(keepends=True)[:0:-1]))
            files[task.dataset]["train"] = str(examples)
    folders = [Path(lm_eval.__file__).parent / "tasks" / folder for folder in ("hellaswag", "arc", "piqa", "lambada")]
    with pytest.MonkeyPatch.context() as patch:  # lm-eval's own task definitions, on the local files
        patch.setattr(
            datasets, "load_dataset", lambda path, *_, **__: load("json", data_files=files[path], cache_dir="cache")
        )
        manager = TaskManager(include_path=[str(folder) for folder in folders], include_defaults=False)
        theirs = lm_eval.simple_evaluate(
            "hf", {"pretrained": name}, list(TASKS), shots, device="cpu", bootstrap_iters=2, task_manager=manager
        )
    call("eval", f"eval.model={name}", "eval.data_dir=tasks", f"eval.shots={shots}", "eval.output=scores.json").ok()
    items = load_tasks(EvalConfig(tasks=tuple(TASKS), data_dir="tasks", shots=shots))
    ours, choices = read("scores.json"), scored(name, items)
    for task in TASKS:
        del ours[task]["items_hash"]  # It is no score.
        # Our model's context is too short to tell one prompt's beginning from another's.
        prompts = [items[task].prompt(index)[1][0] for index in range(7)]
        assert prompts == ["".join(one["arguments"][0]) for one in theirs["samples"][task]]
        expected = [float(response[0]) for sample in theirs["samples"][task] for response in sample["filtered_resps"]]
        assert [score for item in choices[task] for score in item] == pytest.approx(expected, abs=1e-3)
        for metric in ours[task].keys() - {"n", "shots"}:
            assert ours[task][metric] == pytest.approx(theirs["results"][task][f"{metric},none"], rel=1e-3)


def test_a_choice_longer_than_the_context_is_scored_in_full(finished):
    task = Task([Item("", ["ab" * 10, "ab" * 50], 0)], [[]])
    short, long = scored(finished / "checkpoints/latest", {"t": task})["t"][0]
    assert math.isfinite(long) and long < 4 * short < 0


def test_scores_are_the_same_on_any_ranks(finished, tasks):
    words = ["eval", f"eval.model={finished}/checkpoints/latest", *tasks]
    call(*words, "eval.output=0.json").ok()
    for number, (ranks, scheduler) in enumerate([(2, False), (3, False), (3, True)], 1):
        run([*words, f"eval.scheduler={scheduler}", f"eval.output={number}.json"], ranks).ok()
    assert read("0.json") == read("1.json") == read("2.json") == read("3.json")
    assert (read("0.json")["mine"]["n"], read("0.json")["piqa"]["n"]) == (1, 7)


def test_tasks_in_training_change_no_bit(small, tasks):
    recipe = [*small, "model.dropout=0.1"]
    run([*recipe, "run.dir=with", "eval.every=3", *tasks], ranks=2).ok()
    run([*recipe, "run.dir=without"], ranks=2).ok()
    assert [record["step"] for record in metrics("with") if "piqa/acc_norm" in record] == [3, 6, 8]
    assert same_weights("with", "without")


def test_bad_task_data_is_found_at_start_up(small, tasks):
    write_jsonl("tasks/mine.jsonl", [{"context": "a", "choices": ["b"], "answer": 1}])
    call(*small, "run.dir=run", *tasks).refused("mine.jsonl:1", "counted from 0")
    assert not metrics("run")


def test_validation_of_a_checkpoint_repeats_the_runs_own(finished):
    call("eval", f"eval.model={finished}/checkpoints/latest", "eval.output=val.json").ok()
    assert read("val.json")["val"]["val_bpb"] == pytest.approx(column(finished, "val_bpb")[-1], abs=1e-5)


def test_any_text_can_be_scored_with_one_store_for_all_checkpoints(finished):
    shutil.copytree(finished, "run", symlinks=True, ignore=shutil.ignore_patterns("code", "step_0000000[24]"))
    Path("other.txt").write_text("x" * 100)
    shown = call("eval", "eval.model=run", "data.val_source=other.txt", "eval.output=val.json").ok().output
    assert read("val.json")["val"]["n"] == 100 and len(list(Path("data").iterdir())) == 1
    assert "Scored 100 tokens, 100% of" in shown


def test_eval_says_how_much_it_scored_and_can_score_all(finished):
    Path("book.txt").write_text("the otter found a kite. " * 250)

    def evaluate(*overrides):
        return call("eval", f"eval.model={finished}/checkpoints/latest", "eval.output=val.json", *overrides).ok().output

    assert "the held-out part of book.txt. To score the whole text" in evaluate("data.source=book.txt")
    assert "2,000 tokens, 33.3% of the validation text (see eval.max_tokens)" in evaluate("data.val_source=book.txt")
    shown, scores = evaluate("data.val_source=book.txt", "eval.max_tokens=all"), read("val.json")["val"]
    assert (scores["n"], scores["coverage"]) == (6000, 1) and f"perplexity  {math.exp(scores['val_loss']):.4f}" in shown


def test_a_kept_score_is_not_used_for_other_text(finished):
    shutil.copytree(finished, "run", symlinks=True, ignore=shutil.ignore_patterns("code", "step_0000000[246]"))
    losses = []
    for text in ("x" * 100, "the otter found a kite. " * 4):
        Path("other.txt").write_text(text)
        call("eval", "eval.model=run", "data.val_source=other.txt", "eval.output=val.json").ok()
        losses.append(read("val.json")["val"]["val_loss"])
    assert losses[1] < losses[0] - 0.2


def test_a_checkpoint_that_is_deleted_before_it_is_read_is_skipped(finished, monkeypatch):
    shutil.copytree(finished, "run", symlinks=True, ignore=shutil.ignore_patterns("code", "step_0000000[24]"))
    load = storage.load

    def delete_and_load(name, *arguments):
        shutil.rmtree("run/checkpoints/step_00000006", ignore_errors=True)
        return load(str(Path(name).resolve()), *arguments)

    monkeypatch.setattr(storage, "load", delete_and_load)
    assert "Skipping run/checkpoints/step_00000006" in call("eval", "eval.model=run").ok().output
    assert [json.loads(line)["step"] for line in Path("run/evaluations.jsonl").read_text().splitlines()] == [8]


def test_a_transformers_model_is_scored_at_the_context_that_it_was_trained_on(small):
    import transformers

    shape = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
    transformers.LlamaConfig(**shape, vocab_size=320, max_position_embeddings=4096).save_pretrained("shape")
    call(*(one for one in small if not one.startswith("model.")), "model=stock", "model.name=shape", "run.dir=run").ok()

    def loss(*overrides):
        call("eval", "eval.model=run/checkpoints/latest", "eval.output=val.json", *overrides).ok()
        return pytest.approx(read("val.json")["val"]["val_loss"], abs=1e-5)

    assert loss() == column("run", "val_loss")[-1] != loss("train.seq_len=128")


def test_validation_samples_the_whole_split_and_weights_a_mixture_as_training_does(small):
    write_jsonl("easy.jsonl", [f"{n} " + "a" * 60 for n in range(150)])
    write_jsonl("hard.jsonl", stories(80))
    Path("both.jsonl").write_text(Path("easy.jsonl").read_text() + Path("hard.jsonl").read_text())
    write_jsonl("train.jsonl", [*(f"{n} " + "a" * 60 for n in range(150, 300)), *stories(160)[80:]])
    keys = ["data.source=train.jsonl", "data.val_source=both.jsonl", "data.tokenizer=bytes", "data.dir=both"]
    call(*small, *keys, "train.steps=20", "run.dir=run").ok()

    def loss(*overrides):
        call("eval", "eval.model=run/checkpoints/latest", "eval.max_tokens=1e6", "eval.output=v", *overrides).ok()
        return read("v")["val"]["val_loss"]

    easy, hard = loss("data.val_source=easy.jsonl"), loss("data.val_source=hard.jsonl")
    assert column("run", "val_loss")[-1] == pytest.approx(loss(), abs=0.05 * (hard - easy)) and hard > easy + 1
    entries = [f"{{source:{name}.jsonl,val_source:{name}.jsonl,weight:{w}}}" for name, w in (("easy", 1), ("hard", 9))]
    assert loss(f"data.mixture=[{','.join(entries)}]") == pytest.approx(0.1 * easy + 0.9 * hard, abs=1e-5)


def test_a_watcher_scores_each_checkpoint_once_and_ends_with_the_run(small, tasks):
    watch = ["eval", "eval.model=run", *tasks, "eval.watch=true"]
    watcher = Job(watch, ranks=2)
    call(*small, "run.dir=run", "train.stop_at=2").ok()
    until(lambda: "step_00000002" in watcher.output())
    call(*small, "run.dir=run", "checkpoint.every=1", "checkpoint.keep=1").ok()
    watcher.wait().ok()
    scored_once = Path("run/evaluations.jsonl").read_text()
    call(*watch).ok()
    assert Path("run/evaluations.jsonl").read_text() == scored_once and scored_once.count('"step": 8') == 1
    few_shot = call("eval", "eval.model=run", "eval.tasks=tasks/piqa.jsonl", "eval.shots=3").ok().output
    assert few_shot.count("lose their first examples") == 1
    assert {"piqa/acc", "piqa-3shot/acc"} <= set(call("compare", "run").ok().output.split())


def test_sampling_is_seeded_and_stays_within_the_tokenizer(finished):
    def sample(*options):
        return call("sample", finished, "Story", "--max-tokens=40", *options).ok().output

    assert sample("--seed=1") == sample("--seed=1") != sample("--seed=2")
    assert sample("--temperature=0") == sample("--top-p=0.0001", "--seed=5")
    assert sample("--temperature=100", "--top-p=1").startswith("Story")
    shutil.copytree(finished / "checkpoints/latest", "copy")
    Path("copy/model.safetensors").write_bytes(b"")
    call("sample", "copy").refused("damaged")
