"""Each warning comes when it should, and a sound ladder gets none."""

from pathlib import Path

import pytest

from codsworth.errors import CodsworthError
from codsworth.ladder.prediction import plan_warnings, predict

SIZES = [20_000, 40_000, 80_000, 160_000]


def row(size, **changes):
    sound = {"steps": 500, "tokens": 20 * size, "epochs": 0.5, "state": "finished", "val_bpb": 1.2 + 40 * size**-0.33}
    return {"size": size, "effective_size": size, "folder": f"size-{size}", **sound} | changes


def predicted(changes, size=500_000):
    rungs = [row(rung, **changes.get(rung, {})) for rung in SIZES]
    target = row(size, **changes.get("target", {}))
    warnings = list(plan_warnings(rungs, target, is_starved="starved" in changes))
    return predict({"rungs": rungs, "predicted_run": target, "warnings": warnings}, Path("D"))


@pytest.mark.parametrize(
    ("changes", "size", "said"),
    [
        ({}, 500_000, []),
        ({160_000: {"epochs": 1.5}}, 500_000, ["repeats in the rung of size 160,000"]),
        ({"target": {"epochs": 3}}, 500_000, ["predicted run would repeat"]),
        ({20_000: {"steps": 40}}, 500_000, ["too few steps in the rung of size 20,000"]),
        ({"starved": True}, 500_000, ["for its batch or its warmup"]),
        ({}, 1_700_000, ["extrapolation is far"]),
        ({160_000: {"val_bpb": 1.8}}, 500_000, ["fit is poor: the self-check is off by +"]),
        ({40_000: {"val_bpb": 2.8}}, 500_000, ["no better in the rung of size 40,000"]),
        ({40_000: {"val_bpb": None, "state": "unfinished"}}, 500_000, ["not finished in the rung of size 40,000"]),
        ({160_000: {"val_bpb": None, "state": "diverged"}}, 900_000, ["diverged in", "11 times the size"]),
    ],
)
def test_a_warning_comes_for_its_own_cause_alone(changes, size, said):
    warnings = predicted(changes, size)["warnings"]
    assert len(warnings) == len(said) and all(part in warning for part, warning in zip(said, warnings)), warnings


def test_the_self_check_does_not_see_the_rung_that_it_predicts():
    sound, odd = predicted({})["self_check"], predicted({160_000: {"val_bpb": 1.5}})["self_check"]
    assert sound["predicted_bpb"] == odd["predicted_bpb"] == pytest.approx(row(160_000)["val_bpb"], rel=0.02)
    assert odd["error"] == pytest.approx(odd["predicted_bpb"] / 1.5 - 1)


def test_two_rungs_give_no_prediction():
    with pytest.raises(CodsworthError, match=r"size-80000 \(diverged\), size-160000 \(diverged\)"):
        predicted({size: {"val_bpb": None, "state": "diverged"} for size in SIZES[2:]})
