"""`codsworth compare` and `codsworth report`: runs, or two ladders, side by side."""

import difflib
import heapq
import itertools
from collections.abc import Sequence
from pathlib import Path

from loguru import logger

from codsworth import bucket
from codsworth.checkpoint import provenance
from codsworth.checkpoint.metrics import iter_metrics
from codsworth.checkpoint.run_dir import RunDir, check_output
from codsworth.config.keys import differing_keys, value
from codsworth.errors import UserError, some
from codsworth.ladder.ladder_dir import LadderDir
from codsworth.ladder.summary import compare_ladders
from codsworth.report.plot import draw
from codsworth.report.ranking import ranking
from codsworth.report.results import Result
from codsworth.report.score_files import ScoreFile
from codsworth.report.table_formats import as_plain, write_table

DIFF_LINES = 60


def report(runs: list[Path], output: Path, x: str = "step", y: Sequence[str] = (), labels: Sequence[str] = ()) -> None:
    draw(_find_runs(runs), output, x, y, labels)
    print(f"Wrote {output}.")


def compare(
    runs: list[Path],
    output: Path | None = None,
    metric: str | None = None,
    baseline: str | None = None,
    columns: Sequence[str] = (),
    labels: Sequence[str] = (),
) -> None:
    if len(runs) == 2 and all(LadderDir(path).exists() for path in runs):
        if metric or baseline or columns or labels:
            raise UserError("Two ladders are compared as they are, with the first as the baseline. Give only --output.")
        table, notes = compare_ladders(*map(LadderDir, runs))
    else:
        files = [path for path in runs if path.suffix.lower() == ".json" and path.is_file()]
        folders = [path for path in runs if path not in files]
        results = list(map(Result, _find_runs(folders)))
        table, notes = ranking([*results, *map(ScoreFile, files)], metric, baseline, columns, labels)
        notes += _differences(*results) if len(results) == 2 else []
    if output:
        check_output(output, runs)
        write_table(output, table)
        notes.append(f"Wrote {output}.")
    print(bucket.to_url("\n".join([as_plain(table), "", *notes]).rstrip()))


def _find_runs(paths: list[Path]) -> list[RunDir]:
    """The folder of a sweep or a ladder stands for its runs, and `runs/*` may match other things too."""
    runs = []
    others = []
    for path in paths:
        nearby = sorted([path, *path.glob("[!.]*"), *path.glob("[!.]*/[!.]*")])  # A sweep may lie in a run's folder.
        runs += (inside := [RunDir.existing(found) for found in nearby if RunDir(found).exists()])
        if not inside:
            others.append(str(path))
    if missing := [path for path in paths if not (runs and path.exists())]:
        raise UserError(
            f"{missing[0]} is not a run folder, and holds none. Check the path, or wait for a run to begin."
        )
    if others:
        logger.warning(f"Leaving out what holds no run: {some(others)}.")
    return list({run.path.resolve(): run for run in runs}.values())


def _differences(one: Result, other: Result) -> list[str]:
    keys = differing_keys([one.config, other.config])
    lines = [f"From {one.run.path} to {other.run.path}:"]

    def facts(result: Result) -> list[dict]:
        record = result.run.provenance()
        recipe = {key: value(result.config, key) for key in keys}
        return [recipe, {"fingerprint": record["data"]["fingerprint"][:12]}, record["versions"], record["hardware"]]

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
