"""`codsworth compare` and `codsworth report`: runs side by side."""

import difflib
import math
import statistics
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from pathlib import Path

from codsworth.config.recipe import differing_keys, value
from codsworth.errors import UserError
from codsworth.files import digest
from codsworth.run import provenance
from codsworth.run.console import table
from codsworth.run.folder import RunFolder
from codsworth.run.metrics import (
    METRICS,
    Record,
    is_custom,
    is_item_count,
    is_number,
    is_score,
    iter_metrics,
    read_history,
)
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


@dataclass
class _Result:
    """The latest value of each thing that a run measured."""

    run: Path
    scored_at: int = 0
    scores: dict[str, object] = field(default_factory=dict)  # with each task's count of items
    custom: dict[str, object] = field(default_factory=dict)  # what callbacks added


def _result(run: RunFolder) -> _Result:
    result = _Result(run.path)
    kept_in: dict[str, dict[str, object] | None] = {}
    for record in read_history(run.path):
        if "val_loss" in record:
            result.scored_at = record["step"]
        for name, found in record.items():
            if name not in kept_in:
                is_ours = is_score(name, record) or is_item_count(name, record)
                kept_in[name] = result.scores if is_ours else result.custom if is_custom(name, record) else None
            if (kept := kept_in[name]) is not None and (found is None or is_number(found)):
                kept[name] = found
    return result


def _ranking(runs: list[RunFolder]) -> str:
    """Runs that differ only in their seed share a row, under the first one's name."""
    configs = [run.config() for run in runs]
    keys = [key for key in differing_keys(configs) if key != "seed"]
    codes = [digest(repr(provenance.source_files(run / "code/codsworth")))[:6] for run in runs]
    code_differs = len(set(codes)) > 1

    groups: dict[tuple[tuple[str, ...], int], list[_Result]] = defaultdict(list)
    repeats: Counter[tuple[tuple[str, ...], int]] = Counter()
    for run, config, code in zip(runs, configs, codes):
        result = _result(run)
        progress = f"{result.scored_at}/{value(config, 'train.steps')}"
        alike = (*(str(value(config, key)) for key in keys), *[code] * code_differs, progress)
        repeats[alike, config.seed] += 1  # A seed that comes again is no new sample, and starts another row.
        groups[alike, repeats[alike, config.seed]].append(result)

    results = [result for group in groups.values() for result in group]
    scores = list(dict.fromkeys(name for result in results for name in result.scores))
    custom = list(dict.fromkeys(name for result in results for name in result.custom))
    rows: list[list[object]] = [["run", *keys, *["code"] * code_differs, "scored at", "seeds", *scores, *custom]]
    for (alike, _), group in sorted(groups.items(), key=lambda item: _rank(item[1])):
        cells = [_score_cell(name, _numbers(result.scores.get(name) for result in group)) for name in scores]
        cells += [_mean(_numbers(result.custom.get(name) for result in group), ".6g") for name in custom]
        rows.append([group[0].run, *alike, len(group), *cells])
    return table(rows)


def _rank(group: list[_Result]) -> float:
    """By bits per byte, which unlike the loss compares across tokenizers."""
    return statistics.fmean(_numbers(result.scores.get("val_bpb") for result in group) or [math.inf])


def _numbers(values: Iterable[object]) -> list[float]:
    return [found for found in values if is_number(found)]


def _score_cell(name: str, values: list[float]) -> str:
    return str(min(values, default="-")) if name.endswith("/n") else _mean(values, ".4f")


def _mean(values: list[float], form: str) -> str:
    if not values:
        return "-"
    return f"{statistics.fmean(values):{form}}" + (f" ± {statistics.stdev(values):{form}}" if len(values) > 1 else "")


def _contrast(one: RunFolder, other: RunFolder) -> list[str]:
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
