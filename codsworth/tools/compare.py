"""`codsworth compare` and `codsworth report`: runs, or two ladders, side by side."""

import difflib
import heapq
import itertools
import math
from pathlib import Path

from loguru import logger

from codsworth.checkpoint import provenance
from codsworth.checkpoint.metrics import iter_metrics
from codsworth.checkpoint.run_dir import RunDir
from codsworth.config.keys import differing_keys, value
from codsworth.errors import UserError, some
from codsworth.ladder.ladder_dir import LadderDir
from codsworth.ladder.summary import compare_ladders
from codsworth.report.plot import draw
from codsworth.report.results import Result, group_seeds
from codsworth.report.table_formats import Column, Mean, as_plain, write_table

DIFF_LINES = 60
# How people see the totals, and the metrics of each kind.
SPECS = {"parameters": ",.0f", "tokens": ",.0f", "flops": ".2e", "hours": ".3g"}
KIND_SPECS = {"score": ".4f", "count": ",.0f", "custom": ".6g"}


def report(runs: list[Path], output: Path, x: str = "step", y: list[str] | None = None) -> None:
    draw(_find_runs(runs), output, x, [name for names in y or () for name in names.split(",")])
    print(f"Wrote {output}.")


def compare(runs: list[Path], output: Path | None = None) -> None:
    if len(runs) == 2 and all(LadderDir(path).exists() for path in runs):
        columns, notes = compare_ladders(*map(LadderDir, runs))
    else:
        results = list(map(Result, _find_runs(runs)))
        columns, notes = _ranking(results)
        notes += _differences(*results) if len(results) == 2 else []
    if output:
        write_table(output, columns)
        notes.append(f"Wrote {output}.")
    print("\n".join([as_plain(columns), "", *notes]).rstrip())


def _find_runs(paths: list[Path]) -> list[RunDir]:
    """The folder of a sweep or a ladder stands for its runs, and `runs/*` may match other things too."""
    runs = []
    others = []
    for path in paths:
        nearby = sorted([path, *path.glob("[!.]*"), *path.glob("[!.]*/[!.]*")])  # A sweep may lie in a run's folder.
        runs += (inside := [RunDir.existing(found) for found in nearby if RunDir(found).exists()])
        if path.suffix in (".json", ".jsonl") and path.is_file():
            raise UserError(
                f"{path} is no run. Name run folders, in which `codsworth eval eval.model=RUN` keeps scores."
            )
        if not inside:
            others.append(str(path))
    if missing := [path for path in paths if not (runs and path.exists())]:
        raise UserError(
            f"{missing[0]} is not a run folder, and holds none. Check the path, or wait for a run to begin."
        )
    if others:
        logger.warning(f"Leaving out what holds no run: {some(others)}.")
    return runs


def _ranking(results: list[Result]) -> tuple[list[Column], list[str]]:
    """A table and its notes. Runs that differ only in their seed share a row, under the first one's name."""
    groups = group_seeds(results, lambda result: result.scored_at)
    # By bits per byte, which unlike the loss compares across tokenizers.
    score = "val_bpb"
    notes = []
    if "val_text" in groups[0][0]:
        common = (name for name in results[0].latest if all(name in result.latest for result in results))
        score = next((name for name in common if name.startswith("val_bpb/@")), score)
        notes.append(
            "Each val_text is another text or sample, and is ranked apart. To rank all on one, score each run with "
            "`codsworth eval eval.model=RUN data.val_source=TEXT eval.max_tokens=all`."
            if score == "val_bpb"
            else f"Ranked by {score}, since each val_text is another text or sample."
        )
    texts = list(dict.fromkeys(settings.get("val_text") for settings, _ in groups))
    groups.sort(key=lambda group: Mean((result.latest.get(score) for result in group[1]), "").mean or math.inf)
    if score == "val_bpb":
        groups.sort(key=lambda group: texts.index(group[0].get("val_text")))
    settings, rows = zip(*groups)

    columns: list[Column] = [["run", *(str(row[0].run.path) for row in rows)]]
    if any(tags := [" ".join({result.config.run.tag: 0 for result in row if result.config.run.tag}) for row in rows]):
        columns.append(["tag", *tags])
    columns += [[key, *(one[key] for one in settings)] for key in settings[0]]
    scored_at = [row[0].scored_at for row in rows]
    lengths = [row[0].config.train.steps for row in rows]
    columns.append(["step", *scored_at])
    if scored_at != lengths:
        columns.append(["of", *lengths])
    columns.append(["seeds", *map(len, rows)])
    if any(diverged := [sum(result.run.has_diverged() for result in row) for row in rows]):
        columns.append(["diverged", *diverged])
    totals = {result: result.totals() for result in results}
    for name, spec in SPECS.items():
        columns.append([name, *(Mean((totals[result][name] for result in row), spec, with_std=False) for row in rows)])
    for kind, spec in KIND_SPECS.items():
        metrics = {result: result.metrics(kind) for result in results}
        for name in dict.fromkeys(itertools.chain(*metrics.values())):
            means = [Mean((metrics[result].get(name) for result in row), spec, kind != "count") for row in rows]
            columns.append([name, *means])
    return columns, notes


def _fingerprint(result: Result) -> str:
    return result.run.provenance()["data"]["fingerprint"][:12]


def _differences(one: Result, other: Result) -> list[str]:
    keys = differing_keys([one.config, other.config])
    lines = [f"From {one.run.path} to {other.run.path}:"]

    def facts(result: Result) -> list[dict]:
        record = result.run.provenance()
        recipe = {key: value(result.config, key) for key in keys}
        return [recipe, {"fingerprint": _fingerprint(result)}, record["versions"], record["hardware"]]

    for title, *pair in zip(("Recipe", "Data", "Packages", "Hardware"), facts(one), facts(other)):
        lines.append(f"{title}: {'; '.join(provenance.differences(*pair)) or 'the same'}")
    steps = first_differences(one.run, other.run)
    for title, name in (("Batches", "batch_hash"), ("Losses", "loss")):
        step = steps.get(name)
        lines.append(f"{title}: {f'first differ at step {step}' if step else 'the same at every shared step'}")

    sources = [provenance.source_files(result.run / "code") for result in (one, other)]
    changed = provenance.changed_source(one.run, sources[1])
    diff: list[str] = []
    for name in changed:
        old, new = (files.get(name, b"").decode(errors="replace").splitlines() for files in sources)
        diff += difflib.unified_diff(old, new, name, name, n=1, lineterm="")
    if len(diff) > DIFF_LINES:
        diff[DIFF_LINES:] = [f"... and {len(diff) - DIFF_LINES} more lines"]
    said = [some(changed, 8)] if changed else []
    for result in (one, other):
        if later := sorted({name for launch in result.later_code() for name in launch["changed_source"]}):
            said.append(f"{result.run.path} was resumed with changes to {some(later, 8)}")
    return [*lines, f"Code: {'; '.join(said) or 'the same'}", *diff]


def first_differences(one: RunDir, other: RunDir) -> dict[str, int]:
    """Earliest first: for the batches, losses and gradient norms that differ, the first shared step where they do."""
    steps: dict[str, int] = {}
    records = heapq.merge(iter_metrics(one.metrics), iter_metrics(other.metrics), key=lambda record: record["step"])
    for ours, theirs in itertools.pairwise(records):
        if ours["step"] == theirs["step"]:
            for name in ("batch_hash", "loss", "grad_norm"):
                if ours.get(name) != theirs.get(name):
                    steps.setdefault(name, ours["step"])
    return steps
