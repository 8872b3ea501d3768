"""Two ladders side by side: what the second gains over the first, and whether that grows or fades with size."""

from typing import NamedTuple

import numpy as np
from loguru import logger

from codsworth.checkpoint import provenance
from codsworth.errors import UserError
from codsworth.ladder.ladder_dir import LadderDir, Results
from codsworth.ladder.prediction import fit_rows
from codsworth.ladder.rungs import ladder_recipe
from codsworth.ladder.scaling_law import SIGMAS, noise_at
from codsworth.report.table_formats import Column, number_column


class Trend(NamedTuple):
    """A straight line through the gains, against the logarithm of the size. Margins are of about 95%."""

    verdict: str
    slope: float  # for each doubling
    slope_margin: float
    margins: list[float]  # of each gain, and last of that at the predicted size


def trend(sizes: list[int], gains: np.ndarray, noise: float, predict: int) -> Trend:
    """`noise` is that of the gain at the largest size. If the gains scatter more than it explains, they overrule it."""
    log_sizes, at_target = np.log(np.divide(sizes, max(sizes))), np.array([np.log(predict / max(sizes)), 1])
    stds = noise_at(log_sizes, noise)
    line, covariance = np.polyfit(log_sizes, gains, 1, w=1 / stds, cov="unscaled")
    reduced_chi2 = (((gains - np.polyval(line, log_sizes)) / stds) ** 2).sum() / max(len(sizes) - 2, 1)
    variances = [covariance[0, 0], *stds**2, at_target @ covariance @ at_target]
    slope_margin, *margins = SIGMAS * np.sqrt(max(1, reduced_chi2) * np.array(variances))
    verdict = "cannot be told from noise" if abs(line[0]) <= slope_margin else "grows" if line[0] > 0 else "fades"
    return Trend(verdict, line[0] * np.log(2), slope_margin * np.log(2), margins)


def compare_ladders(one: LadderDir, other: LadderDir) -> tuple[list[Column], list[str]]:
    """A table, and the sentences that go under it. The predicted size is the first ladder's."""
    first, second = _finished_results(one), _finished_results(other)
    if first["validation"]["text"] != second["validation"]["text"]:
        raise UserError(
            f"{one.path} and {other.path} were scored on different validation text, so a gain would mean nothing. "
            "Give both ladders the same data.val_source."
        )
    if first["validation"]["sample"] != second["validation"]["sample"]:
        logger.warning(
            "The ladders were scored on different samples of their validation text, or at different sequence lengths, "
            "which adds to every gain. With eval.max_tokens=all, both are scored on all of it."
        )
    scored = [{row["size"]: row for row in results["rungs"] if row["val_bpb"]} for results in (first, second)]
    if len(sizes := sorted(scored[0].keys() & scored[1].keys())) < 2:
        raise UserError(
            f"{one.path} and {other.path} have fewer than two sizes in common. Run both with the same ladder.sizes, "
            "which trains only the rungs that are new."
        )
    target, own = first["predicted_run"]["size"], second["predicted_run"]
    [predicted] = fit_rows(
        list(scored[1].values()), [own["effective_size"] if own["size"] == target else target]
    ).predictions
    before = [*(scored[0][size]["val_bpb"] for size in sizes), first["predicted_bpb"]]
    after = [*(scored[1][size]["val_bpb"] for size in sizes), predicted.predicted_bpb]
    percent = 100 * (1 - np.divide(after, before))
    noises = [
        noise_at(np.log(sizes[-1] / max(rows)), results["law"]["noise"])
        for rows, results in zip(scored, (first, second))
    ]
    verdict, slope, slope_margin, margins = trend(sizes, percent[:-1], 100 * np.hypot(*noises), target)

    columns: list[Column] = [
        ["run", *("rung" for _ in sizes), "predicted"],
        number_column("size", [*sizes, target], ","),
        number_column("first_bpb", before, ".4f"),
        number_column("second_bpb", after, ".4f"),
        number_column("gain_percent", percent, "+.2f"),
        number_column("margin", margins, ".2f"),
    ]
    changes = provenance.differences(ladder_recipe(one.config()), ladder_recipe(other.config()))
    subject = "Whether the gain changes with size" if "noise" in verdict else "As the size rises, the gain"
    return columns, [
        f"From {one.path} to {other.path}: {'; '.join(changes) or 'the same settings'}.",
        f"{subject} {verdict}: {slope:+.2f} ± {slope_margin:.2f} percentage points for each doubling. "
        "A gain above 0 means that the second is better.",
    ]


def _finished_results(folder: LadderDir) -> Results:
    if not (results := folder.results()):
        raise UserError(f"{folder.path} is a ladder that has not finished. Wait for it, or run its command again.")
    if results["warnings"]:
        logger.warning(f"{folder.path} has warnings of its own, which `codsworth inspect` shows.")
    return results
