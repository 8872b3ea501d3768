import os
import random
import re
import resource
import sys
from dataclasses import replace
from pathlib import Path
from unittest import mock

import psutil
import pytest
import torch
from harness import assert_same_run, column, command, compose, metrics, read, run, spawn

from codsworth import connect, tune_batch_size
from codsworth.distributed.launch import cpu_quota, memory_room
from codsworth.errors import UserError
from codsworth.model.creation import create_model
from codsworth.tuning import footprint, memory
from codsworth.tuning.footprint import Activations, OptimizerMemory
from codsworth.tuning.hardware import ComputeMode
from codsworth.tuning.plan import shard_sizes
from codsworth.tuning.tuner import Cluster, tune_memory

MIB, GIB = 2**20, 2**30
# Rows that are heavy in memory and light in arithmetic.
WIDE = ["model.ffn=8192", "model.width=8", "train.seq_len=128", "train.global_batch=16", "train.steps=4", "optim=adamw"]


def limit_data(extra):
    resource.setrlimit(resource.RLIMIT_DATA, (psutil.Process().memory_info().data + extra, resource.RLIM_INFINITY))


@pytest.fixture
def tune(monkeypatch):
    """The tuner on a model of 16 blocks, with made-up sizes for its optimizer's state and a block's activations."""
    base = compose(["model.layers=16", "model.width=8", "model.ffn=8"])
    loaded = create_model(base.model, 64, 8)

    def tuned(gpu, ranks, rooms, state, block_per_token, **train):
        def activations(module, mode, length, masked):
            return Activations(16 * block_per_token * length, 16 * block_per_token * length, 0)

        def gather(estimate):
            return [replace(estimate, budget=memory.Budget(room, "a limit")) for room in rooms]

        monkeypatch.setattr(footprint, "count_activations", activations)
        cluster = Cluster(ranks, 8, lambda: memory.Budget(0, ""), gather)
        cfg, mode = replace(base, train=replace(base.train, **train)), ComputeMode(torch.device("cpu"), gpu=gpu)
        return tune_memory(loaded, mode, OptimizerMemory(state, state, 0), cfg, cluster)

    return tuned


