"""The manual's `sh` and `python` blocks run as written. Those that need a cluster or the hub are marked `console`."""

import os
import re
import shutil
import sys
from pathlib import Path

import pytest
from harness import ROOT, spawn, stories

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]


def blocks(page, language):
    return "\n".join(re.findall(rf"^```{language}\n(.*?)^```", page.read_text(), re.DOTALL | re.MULTILINE))


@pytest.mark.slow
@pytest.mark.parametrize("page", [p for p in PAGES if blocks(p, "sh") or blocks(p, "python")], ids=lambda p: p.name)
def test_the_examples_run(page):
    shutil.copy(ROOT / "train.py", ".")
    Path("corpus").mkdir()
    Path("corpus/stories.txt").write_text("\n".join(stories(2000)))
    environment = {"PATH": f"{Path(sys.executable).parent}:{os.environ['PATH']}", "OMP_NUM_THREADS": "1"}
    spawn("bash", "-euxc", blocks(page, "sh"), env=environment).ok()
    spawn(sys.executable, "-c", blocks(page, "python"), env=environment).ok()


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    for target, anchor in re.findall(r"\]\((?!https:)([^)#]+)#?([^)]*)\)", page.read_text()):
        assert (page.parent / target).exists()
        assert not anchor or f"# {anchor.replace('-', ' ')}\n" in (page.parent / target).read_text().lower().replace(
            "`", ""
        )
