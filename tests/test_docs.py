"""The manual's `sh` and `python` blocks run as written. Those that need a cluster or the hub are marked `console`."""

import math
import os
import re
import shutil
import sys
from pathlib import Path

import pytest
from harness import ROOT, call, dirty_corpus, edited_copy, edited_source, metrics, read, spawn, stories
from safetensors.torch import load_file

PAGES = [ROOT / "README.md", ROOT / "CHANGELOG.md", *sorted((ROOT / "docs").glob("*.md"))]


def blocks(page, language):
    return "\n".join(re.findall(rf"^```{language}\n(.*?)^```", page.read_text(), re.DOTALL | re.MULTILINE))


def edits_in(page):
    edits = []
    for hunk in blocks(page, "diff").split("--- ")[1:]:
        file, *lines = hunk.strip("\n").splitlines()
        old, new = ("".join(f"{line[1:]}\n" for line in lines if line[0] in kept) for kept in (" -", " +"))
        whole = (ROOT / "codsworth" / file).read_text()
        edits.append((file, old, new) if old else (file, whole, whole + new))
    return edits


@pytest.mark.slow
@pytest.mark.parametrize("page", [p for p in PAGES if blocks(p, "sh") or blocks(p, "python")], ids=lambda p: p.name)
def test_the_examples_run(page):
    shutil.copy(ROOT / "train.py", ".")
    Path("corpus").mkdir()
    Path("corpus/stories.txt").write_text("\n".join(stories(2000)))
    Path("held-out.txt").write_text("\n".join(stories(10, seed=1)))
    environment = {"PATH": f"{Path(sys.executable).parent}:{os.environ['PATH']}", "OMP_NUM_THREADS": "1"}
    if page.name == "ablation.md":
        environment["PYTHONPATH"] = str(edited_source(*edits_in(page)))
    spawn("bash", "-euxc", blocks(page, "sh"), env=environment).ok()
    spawn(sys.executable, "-c", blocks(page, "python"), env=environment).ok()
    if page.name == "contamination.md":
        assert [entry["line"] for entry in read("leaked.json")] == list(range(1, 11))
        assert read("scores.json")["quiz"]["seen"] == 10 and "clean_acc" in read("scores.json")["quiz"]
        seen = {row["run"]: row["quiz/seen"] for row in read("table.json")}
        assert seen == {"runs/all": 10, "runs/without": 0, "runs/placebo": 10}
    if page.name == "ablation.md":
        rows = {line.split(" & ")[0]: line for line in Path("gate.tex").read_text().splitlines()}
        assert rows["Model"].startswith("Model & Bits per byte") and re.match(r"GPT-2 & \$0\.", rows["GPT-2"])
        assert "\\pm" in rows["SwiGLU"] and re.search("better|worse|undecided", rows["ReGLU"])
        assert Path("gate.pdf").read_bytes().startswith(b"%PDF")


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    for target, anchor in re.findall(r"\]\((?!https:)([^)#]+)#?([^)]*)\)", page.read_text()):
        assert (page.parent / target).exists()
        assert not anchor or f"# {anchor.replace('-', ' ')}\n" in (page.parent / target).read_text().lower().replace(
            "`", ""
        )


def test_the_manuals_edits_to_the_code_work(small):
    edits = edits_in(ROOT / "docs/extending.md")
    keys = ["model.gate=true", "model.z_loss=0.01", "schedule.name=sqrt", "optim.name=sgd", "optim.lr=0.3"]
    edited_copy(*edits)(*small, *keys, "run.dir=run").ok()
    first, *_, last = metrics("run")
    assert first["extra_loss"] > 0.01 * math.log(320) ** 2 and last["loss"] < first["loss"]
    assert last["lr"] == pytest.approx(0.3 * (1 - (8 / 9) ** 0.5))
    assert "model.layers.0.self_attn.gate.weight/momentum_buffer" in load_file(
        "run/checkpoints/latest/optimizer.safetensors"
    )


@pytest.mark.slow
def test_datatrove_cleans_a_corpus_for_prepare():
    dirty_corpus()
    spawn(sys.executable, ROOT / "examples/clean_corpus.py", "raw", "cleaned").ok()
    call("prepare", "data.source=cleaned/clean", "data.tokenizer=bytes", "data.dir=store").ok()
    assert sum(split["documents"] for split in read("store/store.json")["splits"].values()) == 40
