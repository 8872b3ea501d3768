import pytest
import torch
from harness import assert_same_run, column, command, read, run, same_weights

pytestmark = [
    pytest.mark.gpu,
    pytest.mark.skipif(
        not torch.cuda.is_available(), reason="torch sees no CUDA device; only make test-gpu leaves them visible"
    ),
]
two_cards = pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs two CUDA devices")
HEAVY = [
    "model=30m",
    "model.layers=6",
    "model.ffn=16384",
    "train.seq_len=1024",
    "train.global_batch=32",
    "train.compile=false",
]


@pytest.mark.parametrize("extra", [[], ["data.mask_documents=true"], ["data.packing=padded"]])
def test_bf16_and_compiled_follow_fp32_eager(small, extra):
    run([*small, *extra, "run.dir=plain", "train.compile=false"]).ok()
    assert "bf16, compiled" in run([*small, *extra, "run.dir=fast", "train.precision=auto"]).ok().output
    assert read("fast/provenance.json")["hardware"]["cuda"]
    assert_same_run("plain", "fast", tolerance=0.05)


def test_a_bitwise_resume_is_exact(small):
    for folder, stop in (("whole", "null"), ("broken", 3), ("broken", "null")):
        run([*small, "train.precision=auto", "train.bitwise=true", f"run.dir={folder}", f"train.stop_at={stop}"]).ok()
    assert same_weights("whole", "broken")


@two_cards
@pytest.mark.parametrize("bitwise", [False, True])
def test_nccl_agrees_with_one_card(small, bitwise):
    for ranks in (1, 2):
        run([*small, "train.compile=false", f"train.bitwise={bitwise}", f"run.dir={ranks}"], ranks).ok()
    assert_same_run("1", "2", tolerance=1e-3)
    assert not bitwise or same_weights("1", "2")


def test_the_host_never_waits_inside_the_micro_batches(small):
    def strict():
        from codsworth.training.step import Trainer

        backward = Trainer.backward

        def checked(trainer, step, batch):
            torch.cuda.set_sync_debug_mode("error" if step > 2 else "default")
            losses = backward(trainer, step, batch)
            torch.cuda.set_sync_debug_mode("default")
            return losses

        Trainer.backward = checked
        command([*small, "train.precision=auto", "train.micro_batch=4"])

    assert "Finished" in run(strict).ok().output


def hog(leave):
    return torch.empty(torch.cuda.mem_get_info()[0] - leave, dtype=torch.uint8, device="cuda")


@pytest.mark.parametrize("ranks", [1, pytest.param(2, marks=two_cards)])
def test_the_tightest_card_sets_the_plan(small, ranks):
    def tight():
        from codsworth import connect

        with connect() as world:
            taken = hog(6 << 30) if world.rank == ranks - 1 else None
            command([*small, *HEAVY, "run.dir=run"])
            return taken is not None

    assert run(tight, ranks).ok().values[-1] and read("run/plan.json")["accumulation"] > 1


def test_memory_that_shrinks_in_mid_run_leads_to_a_smaller_plan(small):
    recipe = [*small, *HEAVY, "run.dir=run", "checkpoint.every=1"]

    def shrinking():
        from codsworth.training.step import Trainer

        step, held = Trainer.step, []

        def squeezed(trainer, number, *args):
            if number == 3:
                torch.cuda.empty_cache()
                held.append(hog(256 << 20))
            return step(trainer, number, *args)

        Trainer.step = squeezed
        command(recipe)

    run(shrinking).refused("smaller plan", code=3)
    run(recipe).ok()
    assert column("run", "step") == list(range(1, 9))
