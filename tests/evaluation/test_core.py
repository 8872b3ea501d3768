"""CORE on made-up items, against its rules written out plainly: one forward pass for each choice."""

import functools
import hashlib
import json
import random
import threading
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import pytest
import torch
from harness import call, column, metrics, read, run, stories, write_jsonl

from codsworth.evaluation import core
from codsworth.model import storage

END = 256
NUMBERS = ("log_likelihoods", "tokens")
FORMS = {
    "copa": "query",
    "arc_easy": "query",
    "winograd": "context_options",
    "jeopardy": "context",
    "bigbench_operators": "context",
}


def made_up(field, count=12, seed=0):
    draw = random.Random(seed)
    words = ["a", "a kite", "a map", "it", "x", "some bread", "é"]
    rows = []
    for text in stories(count, seed):
        text = text[-draw.randint(1, 20) :] + " " * draw.randint(0, 1)
        options = draw.choices(words, k=draw.randint(2, 4))  # Some come twice, and some begin another.
        gold = {"gold": draw.randrange(len(options))}
        if field == "query":
            rows.append({"query": text, "choices": options} | gold)
        elif field == "context_options":
            rows.append({field: [f"{text[:5]} {one}" for one in options], "continuation": "hid."} | gold)
        else:
            rows.append({"context": text, "continuation": draw.choice(["a", "the", "e"]), "category": "any"})
    return rows


def in_common(sequences):
    return next((n for n, ids in enumerate(zip(*sequences)) if len(set(ids)) > 1), min(map(len, sequences)))


def by_the_rules(model, context, rows, shots, delimiter):
    """By line: each choice's mean loss, and whether the item is right."""

    def texts(row):
        if "query" in row:
            return [row["query"] + delimiter + one for one in row["choices"]]
        if "context" in row:
            return [row["context"].strip() + delimiter + row["continuation"]]
        return [one + delimiter + row["continuation"] for one in row["context_options"]]

    numbered = list(enumerate(rows, 1))
    random.Random(1337).shuffle(numbered)
    found = {}
    for index, (line, row) in enumerate(numbered):
        drawn = random.Random(1234 + index).sample(numbered[:index] + numbered[index + 1 :], shots)
        solved = "".join(texts(one)[one.get("gold", 0)] + "\n\n" for _, one in drawn)
        sequences = [[END, *(solved + text).encode()] for text in texts(row)]
        if "query" in row:
            counts = [len(ids) - in_common(sequences) for ids in sequences]
        elif "context" in row:
            counts = [len(sequences[0]) - 1 - len((solved + row["context"].strip() + delimiter).strip().encode())]
        else:
            counts = [in_common([ids[:0:-1] for ids in sequences])] * len(sequences)
        losses = []
        for ids, count in zip(sequences, counts):
            ids = torch.tensor(ids[-context:])
            logits, targets = model(ids[None])[0, len(ids) - count - 1 : -1], ids[len(ids) - count :]
            losses.append(torch.nn.functional.cross_entropy(logits, targets).item())
        is_right = losses.index(min(losses)) == row["gold"] if "gold" in row else (logits.argmax(1) == targets).all()
        found[line] = losses, bool(is_right)
    return found


@pytest.fixture
def bundle():
    for index, (name, task) in enumerate(core.SUITE.items()):
        write_jsonl(f"bundle/{task.file}", made_up(FORMS.get(name[5:], "query"), 12, index))
    return "eval.data_dir=bundle"


@pytest.fixture
def pinned(bundle, monkeypatch):
    """The made-up files as the pinned ones, on a server."""
    for file in core.HASHES:
        content = Path("bundle", file).read_bytes()
        monkeypatch.setitem(core.HASHES, file, hashlib.sha1(f"blob {len(content)}\0".encode() + content).hexdigest())
    handler = functools.partial(SimpleHTTPRequestHandler, directory=Path("bundle").resolve())
    with ThreadingHTTPServer(("127.0.0.1", 0), handler) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        monkeypatch.setattr(core, "URL", f"http://127.0.0.1:{server.server_port}")
        monkeypatch.setattr(core, "HF_HOME", "home")
        yield server
        server.shutdown()


def lines(path):
    return [json.loads(line) for line in Path(path).read_text().splitlines()]


@pytest.mark.parametrize("context", [32, 512])
def test_every_form_follows_the_rules_item_for_item(small, bundle, context):
    call(*small, f"train.seq_len={context}", "train.global_batch=2", "run.dir=run").ok()
    names = ",".join(f"core/{label}" for label in FORMS)
    call("eval", "eval.model=run", bundle, f"eval.tasks={names}", "eval.items=items.jsonl", "eval.output=o.json").ok()
    model = storage.load("run/checkpoints/latest", False).model
    for label in FORMS:
        task = core.SUITE[f"core/{label}"]
        expected = by_the_rules(model, context, lines(f"bundle/{task.file}"), task.shots, task.delimiter)
        items = [item for item in lines("items.jsonl") if item["task"] == f"core/{label}"]
        for item, line in zip(items, range(1, 13), strict=True):
            means = [-total / count if count else float("nan") for total, count in zip(*map(item.get, NUMBERS))]
            assert means == pytest.approx(expected[line][0], abs=1e-4, nan_ok=True)
            assert (item["line"], item["acc"]) == (line, expected[line][1])
        assert read("o.json")[f"core/{label}"]["acc"] == sum(right for _, right in expected.values()) / 12


