"""`codsworth compare` and `codsworth report`: runs side by side."""

import difflib
import math
import statistics
from collections import Counter, defaultdict
from pathlib import Path
from typing import Any

from codsworth.config.recipe import differing_keys, value
from codsworth.errors import UserError
from codsworth.files import digest
from codsworth.run import provenance
from codsworth.run.console import table
from codsworth.run.folder import RunFolder
from codsworth.run.metrics import is_score, read_history
from codsworth.run.report import draw

DIFF_LINES = 60


def report(runs: list[Path], output: Path) -> None:
    draw(_find_runs(runs), output)
    print(f"Wrote {output}.")


def compare(runs: list[Path]) -> None:
    folders = _find_runs(runs)
    print(_ranking(folders))
    if len(folders) == 2:
        print("\n" + "\n".join(_contrast(*folders)))


def _find_runs(paths: list[Path]) -> list[RunFolder]:
    """A sweep's folder stands for its runs, and what else `runs/*` matches is passed over."""
    runs = []
    for path in paths:
        nearby = [path] if RunFolder(path).exists() else sorted([*path.glob("[!.]*"), *path.glob("[!.]*/[!.]*")])
        runs += [RunFolder.existing(found) for found in nearby if RunFolder(found).exists()]
    if missing := [path for path in paths if not path.exists()] or ([] if runs else paths):
        raise UserError(
            f"{missing[0]} is not a run folder, and holds none. Check the path, or wait for a run to begin."
        )
    return runs


def first_difference(one: list[dict[str, Any]], other: list[dict[str, Any]], name: str) -> int | None:
    """The first step that both histories have, and at which they differ in `name`."""
    theirs = {record["step"]: record for record in other}
    return next((r["step"] for r in one if r["step"] in theirs and r[name] != theirs[r["step"]][name]), None)


def _ranking(runs: list[RunFolder]) -> str:
    """Runs that differ only in their seed share a row, under the first one's name."""
    configs = [run.config() for run in runs]
    keys = [key for key in differing_keys(configs) if key != "seed"]
    codes = [digest(repr(provenance.source_files(run / "code/codsworth")))[:6] for run in runs]
    groups: dict[Any, list[dict[str, Any]]] = defaultdict(list)
    repeats: Counter[Any] = Counter()
    for run, config, code in zip(runs, configs, codes):
        history = read_history(run.path)
        scored_at = max((record["step"] for record in history if "val_loss" in record), default=0)
        alike = (
            *(value(config, key) for key in keys),
            *[code] * (len(set(codes)) > 1),
            f"{scored_at}/{config.train.steps}",
        )
        alike = tuple(map(str, alike))
        repeats[alike, config.seed] += 1
        latest = {name: x for record in history for name, x in record.items() if is_score(name) or name.endswith("/n")}
        groups[alike, repeats[alike, config.seed]].append({"run": run.path} | latest)
    names = list(dict.fromkeys(name for group in groups.values() for latest in group for name in latest))[1:]

    def column(group: list[dict[str, Any]], name: str) -> list[float]:
        return [latest[name] for latest in group if latest.get(name) is not None]

    def cell(values: list[float]) -> str:
        if not values or isinstance(values[0], int):
            return str(min(values, default="-"))
        return f"{statistics.fmean(values):.4f}" + (f" ± {statistics.stdev(values):.4f}" if len(values) > 1 else "")

    rows: list[list[Any]] = [["run", *keys, *["code"] * (len(set(codes)) > 1), "scored at", "seeds", *names]]
    # By bits per byte, which unlike the loss compares across tokenizers.
    for (alike, _), group in sorted(
        groups.items(), key=lambda g: statistics.fmean(column(g[1], "val_bpb") or [math.inf])
    ):
        rows.append([group[0]["run"], *alike, len(group), *(cell(column(group, name)) for name in names)])
    return table(rows)


def _contrast(one: RunFolder, other: RunFolder) -> list[str]:
    records, histories = (one.provenance(), other.provenance()), (read_history(one.path), read_history(other.path))
    configs = one.config(), other.config()
    lines = [f"From {one.path} to {other.path}:"]
    for title, pair in {
        "Recipe": [{key: value(config, key) for key in differing_keys(configs)} for config in configs],
        "Data": [{"fingerprint": record["data"]["fingerprint"][:12]} for record in records],
        "Packages": [record["versions"] for record in records],
        "Hardware": [record["hardware"] for record in records],
    }.items():
        lines.append(f"{title}: {'; '.join(provenance.differences(*pair)) or 'the same'}")
    for title, name in (("Batches", "batch_hash"), ("Losses", "loss")):
        step = first_difference(histories[0], histories[1], name)
        lines.append(f"{title}: {f'first differ at step {step}' if step else 'the same at every shared step'}")
    sources = [provenance.source_files(run / "code/codsworth") for run in (one, other)]
    changed = provenance.changed_source(one, sources[1])

    def text(side: int, name: str) -> list[str]:
        return sources[side].get(name, b"").decode().splitlines()

    diff = [
        line
        for name in changed
        for line in difflib.unified_diff(text(0, name), text(1, name), name, name, n=1, lineterm="")
    ]
    rest = [f"... and {len(diff) - DIFF_LINES} more lines"] if len(diff) > DIFF_LINES else []
    return [*lines, f"Code: {', '.join(changed) or 'the same'}", *diff[:DIFF_LINES], *rest]
