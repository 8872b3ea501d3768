import json
import shutil
from collections import Counter
from pathlib import Path

import numpy as np
import pytest
import yaml
from harness import call, metrics, read, write_jsonl
from scipy import stats

from codsworth.report.significance import contrast


def simulated(gain, seeds, shared_luck, other_seeds, trials=1000):
    draw = np.random.default_rng(0)
    for _ in range(trials):
        luck = shared_luck**0.5 * draw.normal(size=20)
        one, other = luck + (1 - shared_luck) ** 0.5 * draw.normal(size=(2, 20))
        yield contrast({seed: one[seed] for seed in range(seeds)}, {seed: other[seed] - gain for seed in other_seeds})


@pytest.mark.parametrize("shared_luck", [0, 0.8])
@pytest.mark.parametrize(("seeds", "others"), [(2, range(2)), (5, range(5)), (5, range(5, 10)), (3, range(2, 8))])
def test_mere_noise_gets_a_verdict_about_one_time_in_twenty(seeds, others, shared_luck):
    assert np.mean([one.is_decided for one in simulated(0, seeds, shared_luck, others)]) < 0.065


@pytest.mark.parametrize(
    ("others", "shared_luck", "least"), [(range(5), 0, 0.6), (range(5), 0.8, 0.99), (range(5, 10), 0, 0.7)]
)
def test_a_gain_of_two_deviations_is_usually_found_with_five_seeds(others, shared_luck, least):
    assert np.mean([one.is_decided and one.high < 0 for one in simulated(2, 5, shared_luck, others)]) > least


def test_the_intervals_are_scipys():
    one, other = [1.0, 1.3, 0.9, 1.2], [1.1, 1.5, 0.9, 1.7]
    paired = contrast(dict(enumerate(one)), dict(enumerate(other)))
    assert paired[1:4] == pytest.approx((*stats.ttest_rel(other, one).confidence_interval(), 4))
    apart = contrast(dict(enumerate(one)), dict(enumerate(other[:3], 4)))
    assert apart[1:4] == pytest.approx((*stats.ttest_ind(other[:3], one, equal_var=False).confidence_interval(), 0))


def test_the_advised_seeds_would_probably_settle_it():
    found = contrast(dict.fromkeys(range(3), 0.0), {0: 0.0, 1: -1.0, 2: -2.0})  # a gain of one deviation
    settled = [one.is_decided for one in simulated(2**0.5, 3 + found.more_seeds, 0, range(3 + found.more_seeds))]
    assert not found.is_decided and 0.75 < np.mean(settled) < 0.9


def test_accuracies_that_agree_by_chance_decide_nothing():
    assert not contrast({0: 0.5, 1: 0.52}, {0: 0.51, 1: 0.53}, resolution=0.01).is_decided


@pytest.fixture
def copy(finished):
    """A copy of a run, with another seed, learning rate and last scores."""

    def make(name, seed=0, lr="auto", steps=8, **scores):
        shutil.copytree(finished, folder := Path("runs", name), ignore=shutil.ignore_patterns("code", "checkpoints"))
        config = yaml.safe_load((folder / "config.yaml").read_text())
        config["seed"], config["optim"]["lr"], config["train"]["steps"] = seed, lr, steps
        (folder / "config.yaml").write_text(yaml.safe_dump(config))
        records = [record | {"loss": record["tokens"] ** -0.1} for record in metrics(folder)]
        write_jsonl(folder / "metrics.jsonl", [*records[:-1], records[-1] | scores])

    return make


def table(*arguments):
    shown = call("compare", *arguments, "--output", "table.json").ok().output
    return {row["run"]: row for row in read("table.json")}, shown


def test_each_other_row_gets_a_verdict(copy):
    for seed, luck in enumerate([0, 0.3, -0.2]):
        for name, lr, change in (("base", "auto", 0), ("good", 0.01, -0.1), ("bad", 0.02, 0.1), ("same", 0.03, 0)):
            bpb = 2 + luck + change + (name != "base") * [0.004, -0.004, 0.006][seed]
            copy(f"{name}{seed}", seed, lr, val_bpb=bpb, **{"quiz/acc": 1 - bpb / 4, "quiz/n": 1000})
    copy("alone", lr=0.04, val_bpb=1.0)
    copy("unfinished", lr=0.05, steps=16)
    rows, shown = table("runs", "--baseline", "optim.lr=auto")
    verdicts = {name[5:]: row["verdict"] for name, row in rows.items()}
    assert Counter(verdicts.values()) == {"undecided": 3, "better": 1, "worse": 1, None: 1}
    assert (verdicts["good0"], verdicts["bad0"]) == ("better", "worse")
    good, same, alone = rows["runs/good0"], rows["runs/same0"], rows["runs/alone"]
    assert good["low"] < good["difference"] == pytest.approx(-0.098) and good["high"] < 0 and good["pairs"] == 3
    assert good["worth_tokens"] == pytest.approx(good["tokens"] * ((1 - 0.098 / (6.1 / 3)) ** -10 - 1))
    assert same["low"] < 0 < same["high"] and same["more_seeds"] > 10 and alone["low"] is None
    assert "One seed shows no noise" in shown and "runs/unfinished cannot be compared" in shown

    by_accuracy, _ = table("runs", "--baseline", "runs/base1", "--metric", "quiz/acc")
    assert next(iter(by_accuracy)) == "runs/good0" and by_accuracy["runs/good0"]["verdict"] == "better"
    assert table("runs", "--baseline", "optim.lr=1e-2")[0]["runs/base0"]["verdict"] == "worse"