def test_a_file_of_llm_foundrys_is_read_as_it_is_whatever_its_name(finished, bundle):
    Path("piqa.jsonl").write_bytes(Path("bundle", core.SUITE["core/winograd"].file).read_bytes())
    keys = ["eval.tasks=core/winograd,piqa.jsonl", "eval.output=o.json", "eval.limit=7"]
    call("eval", f"eval.model={finished}/checkpoints/latest", bundle, *keys).ok()
    assert read("o.json")["piqa"] == read("o.json")["core/winograd"] and read("o.json")["piqa"]["n"] == 7


def test_scores_are_the_same_on_three_ranks_and_in_a_sharded_run(small, bundle):
    tasks = [bundle, "eval.tasks=core/arc_easy,core/winograd,core/jeopardy"]
    run([*small, *tasks, "train.shard=true", "run.dir=run", "eval.items=sharded.jsonl"], ranks=2).ok()
    for ranks in (1, 3):
        run(["eval", "eval.model=run", *tasks, f"eval.items={ranks}.jsonl"], ranks).ok()
    assert lines("1.jsonl") == lines("3.jsonl")
    for one, other in zip(lines("1.jsonl"), lines("sharded.jsonl"), strict=True):
        assert one["log_likelihoods"] == pytest.approx(other["log_likelihoods"], abs=1e-4)
    assert column("run", "core/winograd/n")[-1] == 12


def test_core_is_fetched_checked_and_given_under_both_baselines(small, pinned):
    call("fetch", "eval.tasks=core").ok()
    pinned.shutdown()
    pinned.server_close()
    call(*small, "eval.tasks=core", "run.dir=run").ok()
    last = metrics("run")[-1]
    differing = {
        "commonsense_qa": (20, 40.3),
        "agi_eval_lsat_ar": (20, 25),
        "bigbench_language_identification": (9.1, 25),
    }
    assert {name[5:]: (*task.baselines.values(),) for name, task in core.SUITE.items()}.items() >= differing.items()
    for score in ("score", "score_dclm"):
        chances = {name: task.baselines[score] / 100 for name, task in core.SUITE.items()}
        centered = [(last[f"{name}/acc"] - chance) / (1 - chance) for name, chance in chances.items()]
        assert len(centered) == 22 and last[f"core/{score}"] == pytest.approx(sum(centered) / 22)
    call("compare", "run", "--columns", "core/score*", "--output", "table.json").ok()
    assert read("table.json") == [{"run": "run"} | {name: last[name] for name in ("core/score", "core/score_dclm")}]

    Path("home/codsworth/core", core.SUITE["core/copa"].file).write_text("damaged")
    call("eval", "eval.model=run", "eval.tasks=core").refused("copa.jsonl", "codsworth fetch")


def test_part_of_the_items_is_never_shown_as_core(finished, bundle, pinned):
    def scores(*keys):
        words = ["eval", f"eval.model={finished}/checkpoints/latest", "eval.tasks=core", "eval.output=o.json"]
        return call(*words, *keys).ok().output, read("o.json")

    shown, scored = scores("eval.limit=2")
    assert "no CORE score" in shown and "core" not in scored and scored["core/squad"]["n"] == 2
    assert scores(bundle)[1]["core"]["n"] == 22 * 12
    write_jsonl(copa := Path("bundle", core.SUITE["core/copa"].file), made_up("query", 11))
    shown, scored = scores(bundle)
    assert "those of core/copa differ" in shown and "core" not in scored and scored["core/copa"]["n"] == 11

    Path("home/codsworth/core", core.SUITE["core/copa"].file).unlink()
    call("fetch", "eval.tasks=core").refused("another hash")
    copa.unlink()
    call("eval", f"eval.model={finished}", "eval.tasks=core", bundle).refused("core/copa needs the file")


def test_a_damaged_file_a_short_context_and_a_wrong_label_are_refused(small, finished):
    def attempt(*rows):
        write_jsonl("mine.jsonl", rows)
        return call("eval", f"eval.model={finished}/checkpoints/latest", "eval.tasks=mine.jsonl")

    schema, choice = made_up("context_options")[0], made_up("query")[0]
    attempt(schema, choice).refused("mine.jsonl:2", "context_options")
    attempt(choice | {"gold": 9}).refused("mine.jsonl:1", "counted from 0")
    attempt({"context": "a", "continuation": " "}).refused("empty")
    attempt({"context": "a" * 99, "continuation": "b" * 30}).ok()
    attempt({"context": "a", "continuation": "b" * 31}).refused("context of 33 tokens", "has 32")
    call(*small, "eval.tasks=mine.jsonl", "run.dir=run").refused("context of 33 tokens")
    assert not metrics("run")
    call("eval", f"eval.model={finished}", "eval.tasks=core/cop").refused("Did you mean core/copa?")


def test_results_replace_no_task_and_a_bad_place_for_them_is_refused_before_training(small, finished):
    write_jsonl("mine.jsonl", made_up("query"))
    before = Path("mine.jsonl").read_text()
    for place in ("mine.jsonl", ".", "mine.jsonl/items.jsonl"):
        call(*small, "eval.tasks=mine.jsonl", f"eval.items={place}", "run.dir=run").refused("Name a new one")
    assert not metrics("run") and Path("mine.jsonl").read_text() == before
    scoring = ["eval", f"eval.model={finished}/checkpoints/latest", "eval.tasks=mine.jsonl", "eval.items=new/o.jsonl"]
    call(*scoring, "eval.output=new/o.jsonl").refused("taken")
    call(*scoring).ok(), call(*scoring).ok()