@pytest.mark.parametrize("seed", [*range(10), *(pytest.param(n, marks=pytest.mark.slow) for n in range(10, 30))])
def test_a_plan_fits_covers_the_batch_and_recomputes_no_more_than_needed(tune, seed):
    draw = random.Random(seed)
    gpu, ranks, batch = draw.random() < 0.5, draw.choice([1, 2, 7, 13]), draw.randint(13, 300)
    sizes, keys = (500 * MIB, 60 * 2**10), {"global_batch": batch, "seq_len": 512, "shard": False}
    roomy = tune(gpu, ranks, [2**50], *sizes, **keys).at(1)
    plans, total = list(roomy.estimate.needs), roomy.estimate.total
    rooms = [int(min(map(total, plans)) * draw.uniform(1, 3)) for _ in range(2)]
    plan = tune(gpu, ranks, rooms, *sizes, **keys).at(1).plan
    assert total(plan) <= min(rooms)
    assert 0 <= plan.micro_batch * plan.accumulation - -(-batch // ranks) < plan.micro_batch
    assert all(total(faster) > min(rooms) for faster in plans[: plans.index(plan)])
    if plan.activation_checkpointing:  # One block fewer does not fit, whether or not it was among the candidates.
        fewer = replace(plan, activation_checkpointing=plan.activation_checkpointing - 1)
        assert sum(roomy.footprint.by_part(fewer).values()) > min(rooms)


@pytest.mark.parametrize(
    ("device", "room", "shard", "checkpointed"),
    [
        ("cuda", 100, 1, False),  # DDP fits well.
        ("cuda", 75, 8, False),  # DDP would have to recompute.
        ("cuda", 18, 8, True),  # Recomputing inside a node beats sharding across two.
        ("cuda", 9, 16, True),
        ("cpu", 75, 1, True),  # Over gloo, only where nothing else fits.
        ("cpu", 60, 8, False),
    ],
)
def test_sharding_comes_in_where_ddp_fits_badly_and_stays_inside_a_node(tune, device, room, shard, checkpointed):
    plan = tune(device == "cuda", 16, [room * GIB], 64 * GIB, GIB // 4096, global_batch=64, seq_len=4096).at(1).plan
    assert (plan.shard, plan.activation_checkpointing > 0) == (shard, checkpointed)


def test_auto_offers_whole_nodes_and_bitwise_mode_none():
    train = compose([]).train
    assert shard_sizes(train, 16, 8).sizes == (1, 8, 16) and shard_sizes(replace(train, bitwise=True), 16, 8).sizes == (
        1,
    )


def test_all_stages_take_the_widest_sharding_that_any_needs(tune):
    def shards(seq_len):
        stages = ({"from_step": 9, "seq_len": seq_len},)
        plans = tune(False, 8, [66 * GIB], 64 * GIB, 2**16, global_batch=8, stages=stages)
        return [tuned.plan.shard for tuned in plans.tuned.values()]

    assert shards(64) == [1, 1] and shards(2**16) == [8, 8]
    with pytest.raises(UserError, match=r"Nothing fits.*seq_len than 2097152 from step 9"):
        shards(2**21)


@pytest.mark.parametrize(
    ("membership", "files"),
    [
        (
            "0::/job/step",
            {
                "job/memory.max": "1000",
                "job/memory.stat": "anon 300\nfile 600",
                "job/step/memory.max": "max",
                "job/cpu.max": "150000 100000",
            },
        ),
        (
            "4:memory:/job\n3:cpu:/",
            {
                "memory/job/memory.limit_in_bytes": "1000",
                "memory/job/memory.stat": "total_rss 300",
                "cpu/cpu.cfs_quota_us": "150",
                "cpu/cpu.cfs_period_us": "100",
            },
        ),
    ],
)
def test_cgroup_limits_of_either_version(membership, files):
    for name, text in (files | {"membership": membership}).items():
        Path(name).parent.mkdir(parents=True, exist_ok=True)
        Path(name).write_text(text)
    with mock.patch.multiple("codsworth.distributed.launch", CGROUPS=Path(), MEMBERSHIP=Path("membership")):
        assert memory_room() == 700 and cpu_quota() == 1.5


def test_slurms_grant_is_shared_among_the_ranks(monkeypatch):
    monkeypatch.setenv("SLURM_MEM_PER_NODE", "2048")
    budget = memory.host_budget(sharers=2)
    assert "Slurm" in budget.limit and budget.room < 1024 * MIB


@pytest.mark.slow
def test_all_ranks_take_the_tightest_ranks_plan(small):
    def one_is_tight():
        if os.environ["RANK"] == "1":
            limit_data(480 * MIB)
        command([*small, *WIDE, "run.dir=tight"])

    assert "data limit" in run(one_is_tight, ranks=2).ok().output
    run([*small, *WIDE, "run.dir=free"], ranks=2).ok()
    assert read("tight/plan.json")["micro_batch"] < read("free/plan.json")["micro_batch"] == 8
    assert_same_run("tight", "free")


@pytest.mark.slow
def test_memory_that_shrinks_in_mid_run_ends_all_ranks_and_the_rerun_fits(small):
    recipe = [*small, *WIDE, "checkpoint.every=1"]

    def shrinking():
        from codsworth.training.trainer import Trainer

        step = Trainer.train_step

        def squeezed(trainer, number, *args):
            if number == 3 and trainer.world.rank == 1:
                limit_data(40 * MIB)
            return step(trainer, number, *args)

        Trainer.train_step = squeezed
        command([*recipe, "run.dir=run"])

    run(shrinking, ranks=2).refused("[rank 1]", "smaller plan", code=3)
    smaller = read("run/plan.json")["micro_batch"]
    assert "Resuming" in run([*recipe, "run.dir=run"], ranks=2).ok().output
    run([*recipe, "run.dir=whole"], ranks=2).ok()
    assert read("run/plan.json")["micro_batch"] == smaller < 8 and column("run", "step") == [1, 2, 3, 4]
    assert_same_run("run", "whole")


def test_when_nothing_fits_it_says_what_is_needed(small):
    run([*small, "model=1b", "model.width=4096", "model.layers=40", "train.memory_limit=1GiB"]).refused(
        "need", "train.memory_limit leaves"
    )
    run([*small, *WIDE, "train.global_batch=4000", "train.micro_batch=4000", "train.memory_limit=2GiB"]).refused(
        "Nothing fits", "train.micro_batch=auto"
    )


@pytest.mark.slow
def test_plan_needs_no_gpu_and_no_data():
    large = run(["plan", "+experiment=350m", "plan.card=H100"]).ok().output
    tight = run(["plan", "+experiment=350m", "model=1b", "plan.card=16GiB"]).ok().output
    assert "354,727,936 parameters" in large and " 0 blocks checkpointed" in large and "1.43 hours" in large
    assert (
        "sharded" not in large and "sharded over 8 ranks" in tight and "traffic" in tight and not Path("data").exists()
    )
    run(["plan", "plan.card=H10"]).refused("Did you mean H100")


@pytest.mark.slow
def test_plan_knows_each_cards_precision():
    assert "V100 in fp16" in run(["plan", "plan.card=V100"]).ok().output
    run(["plan", "plan.card=T4", "train.precision=bf16"]).refused("no bf16")


@pytest.mark.slow
def test_plan_sees_that_a_model_caps_its_logits():
    import transformers

    def scratch(cap):
        shape = {"hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 1, "vocab_size": 200_000}
        transformers.Gemma2Config(**shape, final_logit_softcapping=cap).save_pretrained("model")
        keys = ["train.seq_len=1024", "train.global_batch=128", "train.micro_batch=16", "train.compile=false"]
        output = run(["plan", "model=stock", "model.name=model", *keys]).ok().output
        return float(re.search(r"logits and scratch +([\d.]+) GiB", output)[1])

    assert scratch(30.0) > 3 * scratch(None)


def test_tuning_a_users_model_leaves_no_trace_and_fits():
    def tuned():
        model = torch.nn.Sequential(
            torch.nn.Linear(4, 2**14), torch.nn.BatchNorm1d(64), torch.nn.Dropout(), torch.nn.Linear(2**14, 1)
        )

        def step(rows):
            model(torch.randn(rows, 64, 4)).sum().backward()

        with connect() as world:
            step(2)
            model.zero_grad()
            before = {name: value.clone() for name, value in model.state_dict().items()}, torch.get_rng_state()
            limit_data((400 if world.rank else 4000) * MIB)
            micro_batch, accumulation = tune_batch_size(model, step, 96)
            torch.testing.assert_close((dict(model.state_dict()), torch.get_rng_state()), before, atol=0, rtol=0)
            assert all(parameter.grad is None for parameter in model.parameters())
            step(micro_batch)
            return micro_batch, accumulation

    first, second = run(tuned, ranks=2).ok().values
    assert first == second and first[0] * first[1] == 48 and 4 <= first[0] <= 16


@pytest.mark.slow
def test_the_30m_model_trains_the_same_under_a_real_cap(store):
    recipe = [sys.executable, "-m", "codsworth", "train", "model=30m", "model.vocab_size=50304", f"data.dir={store}"]
    recipe += [
        "train.seq_len=512",
        "train.global_batch=4",
        "train.steps=2",
        "train.precision=fp32",
        "eval.max_tokens=512",
    ]
    spawn("prlimit", f"--data={1150 * MIB}", *recipe, "run.dir=capped").ok()
    spawn(*recipe, "run.dir=free").ok()
    assert read("capped/plan.json")["micro_batch"] < read("free/plan.json")["micro_batch"]
    assert_same_run("capped", "free")


@pytest.mark.exhaustive
def test_the_350m_experiment_steps_saves_and_resumes(store):
    recipe = [
        "train",
        "+experiment=350m",
        f"data.dir={store}",
        "data.source=null",
        "data.tokenizer=bytes",
        "optim=adamw",
    ]
    recipe += [
        "train.steps=3",
        "train.seq_len=16",
        "train.global_batch=1",
        "eval.max_tokens=16",
        "checkpoint.keep=1",
        "run.dir=run",
    ]
    assert "354,727,936 parameters" in run([*recipe, "train.stop_at=1"]).ok().output
    assert "Resuming" in run([*recipe, "train.stop_at=2"]).ok().output
    assert len(metrics("run")) == 2
    spawn("rm", "-r", "run").ok()  # gigabytes