def test_what_cannot_be_compared_is_refused(copy):
    copy("a", **{"quiz/acc": 0.5, "quiz/n": 100})
    copy("b", lr=0.01, val_text="other", **{"quiz/acc": 0.9, "quiz/n": 10})
    copy("c", lr=0.02, loss=None, val_bpb=None)
    Path("runs/c/summary.json").unlink()
    call("compare", "runs/a", "runs/b", "--baseline", "runs/a").refused("different text")
    call("compare", "runs/a", "runs/b", "--baseline", "runs/a", "--metric", "quiz/acc").refused("or items")
    copy("d", lr=0.03, val_loss=9.0)
    call("compare", "runs/a", "runs/d", "--baseline", "runs/a", "--metric", "val_loss").refused("different tokenizers")
    call("compare", "runs", "--baseline", "~nobody-here").refused("none of these runs")
    call("compare", "runs/a", "runs/c", "--baseline", "runs/a").refused("diverged")
    call("compare", "runs/a", "--baseline", "runs/a").refused("no row but the baseline")
    call("compare", "runs", "--baseline", "optim.lr=7").refused("none of these runs")
    call("compare", "runs", "--baseline", "model.layers=2").refused("must name one row")
    call("compare", "runs", "--metric", "val_bbp").refused("Did you mean val_bpb?")
    call("compare", "runs", "--columns", "nothing").refused("names no column")
    call("compare", "runs", "--label", "optim.lr=7=Seven").refused("names no run")


def test_a_row_of_seeds_says_what_only_some_have_and_takes_the_label_of_any(copy):
    copy("a0", **{"val_qa/acc": 0.5, "val_qa/n": 100})
    copy("a1", seed=1)
    copy("b", lr=0.01, **{"val_qa/acc": 0.6, "val_qa/n": 100})
    text = metrics("runs/a0")[-1]["val_text"]
    scored_later = {"step": 3, "scores": {"val": {"val_loss": 1, "val_bpb": 1, "val_text": text}}}
    write_jsonl("runs/a0/evaluations.jsonl", [scored_later])
    rows, shown = table("runs", "--label", "val_bpb=BPB (n=2)")
    assert "Only some seeds of runs/a0 have val_qa/acc" in shown and "@" not in shown and rows["runs/b"]["BPB (n=2)"]
    assert table("runs/a0", "runs/b", "--baseline", "runs/a0", "--metric", "val_qa/acc")[0]["runs/b"]["difference"] > 0
    call("report", "runs", "--label", "runs/a1=Control", "--output", "figure.svg").ok()
    assert "Control" in Path("figure.svg").read_text()


def test_files_of_scores_join_the_table_and_labels_fit_it_for_a_paper(copy):
    copy("a", lr=0.01, **{"piqa/acc": 0.5, "piqa/n": 100})
    Path("gpt2.json").write_text(json.dumps({"piqa": {"n": 100, "acc": 0.625, "acc_stderr": 0.01}}))
    theirs = {"piqa": {"alias": "piqa", "acc,none": 0.75, "acc_stderr,none": "N/A"}, "mmlu": {"acc,none": 0.25}}
    about = {"versions": {}, "n-shot": {"piqa": 0, "mmlu": 5}, "n-samples": {"piqa": {"effective": 100}}}
    Path("results_1.json").write_text(json.dumps({"results": theirs} | about))
    labels = ["optim.lr=0.01=Ours (lr=0.01)", "gpt2.json=GPT-2", "results_1.json=Other", "piqa/acc=PIQA"]
    labels = [f"--label={label}" for label in labels]
    files = ["runs", "gpt2.json", "results_1.json"]
    call("compare", *files, "--metric=piqa/acc", "--columns", "*/acc", *labels, "--output", "t.tex").ok()
    assert Path("t.tex").read_text().splitlines()[2:7] == [
        r"run & PIQA & mmlu-5shot/acc \\",
        r"\hline",
        r"Other & $0.7500$ & $0.2500$ \\",
        r"GPT-2 & $0.6250$ & -- \\",
        r"Ours (lr=0.01) & $0.5000$ & -- \\",
    ]
    call("report", "runs", labels[0], labels[3], "--output", "figure.svg").ok()
    assert all(text in Path("figure.svg").read_text() for text in ("Ours (lr=0.01)", "PIQA"))

    call("compare", *files, "--output", "gpt2.json").refused("among the inputs")
    for content in ("[1]", "{", "{}", '{"a": {"b": 1}}', '{"versions": 1}'):
        Path("other.json").write_text(content)
        call("compare", "other.json").refused("other.json holds no scores")


def test_as_many_other_items_get_no_verdict_and_a_run_counts_once(copy, finished):
    copy("a")
    copy("b", lr=0.01)
    for name in "ab":
        write_jsonl("quiz.jsonl", [{"context": name, "choices": ["x", "y"], "answer": 0}])
        call(
            "eval", f"eval.model={finished}/checkpoints/latest", "eval.tasks=quiz.jsonl", f"eval.output={name}.json"
        ).ok()
    call("compare", "a.json", "b.json", "--baseline", "a.json", "--metric", "quiz/acc").refused("or items")
    assert list(table("runs", "runs/a", "--baseline", "optim.lr=auto")[0]) == ["runs/a", "runs/b"]
