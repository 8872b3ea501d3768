import pytest
import torch
from harness import column, read, run, same_weights, weights_of


def test_the_run_ends_on_the_mean_of_its_last_weights_scores_that_and_resumes_to_the_same_bits(small, finished):
    recipe = [*small, "train.average=0.3", "checkpoint.every=1", "checkpoint.keep=9"]
    run([*recipe, "run.dir=run"]).ok()
    last = [weights_of("run", "step_00000006"), weights_of("run", "step_00000007"), weights_of(finished)]
    mean = {name: sum(weights[name] for weights in last) / 3 for name in last[0]}
    torch.testing.assert_close(weights_of("run"), mean, atol=1e-6, rtol=0)
    assert column("run", "loss") == column(finished, "loss")

    run(["eval", "eval.model=run", "eval.output=scores.json"]).ok()
    scored = column("run", "val_loss")[-1]
    assert scored != column(finished, "val_loss")[-1]
    assert scored == pytest.approx(read("scores.json")["val"]["val_loss"], abs=1e-5)

    for stop in (7, "null"):
        run([*recipe, "run.dir=broken", f"train.stop_at={stop}"]).ok()
    assert same_weights("run", "broken")
