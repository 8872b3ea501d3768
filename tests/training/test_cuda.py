"""For a machine with a GPU. With --on-cpu, those that can run there show that the tests themselves are sound."""

import os
from dataclasses import replace

import pytest
import torch
from harness import SMALL, assert_same_run, column, command, free_port, read, run, same_weights
from one_rank import Several

from codsworth import connect
from codsworth.distributed import devices
from codsworth.training import fp8
from codsworth.tuning import hardware

pytestmark = pytest.mark.gpu
CARDS = torch.cuda.device_count()
needs_a_card = pytest.mark.skipif(not CARDS, reason="needs a CUDA device")
needs_two_ranks = pytest.mark.skipif(CARDS == 1, reason="needs two CUDA devices")
HALF = "train.precision=auto" if CARDS else "train.precision=bf16"
HEAVY = ["model=30m", "model.layers=6", "model.ffn=16384", "train.seq_len=1024", "train.global_batch=32"]
HEAVY += ["train.compile=false", "optim=adamw", "train.steps=4"]


@pytest.fixture(autouse=True)
def somewhere_to_run(request):
    if not CARDS and not request.config.getoption("--on-cpu"):
        pytest.skip("torch sees no CUDA device; only make test-gpu and make gpu-check leave them visible")


@pytest.fixture(scope="module")
def small(tmp_path_factory):
    """On the default corpus, which a bare image can read."""
    store = tmp_path_factory.mktemp("corpus") / "store"
    run(["prepare", "data.tokenizer=bytes", "data.max_tokens=300000", f"data.dir={store}"]).ok()
    return ["train", *SMALL, f"data.dir={store}"]


@pytest.fixture(scope="module")
def plain(small, tmp_path_factory):
    folder = tmp_path_factory.mktemp("plain") / "run"
    run([*small, f"run.dir={folder}", "train.compile=false"]).ok()
    return folder


@pytest.mark.parametrize("extra", ["data.mask_documents=true", "data.packing=padded"])
def test_half_precision_follows_fp32(small, extra):
    """Masked documents are compiled, as on a card they have a kernel of their own."""
    compiled = bool(CARDS) and "mask" in extra
    run([*small, extra, "run.dir=plain", "train.compile=false"]).ok()
    run([*small, extra, "run.dir=fast", HALF, f"train.compile={compiled}"]).ok()
    machine = read("fast/provenance.json")["hardware"]
    assert machine["precision"] != "fp32" and machine["compiled"] == compiled
    assert not CARDS or machine["device"] == torch.cuda.get_device_name()
    assert_same_run("plain", "fast", tolerance=0.05)
    assert column("fast", "val_loss")[-1] == pytest.approx(column("plain", "val_loss")[-1], abs=0.05)


def test_fp16_follows_fp32(small, plain):
    run([*small, "run.dir=run", "train.precision=fp16", "train.compile=false"]).ok()
    assert_same_run(plain, "run", tolerance=0.02)


def test_fp8_follows_fp32_and_resumes(small, plain):
    pytest.importorskip("torchao")
    if CARDS and not hardware.has_fp8(torch.device("cuda")):
        pytest.skip("needs a GPU with fp8")

    def with_every_layer():
        fp8.SMALLEST_ON_GPU = 0
        keys = ["train.precision=fp8", "run.dir=run", f"train.compile={bool(CARDS)}"]
        for stop in (3, "null"):
            command([*small, *keys, f"train.stop_at={stop}"])

    run(with_every_layer).ok()
    assert_same_run(plain, "run", tolerance=0.05)


def test_a_save_that_training_waits_for_equals_one_in_the_background(small):
    """The first is written from the device, a file at a time."""
    keys = ["train.bitwise=true", "checkpoint.every=4"]
    run([*small, *keys, "run.dir=background"]).ok()
    run([*small, *keys, "run.dir=waiting", "train.stop_at=4"]).ok()
    one, other = (read(f"{name}/checkpoints/step_00000004/state.json")["files"] for name in ("background", "waiting"))
    assert one == other


@pytest.mark.parametrize(
    ("extra", "collectives"),
    [
        ([], {"all_reduce", "broadcast"}),  # DDP, and Muon's exchange
        (["train.bitwise=true"], {"all_reduce", "broadcast"}),
        (["train.shard=true"], {"all_to_all", "all_gather"}),  # Muon's exchange, and the save
    ],
    ids=["ddp", "bitwise", "sharded"],
)
def test_the_collectives_go_through_a_real_group_of_one_rank(small, plain, extra, collectives):
    def as_one_of_several():
        with connect(rank=0, world_size=Several(1), port=free_port()) as world, torch.profiler.profile() as profile:
            for stop in (3, "null"):
                command([*small, *extra, "run.dir=run", "train.compile=false", f"train.stop_at={stop}"])
        return world.backend, {event.name for event in profile.events()}

    backend, events = run(as_one_of_several).ok().values[0]
    assert backend == ("nccl" if CARDS else "gloo") and {f"{backend}:{name}" for name in collectives} <= events
    assert ("FSDP::pre_forward" in events) == ("train.shard=true" in extra)
    assert_same_run(plain, "run", tolerance=1e-3)


