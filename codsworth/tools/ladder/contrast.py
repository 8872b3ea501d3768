"""Two ladders side by side: what the second gains over the first, and whether that grows or fades with size."""

from dataclasses import dataclass

import numpy as np
from loguru import logger

from codsworth.checkpoint import provenance
from codsworth.config.recipe import differing_keys, value
from codsworth.config.sizing import SHAPE_KEYS
from codsworth.errors import UserError
from codsworth.report.tables import Column, mean_of
from codsworth.tools.ladder.findings import fit_rows
from codsworth.tools.ladder.folder import Findings, LadderFolder
from codsworth.tools.ladder.law import DEVIATIONS, noise_at


@dataclass(frozen=True)
class Trend:
    """A straight line through the gains, against the logarithm of the size. Each figure has its margin of doubt."""

    gains: list[float]  # as shares of the first ladder's scores
    margins: list[float]
    slope: float  # for each doubling
    slope_margin: float
    far_margin: float  # of the gain at the predicted size

    @property
    def verdict(self) -> str:
        if abs(self.slope) <= self.slope_margin:
            return "cannot be told from noise"
        return "grows" if self.slope > 0 else "fades"


def trend(sizes: list[int], first: list[float], second: list[float], noise: float, predict: int) -> Trend:
    """`noise` is that of the gain at the largest size. If the gains scatter more than it explains, they overrule it."""
    places, gains = np.log(np.array(sizes) / max(sizes)), 1 - np.array(second) / np.array(first)
    deviations = noise_at(places, noise)
    line, covariance = np.polyfit(places, gains, 1, w=1 / deviations, cov="unscaled")
    misfit = (((gains - np.polyval(line, places)) / deviations) ** 2).sum() / max(len(sizes) - 2, 1)
    widening, far = DEVIATIONS * max(1, misfit) ** 0.5, np.array([np.log(predict / max(sizes)), 1])
    return Trend(
        gains.tolist(),
        (widening * deviations).tolist(),
        float(line[0] * np.log(2)),
        float(widening * covariance[0, 0] ** 0.5 * np.log(2)),
        float(widening * (far @ covariance @ far) ** 0.5),
    )


def contrast(one: LadderFolder, other: LadderFolder) -> tuple[list[Column], list[str]]:
    """A table, and the sentences that go under it. The predicted size is the first ladder's."""
    pair = _finished(one), _finished(other)
    _check_comparable(one, other, *pair)
    scored = [{row["size"]: row for row in found["rungs"] if row["val_bpb"]} for found in pair]
    if len(sizes := sorted(scored[0].keys() & scored[1].keys())) < 2:
        raise UserError(
            f"{one.path} and {other.path} have fewer than two sizes in common. Run both with the same ladder.sizes, "
            "which trains only the rungs that are new."
        )
    target = pair[0]["predicted_run"]
    first, second = ([rows[size]["val_bpb"] for size in sizes] for rows in scored)
    places = [np.log(sizes[-1] / max(rows)) for rows in scored]
    noise = np.hypot(*(noise_at(place, found["law"]["noise"]) for place, found in zip(places, pair)))
    found = trend(sizes, first, second, noise, target["size"])

    own_size = pair[1]["predicted_run"]["size"] == target["size"]
    goal = pair[1]["predicted_run"]["effective_size"] if own_size else target["size"]
    far = pair[0]["predicted_bpb"], fit_rows(list(scored[1].values()), [goal]).predictions[0].bpb
    figures = {
        "size": ([*sizes, target["size"]], ","),
        "first_bpb": ([*first, far[0]], ".4f"),
        "second_bpb": ([*second, far[1]], ".4f"),
        "gain_percent": ([100 * gain for gain in (*found.gains, 1 - far[1] / far[0])], "+.2f"),
        "margin": ([100 * margin for margin in (*found.margins, found.far_margin)], ".2f"),
    }
    columns: list[Column] = [("run", [*["rung"] * len(sizes), "predicted"])]
    columns += [(name, [mean_of([x], form) for x in values]) for name, (values, form) in figures.items()]
    subject = "Whether the gain changes with size" if "noise" in found.verdict else "As the size rises, the gain"
    return columns, [
        f"From {one.path} to {other.path}: {_differences(one, other) or 'the same settings'}.",
        f"{subject} {found.verdict}: {100 * found.slope:+.2f} ± {100 * found.slope_margin:.2f} percentage points for "
        "each doubling. A gain above 0 means that the second is better.",
    ]


def _finished(folder: LadderFolder) -> Findings:
    if not (findings := folder.findings()):
        raise UserError(f"{folder.path} is a ladder that has not finished. Wait for it, or run its command again.")
    return findings


def _check_comparable(one: LadderFolder, other: LadderFolder, first: Findings, second: Findings) -> None:
    if first["validation"]["text"] != second["validation"]["text"]:
        raise UserError(
            f"{one.path} and {other.path} were scored on different validation text, so a gain would mean nothing. "
            "Give both ladders the same data.val_source."
        )
    if first["validation"]["sample"] != second["validation"]["sample"]:
        logger.warning(
            "The ladders were scored on different samples of their validation text, or in different contexts, which "
            "adds to every gain. With eval.max_tokens=all, both are scored on all of it."
        )
    for folder, findings in ((one, first), (other, second)):
        if count := len(findings["warnings"]):
            logger.warning(f"{folder.path} has warnings of its own ({count}), which `codsworth inspect` shows.")


def _differences(one: LadderFolder, other: LadderFolder) -> str:
    """Leaves out what only follows from the predicted size."""
    configs = one.config(), other.config()
    kept = {f"model.{name}" for config in configs for name in config.ladder.keep}
    keys = [key for key in differing_keys(configs) if key in kept or key not in (*SHAPE_KEYS, "train.steps")]
    keys += ["ladder.tokens_per_parameter", "ladder.scale_batch", "ladder.keep"]
    return "; ".join(provenance.differences(*({key: value(config, key) for key in keys} for config in configs)))
