import os
import statistics

import pytest
from harness import SMALL, read, run


@pytest.mark.parametrize("ranks", [1, 2])
def test_bench_gives_its_figures_and_leaves_nothing_else(ranks):
    keys = ["bench.steps=3", "bench.output=out/b.json", "bench.trace=out/t.json", "data.source=hf://nowhere/nothing"]
    shown = run(["bench", *SMALL, *keys, "data.mask_documents=true"], ranks, env={"HF_HUB_OFFLINE": 1}).ok().output
    figures = read("out/b.json")
    assert os.listdir() == ["out"] and read("out/t.json")["traceEvents"] and shown.count("Whole run") == 1
    step = statistics.median(figures["step_seconds"])
    assert len(figures["step_seconds"]) == 3 and figures["tokens_per_s"] == pytest.approx(14 * 32 / step)
    assert figures["hours"] == pytest.approx(8 * step / 3600) and figures["hardware"]["world_size"] == ranks
    assert (
        min(figures["mfu"], figures["peak_bytes"], figures["predicted_bytes"], *figures["seconds_by_part"].values()) > 0
    )
    assert len(figures["seconds_by_part"]) == 5


@pytest.mark.slow
def test_the_predicted_memory_is_near_the_measured():
    shape = ["model=30m", "model.layers=2", "model.vocab_size=50304", "train.seq_len=256", "train.global_batch=2"]
    keys = ["train.precision=fp32", "optim=adamw", "bench.steps=1", "bench.warmup=1", "bench.output=b.json"]
    run(["bench", *shape, *keys]).ok()
    assert 0.9 < read("b.json")["predicted_bytes"] / read("b.json")["peak_bytes"] < 1.25
