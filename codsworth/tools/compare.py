"""`codsworth compare` and `codsworth report`: runs, or two ladders, side by side."""

import difflib
import math
from collections.abc import Iterable, Iterator
from pathlib import Path

from loguru import logger

from codsworth.checkpoint import provenance
from codsworth.checkpoint.metrics import METRICS, Record, iter_metrics
from codsworth.checkpoint.run_dir import RunDir
from codsworth.config.recipe import differing_keys, value
from codsworth.config.schema import Config
from codsworth.config.validation import corpora
from codsworth.errors import UserError
from codsworth.report import tables
from codsworth.report.report import draw
from codsworth.report.results import Result, differing_settings, pool_seeds, read_result
from codsworth.report.tables import Column, mean_of
from codsworth.tools.ladder.contrast import contrast
from codsworth.tools.ladder.folder import LadderFolder

DIFF_LINES = 60
TOTALS = {"parameters": ",.0f", "tokens": ",.0f", "flops": ".2e", "hours": ".3g"}  # with how each is shown


def report(runs: list[Path], output: Path, x: str = "step", y: list[str] | None = None) -> None:
    draw(_find_runs(runs), output, x, [name for names in y or () for name in names.split(",")])
    print(f"Wrote {output}.")


def compare(runs: list[Path], output: Path | None = None) -> None:
    write = tables.writer_for(output) if output else None
    ladders = [LadderFolder(path) for path in runs]
    if len(ladders) == 2 and all(ladder.exists() for ladder in ladders):
        columns, lines = contrast(*ladders)
    else:
        folders = _find_runs(runs)
        columns, lines = _ranking(folders), _contrast(*folders) if len(folders) == 2 else []
    print(tables.as_plain(columns))
    if lines:
        print("\n" + "\n".join(lines))
    if write:
        write(columns)
        print(f"\nWrote {output}.")


def _find_runs(paths: list[Path]) -> list[RunDir]:
    """The folder of a sweep or a ladder stands for its runs, and what else `runs/*` matches is passed over."""
    runs = []
    for path in paths:
        nearby = sorted([path, *path.glob("[!.]*"), *path.glob("[!.]*/[!.]*")])  # A sweep may lie in a run's folder.
        runs += [RunDir.existing(found) for found in nearby if RunDir(found).exists()]
    if missing := [path for path in paths if not path.exists()] or ([] if runs else paths):
        raise UserError(
            f"{missing[0]} is not a run folder, and holds none. Check the path, or wait for a run to begin."
        )
    return runs


def first_difference(one: Iterable[Record], other: Iterable[Record], name: str) -> int | None:
    """The first step that both histories have, and at which they differ in `name`."""
    return _first_differences(one, other, [name]).get(name)


def _first_differences(one: Iterable[Record], other: Iterable[Record], names: list[str]) -> dict[str, int]:
    """For several names in one pass, since reading is most of the work."""
    found: dict[str, int] = {}
    for ours, theirs in _at_shared_steps(one, other):
        found |= {name: ours["step"] for name in names if name not in found and ours.get(name) != theirs.get(name)}
        if len(found) == len(names):
            break
    return found


def _at_shared_steps(one: Iterable[Record], other: Iterable[Record]) -> Iterator[tuple[Record, Record]]:
    """Both are in the order of their steps, so one record of each is in memory at a time."""
    others = iter(other)
    theirs = next(others, None)
    for ours in one:
        while theirs and theirs["step"] < ours["step"]:
            theirs = next(others, None)
        if theirs and theirs["step"] == ours["step"]:
            yield ours, theirs


