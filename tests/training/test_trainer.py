import math
from pathlib import Path

import pytest
import torch
from harness import assert_same_run, column, command, metrics, read, run, same_weights
from safetensors.torch import load_file

from codsworth.config.schema import Config, ScheduleConfig, TrainConfig
from codsworth.training.schedule import lr_multiplier


def test_schedules():
    def multipliers(steps, *schedule, **keys):
        config = Config(schedule=ScheduleConfig(*schedule, **keys), train=TrainConfig(steps))
        return [lr_multiplier(config, step + 1) for step in range(steps)]

    assert multipliers(10, warmup=2, decay=0.3) == [0.5, 1, 1, 1, 1, 1, 1, 0.75, 0.5, 0.25]
    assert multipliers(4, "cosine", warmup=1, floor=0.1)[::2] == pytest.approx([1, 0.55])
    assert all(0 < multipliers(1, name, warmup=warmup)[0] <= 1 for name in ("wsd", "cosine") for warmup in (0, 1, 10))


def test_an_untied_head_is_reduced_though_autograd_never_sees_its_gradient(small):
    for ranks in (1, 3):
        run([*small, "model.tied=false", "train.micro_batch=2", f"run.dir={ranks}"], ranks).ok()
    assert_same_run("1", "3")
    assert column("3", "grad_norm") == pytest.approx(column("1", "grad_norm"), rel=1e-4)


@pytest.mark.parametrize("clip", [0, 0.25, 100])
def test_the_gradient_is_clipped_to_its_norm_and_no_other(small, clip):
    sgd = ["+optim.factory._target_=torch.optim.SGD", "+optim.factory.lr=1", "+optim.factory.weight_decay=0"]
    flat = ["schedule.warmup=0", "schedule.decay=0", "train.steps=2", "checkpoint.every=1", "log.layer_norms=true"]
    run([*small, *sgd, *flat, f"optim.clip={clip}", "run.dir=run"]).ok()
    before, after = (load_file(f"run/checkpoints/step_0000000{n}/model.safetensors") for n in (1, 2))
    record = metrics("run")[1]
    factor = min(1, (clip or math.inf) / record["grad_norm"])
    assert (factor < 1) == (clip == 0.25)
    for start, name in (("", "grad_norm"), ("model.layers.1.", "grad_norm/layer_1")):
        moved = torch.cat([(after[key] - before[key]).flatten() for key in before if key.startswith(start)]).norm()
        assert moved == pytest.approx(record[name] * factor, rel=1e-3)
    assert moved == pytest.approx(record["update_norm/layer_1"], rel=1e-3)


def test_mfu_is_the_models_flops_over_all_ranks_peak(small):
    def on_a_known_chip():
        from codsworth.tuning import hardware as chips

        chips.GPUS["any"] = chips.Gpu("", 1, 1e9)
        command([*small, "run.dir=run"])

    run(on_a_known_chip, ranks=2).ok()
    multiplied = 2 * (2 * 32 * 32 + 2 * 32 * 16 + 3 * 32 * 64) + 320 * 32  # two blocks and the head
    flops = 6 * multiplied + 12 * 2 * 32 * 32
    assert column("run", "mfu") == pytest.approx([rate * flops / 2e9 for rate in column("run", "tokens_per_s")])


@pytest.mark.slow
def test_a_compiled_run_matches_eager_and_resumes_exactly(small, finished):
    for folder, stop in (("whole", "null"), ("broken", 3), ("broken", "null")):
        assert (
            "compiled"
            in run([*small, "train.compile=true", f"run.dir={folder}", f"train.stop_at={stop}"], 2).ok().output
        )
    assert_same_run("whole", finished)
    assert same_weights("whole", "broken")


@pytest.mark.slow
def test_a_missing_compiler_gives_a_warning_and_eager_mode(small, finished):
    environment = {"CXX": "/nowhere/c++", "TORCHINDUCTOR_CACHE_DIR": Path("cache").resolve()}

    def without_compiler():
        import torch._inductor.config

        torch._inductor.config.cpp.cxx = ("/nowhere/c++",)
        command([*small, "train.compile=true", "run.dir=run"])

    assert "Running in eager mode" in run(without_compiler, env=environment).ok().output
    assert same_weights("run", finished)


def poisoned(argv, steps, factor):
    """Scales the last rank's gradients at the given steps."""

    def job():
        from codsworth.training.trainer import Trainer

        train_step = Trainer.train_step

        def poisoning(trainer, step, *rest):
            bad = step in steps and trainer.world.rank == trainer.world.world_size - 1
            hook = trainer.model.loaded.model.model.norm.register_full_backward_hook(
                lambda _module, grads, _: (grads[0] * (factor if bad else 1),)
            )
            result = train_step(trainer, step, *rest)
            hook.remove()
            return result

        Trainer.train_step = poisoning
        command(argv)

    return job


@pytest.mark.parametrize(("bitwise", "factor"), [(False, math.nan), (True, math.nan), (True, 1e9)])
def test_a_bad_step_on_one_rank_is_skipped_by_all(small, bitwise, factor):
    run(
        poisoned(
            [*small, "run.dir=run", f"train.bitwise={bitwise}", "checkpoint.every=1", "checkpoint.keep=9"], {3}, factor
        ),
        ranks=2,
    ).ok()
    before, after = (Path(f"run/checkpoints/step_0000000{n}/model.safetensors").read_bytes() for n in (2, 3))
    assert before == after and column("run", "skipped") == [None, None, "non-finite", *[None] * 5]
    assert column("run", "loss")[-1] < column("run", "loss")[0]


def test_several_bad_steps_stop_the_run_and_name_the_first(small):
    run(poisoned([*small, "run.dir=run"], range(3, 9), math.inf), ranks=2).refused("--step 3", code=1)


def test_relaunching_a_diverged_run_keeps_the_checkpoints_from_before(small):
    recipe = [*small, "run.dir=run", "train.steps=30", "checkpoint.every=1", "checkpoint.keep=1"]
    for _ in range(3):
        run(poisoned(recipe, range(3, 31), math.inf)).refused("--step 3", code=1)
    assert Path("run/checkpoints/step_00000002").exists() and len(metrics("run")) == 7


def test_a_run_that_ends_ruined_has_not_finished(small):
    run([*small, "run.dir=run", "optim=adamw", "optim.lr=1e30", "train.steps=5"]).refused("lower optim.lr", code=1)
    assert not Path("run/summary.json").exists()


@pytest.mark.slow
def test_a_sweep_goes_on_after_a_run_diverges(small):
    run([*small, "-m", "optim.lr=1e30,0.02", "run.dir=sweep"], ranks=2).refused("in a row", "Finished", code=1)
    assert len(list(Path("sweep").glob("*/summary.json"))) == 1
    run(["compare", "sweep", "--output", "table.json"]).ok()
    assert {row["optim.lr"]: row["diverged"] for row in read("table.json")} == {0.02: 0, 1e30: 1}


def test_skipping_spikes_resumes_exactly(small):
    recipe = [*small, "train.steps=16", "train.skip_spikes=5"]
    for folder, stop in (("whole", "null"), ("broken", 12), ("broken", "null")):
        run(poisoned([*recipe, f"run.dir={folder}", f"train.stop_at={stop}"], {14}, 100)).ok()
    assert [record["step"] for record in metrics("broken") if "skipped" in record] == [14]
    assert same_weights("whole", "broken")