def test_a_bitwise_resume_is_exact(small):
    for folder, stop in (("whole", "null"), ("broken", 3), ("broken", "null")):
        run([*small, HALF, "train.bitwise=true", f"run.dir={folder}", f"train.stop_at={stop}"]).ok()
    assert same_weights("whole", "broken")


def share_a_card():
    """NCCL allows two ranks on one card from 2.30 on. Before that, they talk over gloo."""
    if CARDS == 1:
        describe = devices.describe_rank
        devices.describe_rank = lambda launch, *more: replace(describe(launch, *more), gpus=[str(launch.rank)])
        os.environ["NCCL_MULTI_RANK_GPU_ENABLE"] = "1"
        if torch.cuda.nccl.version() < (2, 30):
            torch.distributed.get_default_backend_for_device = lambda device: "gloo"


def test_two_ranks_agree_with_one(small, plain):
    def on_two_ranks():
        share_a_card()
        with connect():
            command([*small, "train.compile=false", "run.dir=run"])
            command([*small, "train.bitwise=true", "run.dir=2"])

    run(on_two_ranks, ranks=2).ok()
    assert_same_run(plain, "run", tolerance=1e-3)
    run([*small, "train.bitwise=true", "run.dir=1"]).ok()
    assert same_weights("1", "2")


def test_a_sharded_run_agrees_with_one_rank_and_resumes(small, plain):
    def on_two_ranks():
        share_a_card()
        with connect():
            sharded = [*small, "train.shard=true", "train.micro_batch=4"]
            for stop in (3, "null"):
                command([*sharded, "run.dir=fp32", "train.compile=false", f"train.stop_at={stop}"])
            fast = [HALF, f"train.compile={bool(CARDS)}", "train.activation_checkpointing=1", "train.average=0.2"]
            command([*sharded, "run.dir=fast", *fast])

    run(on_two_ranks, ranks=2).ok()
    for folder, tolerance in (("fp32", 1e-3), ("fast", 0.05)):
        assert read(f"{folder}/plan.json")["shard"] == 2
        assert_same_run(plain, folder, tolerance)
        assert column(folder, "val_loss")[-1] == pytest.approx(column(plain, "val_loss")[-1], abs=tolerance)


@needs_a_card
def test_the_host_waits_once_in_a_step(small):
    def counted():
        import warnings

        from codsworth.training.trainer import Trainer

        step, waits = Trainer.train_step, []

        def counting(*arguments):
            with warnings.catch_warnings(record=True) as caught:
                warnings.simplefilter("always")
                torch.cuda.set_sync_debug_mode("warn")
                result = step(*arguments)
                torch.cuda.set_sync_debug_mode("default")
            waits.append(sum("called a synchronizing" in str(warning.message) for warning in caught))
            return result

        Trainer.train_step = counting
        command([*small, HALF, "train.micro_batch=4", "train.compile=false"])
        return waits

    assert run(counted).ok().values[0][2:] == [1] * 6


def hog(leave):
    return torch.empty(torch.cuda.mem_get_info()[0] - leave, dtype=torch.uint8, device="cuda")


@needs_a_card
@pytest.mark.parametrize("ranks", [1, pytest.param(2, marks=needs_two_ranks)])
def test_the_card_with_the_least_memory_sets_the_plan(small, ranks):
    def tight():
        with connect() as world:
            taken = hog(6 << 30) if world.rank == ranks - 1 else None
            command([*small, *HEAVY, "run.dir=run"])
            del taken

    run(tight, ranks).ok()
    # A row keeps 1.5 GiB, and six GiB hold three at most.
    plan = read("run/plan.json")
    assert plan["micro_batch"] <= 3 or plan["activation_checkpointing"] > 0
    assert column("run", "step") == [1, 2, 3, 4]


@needs_a_card
def test_memory_that_shrinks_in_mid_run_leads_to_a_smaller_plan(small):
    recipe = [*small, *HEAVY, "run.dir=run", "checkpoint.every=2"]

    def shrinking():
        from codsworth.training.trainer import Trainer

        step, held = Trainer.train_step, []

        def squeezed(trainer, number, *args):
            if number == 3:
                torch.cuda.empty_cache()
                held.append(hog(256 << 20))
            return step(trainer, number, *args)

        Trainer.train_step = squeezed
        command(recipe)

    run(shrinking).refused("smaller plan", code=3)
    smaller = read("run/plan.json")["micro_batch"]
    run(recipe).ok()
    assert column("run", "step") == [1, 2, 3, 4] and read("run/plan.json")["micro_batch"] == smaller