def _ranking(runs: list[RunDir]) -> list[Column]:
    """Runs that differ only in their seed share a row, under the first one's name."""
    configs, results = [run.config() for run in runs], [read_result(run) for run in runs]
    _warn_of_other_text(runs, configs)
    settings = differing_settings(runs, configs)
    groups = pool_seeds([(repr(one), result.scored_at) for one, result in zip(settings, results)], configs)
    groups.sort(key=lambda group: _rank([results[index] for index in group]))
    firsts = [group[0] for group in groups]

    def means(found: list[dict[str, float | None]], form: str, varies: bool = True) -> list[Column]:
        return [
            (name, [mean_of((found[index].get(name) for index in group), form, varies) for group in groups])
            for name in dict.fromkeys(name for one in found for name in one)
        ]

    columns: list[Column] = [("run", [str(runs[index].path) for index in firsts])]
    if any(config.run.tag for config in configs):
        tags = [dict.fromkeys(filter(None, (configs[index].run.tag for index in group))) for group in groups]
        columns.append(("tag", [" ".join(found) for found in tags]))
    columns += [(key, [settings[index][key] for index in firsts]) for key in settings[0]]
    columns.append(("step", [results[index].scored_at for index in firsts]))
    if any(result.scored_at != value(config, "train.steps") for result, config in zip(results, configs)):
        columns.append(("of", [value(configs[index], "train.steps") for index in firsts]))
    columns.append(("seeds", list(map(len, groups))))
    if any(diverged := [sum(runs[index].has_diverged() for index in group) for group in groups]):
        columns.append(("diverged", diverged))
    totals = [result.totals() for result in results]
    for name, form in TOTALS.items():
        columns += means([{name: one[name]} for one in totals], form, varies=False)
    columns += means([result.scores for result in results], ".4f")
    columns += means([result.counts for result in results], ",.0f", varies=False)
    return columns + means([result.custom for result in results], ".6g")


def _warn_of_other_text(runs: list[RunDir], configs: list[Config]) -> None:
    texts = [
        [(data.val_source or data.source or data.dir, weight) for data, weight in corpora(config.data)]
        for config in configs
    ]
    stores = [run.provenance()["data"]["fingerprint"] for run in runs]  # One store may have several paths.
    if others := [run for run, text, store in zip(runs, texts, stores) if text != texts[0] and store != stores[0]]:
        logger.warning(
            f"{runs[0].path} and {others[0].path} name different validation text, so their val scores may not compare. "
            "To score each on one text: codsworth eval eval.model=RUN data.source=TEXT."
        )


def _rank(group: list[Result]) -> float:
    """By bits per byte, which unlike the loss compares across tokenizers."""
    mean = mean_of((result.scores.get("val_bpb") for result in group), "").mean
    return math.inf if mean is None else mean


def _contrast(one: RunDir, other: RunDir) -> list[str]:
    records = one.provenance(), other.provenance()
    configs = one.config(), other.config()
    lines = [f"From {one.path} to {other.path}:"]
    for title, pair in {
        "Recipe": [{key: value(config, key) for key in differing_keys(configs)} for config in configs],
        "Data": [{"fingerprint": record["data"]["fingerprint"][:12]} for record in records],
        "Packages": [record["versions"] for record in records],
        "Hardware": [record["hardware"] for record in records],
    }.items():
        lines.append(f"{title}: {'; '.join(provenance.differences(*pair)) or 'the same'}")
    parted = _first_differences(iter_metrics(one / METRICS), iter_metrics(other / METRICS), ["batch_hash", "loss"])
    for title, name in (("Batches", "batch_hash"), ("Losses", "loss")):
        step = parted.get(name)
        lines.append(f"{title}: {f'first differ at step {step}' if step else 'the same at every shared step'}")
    sources = [provenance.source_files(run / "code/codsworth") for run in (one, other)]
    changed = provenance.changed_source(one, sources[1])

    def text(side: int, name: str) -> list[str]:
        return sources[side].get(name, b"").decode(errors="replace").splitlines()

    diff = [
        line
        for name in changed
        for line in difflib.unified_diff(text(0, name), text(1, name), name, name, n=1, lineterm="")
    ]
    rest = [f"... and {len(diff) - DIFF_LINES} more lines"] if len(diff) > DIFF_LINES else []
    return [*lines, f"Code: {', '.join(changed) or 'the same'}", *diff[:DIFF_LINES], *rest]
