"""The table of `codsworth compare`: a row for each recipe or file of scores, and how each stands to a baseline."""

import math
import re
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from codsworth import bucket
from codsworth.checkpoint.metrics import is_number
from codsworth.errors import UserError, some, suggest
from codsworth.report.results import Result, RunCurves, group_seeds, matches
from codsworth.report.selection import Source, parse_labels, select
from codsworth.report.significance import contrast
from codsworth.report.table_formats import Column, Mean

# How people see the totals, and the metrics of each kind.
SPECS = {"parameters": ",.0f", "tokens": ",.0f", "flops": ".2e", "hours": ".3g"}
KIND_SPECS = {"score": ".4f", "count": ",.0f", "custom": ".6g"}
CONTRAST_SPECS = {"difference": "+.4f", "low": "+.4f", "high": "+.4f", "pairs": ",", "more_seeds": ","}
OWN_COLUMNS = {"run", "tag", "code", "of", "seeds", "diverged", "worth_tokens", "verdict", *SPECS, *CONTRAST_SPECS}
LOWER_IS_BETTER = re.compile("loss|bpb|bits|perplexity|ppl|error|brier")
NOTHING = Mean([], "")


@dataclass(eq=False)
class Row:
    """Runs that differ only in their seed, under the first one's name, or one file."""

    sources: Sequence[Source]
    cells: dict[str, Any]

    def by_seed(self, metric: str) -> dict[int, Any]:
        return {one.config.seed if isinstance(one, Result) else 0: one.latest.get(metric) for one in self.sources}


def ranking(
    sources: list[Source], metric: str | None, baseline: str | None, patterns: Sequence[str], labels: Sequence[str]
) -> tuple[list[Column], list[str]]:
    """The table and its notes. `patterns` choose the columns."""
    rows = _rows(sources)
    names = list(dict.fromkeys(name for row in rows for name in row.cells))
    if metric and not any(isinstance(row.cells.get(metric), Mean) for row in rows):
        raise UserError(f"--metric {metric} is no score of these runs. {suggest(metric, names)}")
    notes = []
    texts = [text for text in dict.fromkeys(one.val_text() for one in sources) if text]
    if not metric and texts[1:]:
        common = (name for name in names if all(name in one.latest for one in sources if one.val_text()))
        metric = next((name for name in common if name.startswith("val_bpb/@")), None)
        notes.append(
            f"Ranked by {metric}, since each val_text is another text or sample."
            if metric
            else "Each val_text is another text or sample, and is ranked apart. To rank all on one, score each run "
            "with `codsworth eval eval.model=RUN data.val_source=TEXT eval.max_tokens=all`."
        )
    score = metric or "val_bpb"  # Unlike the loss, bits per byte compare across tokenizers.
    sign = 1 if LOWER_IS_BETTER.search(score if _is_validation(score) else score.rpartition("/")[2]) else -1
    rows.sort(key=lambda row: math.inf if (mean := row.cells.get(score, NOTHING).mean) is None else sign * mean)
    rows.sort(key=lambda row: [*texts, None].index(_basis(row, score)) if _is_of_own_text(score) else 0)
    if baseline:
        notes += _judge(rows, _find_baseline(baseline, rows, sources), score, sign)
        names += [*CONTRAST_SPECS, "worth_tokens", "verdict"]
    for count in (name for name in names if name.endswith("/n")):
        if _has_other_items(sources, count):
            notes.append(f"{count[:-2]} was scored on different items, so its scores do not compare.")
    for row in rows:
        if partial := [name for name in names if len({name in one.latest for one in row.sources}) > 1]:
            notes.append(f"Only some seeds of {row.cells['run']} have {some(partial)}.")

    for pattern in patterns:
        if not any(matches(name, pattern) for name in names):
            raise UserError(f"--columns {pattern} names no column of this table. {suggest(pattern, names)}")
    chosen = ["run", *(name for pattern in patterns for name in names if matches(name, pattern))] if patterns else names
    renamed = parse_labels(labels, sources, names)
    for row in rows:
        row.cells["run"] = next((renamed[one] for one in row.sources if one in renamed), row.cells["run"])
    columns: list[Column] = [
        [renamed.get(name, name), *(row.cells.get(name, NOTHING) for row in rows)] for name in dict.fromkeys(chosen)
    ]
    return columns, notes


def _rows(sources: list[Source]) -> list[Row]:
    results = [one for one in sources if isinstance(one, Result)]
    rows = []
    for settings, seeds in group_seeds(results, lambda result: result.scored_at) if results else ():
        first = seeds[0]
        tags = dict.fromkeys(filter(None, (one.config.run.tag for one in seeds)))
        cells: dict[str, Any] = {"run": bucket.to_url(first.path), "tag": " ".join(tags)}
        cells |= settings | {"step": first.scored_at, "of": first.config.train.steps, "seeds": len(seeds)}
        cells["diverged"] = sum(one.run.has_diverged() for one in seeds)
        totals = list(map(Result.totals, seeds))
        cells |= {name: Mean((one[name] for one in totals), spec, with_std=False) for name, spec in SPECS.items()}
        rows.append(Row(seeds, cells))
    for name in "tag", "of", "diverged":  # These are shown only where they say something.
        if all(not row.cells[name] or (name == "of" and row.cells[name] == row.cells["step"]) for row in rows):
            for row in rows:
                del row.cells[name]
    rows += [Row([one], {"run": bucket.to_url(one.path)}) for one in sources if not isinstance(one, Result)]

    for one in sources:
        one.latest = {name: x for name, x in one.latest.items() if "/@" not in name or name[-8:] != one.val_text()}
    on_other_texts = {name for one in sources for name in one.latest if "/@" in name}
    has_several_texts = len({one.val_text() for one in sources} - {None}) > 1
    for row in rows:
        for one in row.sources:  # Its own validation text may be one that the others were scored on afterwards.
            if f"val_bpb/@{(text := one.val_text())}" in on_other_texts:
                one.latest |= {f"{name}/@{text}": one.latest.get(name) for name in ("val_loss", "val_bpb")}
            if has_several_texts and text:
                row.cells["val_text"] = text
        for kind, spec in KIND_SPECS.items():
            metrics = [one.metrics(kind) for one in row.sources]
            for name in dict.fromkeys(name for one in metrics for name in one):
                cell = Mean((one.get(name) for one in metrics), spec, kind != "count")
                row.cells[f"{name}_" if name in OWN_COLUMNS else name] = cell  # A callback may call its metric `run`.
    return rows


def _is_validation(metric: str) -> bool:
    return metric.partition("/")[0] in ("val_loss", "val_bpb")


def _is_of_own_text(metric: str) -> bool:
    return _is_validation(metric) and "/@" not in metric


def _basis(row: Row, metric: str) -> Any:
    """What the score was taken on: the text, or the count of items."""
    first = row.sources[0]
    return first.val_text() if _is_of_own_text(metric) else first.latest.get(f"{metric.rpartition('/')[0]}/n")


def _has_other_items(sources: list[Source], metric: str) -> bool:
    names = (f"{metric.rpartition('/')[0]}/{name}" for name in ("n", "items_hash"))
    return any(len({one.latest.get(name) for one in sources} - {None}) > 1 for name in names)


def _find_baseline(name: str, rows: list[Row], sources: list[Source]) -> Row:
    chosen = select(name, sources)
    found = [row for row in rows if set(row.sources) & set(chosen)]
    if len(found := [row for row in found if _is_finished(row)] or found) != 1:
        matched = some([row.cells["run"] for row in found]) or "none of these runs"
        raise UserError(f"--baseline {name} must name one row, and names {matched}. Name one run of that row.")
    return found[0]


def _is_finished(row: Row) -> bool:
    return row.cells.get("of") in (None, row.cells.get("step"))


def _obstacle(row: Row, baseline: Row, metric: str) -> str | None:
    if any(one.cells.get("diverged") for one in (row, baseline)):
        return "a run diverged. Leave its seed out on both sides, or lower optim.lr"
    if not all(is_number(x) for one in (row, baseline) for x in one.by_seed(metric).values()):
        return f"not every run has a {metric}. Choose another --metric, or score them with `codsworth eval`"
    if len({_is_finished(one) or (one.cells["step"], one.cells["of"]) for one in (row, baseline)}) > 1:
        return "a run has not finished. Wait for it, or resume it"
    both = [one.latest for one in (*row.sources, *baseline.sources)]
    if _basis(row, metric) != _basis(baseline, metric) or _has_other_items([*row.sources, *baseline.sources], metric):
        return "they were scored on different text or items. Score all alike with `codsworth eval`"
    if metric.partition("/")[0] == "val_loss":
        bytes_per_token = [one[metric] / (one.get(metric.replace("loss", "bpb", 1)) or 1) for one in both]
        if max(bytes_per_token) > 1.01 * min(bytes_per_token):
            return "they have different tokenizers, and the loss is per token. Use --metric val_bpb"
    return None


def _judge(rows: list[Row], baseline: Row, metric: str, sign: int) -> list[str]:
    """Adds the verdicts to the rows' cells, and returns the notes. `sign` is 1 if lower is better."""
    others = [row for row in rows if row is not baseline]
    obstacles = {row: why for row in others if (why := _obstacle(row, baseline, metric))}
    notes = [f"{row.cells['run']} cannot be compared with the baseline: {why}." for row, why in obstacles.items()]
    if len(obstacles) == len(others):
        raise UserError(notes[0] if notes else "There is no row but the baseline. Name the runs to compare with it.")
    resolution = 1 / (_basis(baseline, metric) or math.inf) if "acc" in metric.rpartition("/")[2] else 0
    slope = _learning_slope(baseline) if _is_validation(metric) else 0
    for row in others:
        row.cells["verdict"] = "undecided"
        if row not in obstacles:
            found = contrast(baseline.by_seed(metric), row.by_seed(metric), resolution)
            row.cells |= {name: Mean([getattr(found, name)], spec) for name, spec in CONTRAST_SPECS.items()}
            if found.is_decided:
                row.cells["verdict"] = "better" if sign * found.difference < 0 else "worse"
            elif found.low is None:
                notes.append(f"One seed shows no noise. A verdict on {row.cells['run']} needs three on both sides.")
            # Beyond a factor of ten, the end of one curve says too little.
            if slope < 0 and abs(growth := math.log1p(found.difference / baseline.cells[metric].mean) / slope) < 2.3:
                row.cells["worth_tokens"] = Mean([math.expm1(growth) * baseline.cells["tokens"].mean], "+.1e")
    how = f"Each difference is of {metric}, from {baseline.cells['run']}, with its 95% interval."
    return [f"{how} {'Lower' if sign > 0 else 'Higher'} is better.", *notes]


def _learning_slope(row: Row) -> float:
    """The power of the tokens with which the training loss fell, over the second half of its runs."""
    curves = [RunCurves(one.run, "tokens", ["loss"]).curves["loss"] for one in row.sources if isinstance(one, Result)]
    halves = [np.array(curve.columns()[:2])[:, len(curve.bins) // 2 :] for curve in curves if len(curve.bins) >= 4]
    if not halves:
        return 0
    tokens, losses = np.log(np.hstack(halves))
    return np.polyfit(tokens, losses, 1)[0]
