"""A sharded run is the same run: the same batches, losses, scores and checkpoint, in any layout."""

import functools
import itertools
import json
import os
import resource
import signal
from pathlib import Path

import psutil
import pytest
import torch
import torch.distributed as dist
import transformers
from harness import Job, assert_same_run, column, command, compose, metrics, read, run, until, weights_of, write_jsonl
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.distributed.tensor import DTensor
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from codsworth import connect
from codsworth.config.schema import ModelConfig
from codsworth.data.tokenizer import load_tokenizer
from codsworth.errors import UserError
from codsworth.model import pretrained, transformer
from codsworth.model.creation import construct, create_model
from codsworth.model.loss import ModelWithLoss
from codsworth.model.storage import _stored_weights
from codsworth.training import fsdp
from codsworth.training.optim import build_optimizer
from codsworth.tuning.footprint import Footprint
from codsworth.tuning.hardware import ComputeMode
from codsworth.tuning.plan import Plan

ALL = pytest.mark.exhaustive
# On three ranks the shares take unequal numbers of micro-batches. A run that stops early draws no samples or curves.
LONG = ["train.steps=21", "train.stop_at=20", "train.micro_batch=4", "optim.clip=0.5"]
LONG += ["eval.every=20", "eval.max_tokens=200"]
SHAPE = {"vocab_size": 320, "hidden_size": 32, "num_hidden_layers": 2, "num_attention_heads": 4, "eos_token_id": 256}
SHAPE |= {"intermediate_size": 48, "num_key_value_heads": 2, "bos_token_id": 256}


def theirs(kind, **settings):
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(kind, **SHAPE | settings)
    transformers.AutoModelForCausalLM.from_config(config).save_pretrained(kind)
    load_tokenizer("bytes").save(Path(kind))
    return f"model.name={kind}"


def in_one_job(commands, ranks=1):
    def each():
        with connect(timeout=40):
            for one in commands:
                command(one)

    return Job(each, ranks).wait(seconds=60 * len(commands) + 120).ok()


def assert_same_result(one, other):
    assert_same_run(one, other)
    for name in ("val_loss", "grad_norm"):
        torch.testing.assert_close(column(one, name)[-1], column(other, name)[-1], atol=1e-4, rtol=1e-3)
    torch.testing.assert_close(weights_of(one), weights_of(other), atol=2e-3, rtol=0)


def compare_layouts(recipes, pairs):
    """Each pair is a recipe's name, and its ranks and train.shard."""
    in_one_job([[*recipes[name], f"run.dir={name}"] for name in dict(pairs)])
    for ranks in sorted({ranks for _, (ranks, _) in pairs}):
        cases = [(name, shard, f"{name}-{ranks}-{shard}") for name, (its, shard) in pairs if its == ranks]
        in_one_job([[*recipes[name], f"train.shard={shard}", f"run.dir={to}"] for name, shard, to in cases], ranks)
        for name, shard, folder in cases:
            assert read(f"{folder}/plan.json")["shard"] == {"true": ranks, "false": 1}.get(shard, shard)
            assert_same_result(name, folder)


@pytest.mark.slow
def test_two_groups_of_two_train_score_and_sample_as_one_rank_does(monkeypatch, small):
    items = [{"context": "the otter " * n, "choices": ["found a kite", "zq"], "answer": 0} for n in range(1, 6)]
    keys = [f"eval.tasks=[{write_jsonl('own.jsonl', items)}]", "log.layer_norms=true", "train.average=0.5"]
    keys += ["+callbacks.peek._target_=parts.Peeker", "train.activation_checkpointing=1", "train.micro_batch=3"]
    monkeypatch.setenv("FULL", "1")
    compare_layouts(
        {"one": [*small, "optim.clip=0.5", "train.steps=4", "eval.max_tokens=400", *keys]}, [("one", (4, 2))]
    )
    alone, sharded = metrics("one")[-1], metrics("one-4-2")[-1]
    for name in ("own/acc", "own/n", "logit", "grad_norm/layer_1", "update_norm/layer_0"):
        assert sharded[name] == pytest.approx(alone[name], abs=1e-3), name
    (sample,) = read("one-4-2/summary.json")["samples"]
    assert len(sample) > 8 and read("one/summary.json")["samples"][0].startswith(sample.rstrip("\ufffd"))


@pytest.mark.parametrize("every_pair", [pytest.param(False, marks=pytest.mark.slow), pytest.param(True, marks=ALL)])
def test_every_layout_gives_the_same_run(small, every_pair):
    """Short of every pair, the layouts take turns at the recipes."""
    bare, recipes = [word for word in small if not word.startswith("model.")], {}
    for optim, tied in [("muon", True), ("adamw", False), ("muon", False), ("adamw", True)]:
        common = [*LONG, f"optim={optim}"]
        recipes[f"ours-{optim}-{tied}"] = [*small, *common, f"model.tied={tied}"]
        name = theirs("qwen2" if tied else "llama", tie_word_embeddings=tied)
        recipes[f"theirs-{optim}-{tied}"] = [*bare, *common, f"model={'stock' if tied else 'pretrained'}", name]
    layouts = [(2, "true"), (4, 2), (4, "true"), (3, "true"), (3, "false"), (2, "false"), (4, "false")]
    pairs = itertools.product(recipes, layouts) if every_pair else zip(recipes, layouts[:4] + layouts[::-2][1:])
    compare_layouts(recipes, list(pairs))


def test_a_run_goes_from_two_sharded_ranks_to_one_to_three(small):
    """Experts, which transformers renames and splits on disk, and of which the last rank has none."""
    bare = [word for word in small if not word.startswith("model.")]
    experts = [*bare, "model=pretrained", theirs("mixtral", num_local_experts=2, num_experts_per_tok=1)]
    ours = ["model.tied=false", "train.average=0.7", "train.micro_batch=4", "model.layers=1"]  # a stack of one matrix
    recipes = {"ours": [*small, *ours], "experts": experts}
    for ranks, stop in [(2, 3), (1, 5), (3, "null")]:
        keys = ["train.shard=true", f"train.stop_at={stop}", "checkpoint.every=2"]
        in_one_job([[*recipe, *keys, f"run.dir={name}"] for name, recipe in recipes.items()], ranks)
    in_one_job([[*recipe, f"run.dir={name}-unbroken"] for name, recipe in recipes.items()])
    for name in recipes:
        assert_same_result(name, f"{name}-unbroken")
        folder = Path(name, "checkpoints/latest")
        _, report = transformers.AutoModelForCausalLM.from_pretrained(folder, output_loading_info=True)
        assert not any(report.values())
        files = set(read(folder / "model.safetensors.index.json")["weight_map"].values())
        assert len(files) > 2 and files == {file.name for file in folder.glob("model*.safetensors")}


@pytest.mark.slow
def test_other_precisions_and_parts_of_ones_own_train_sharded(small):
    bare = [word for word in small if not word.startswith("model.")]
    own = [*bare, "+model.factory._target_=parts.Choosy", "+optim.factory._target_=torch.optim.NAdam"]
    recipes = {
        "own": ([*own, "train.micro_batch=2"], 1e-4),
        "bf16": ([*small, "train.precision=bf16", "train.reduce_dtype=bf16", "data.packing=padded"], 0.03),
        "fp16": ([*bare, "model=stock", theirs("gpt_neox"), "train.precision=fp16"], 0.03),
    }
    for ranks, suffix in [(1, ""), (2, "-2")]:
        keys = ["train.shard=true", "train.stop_at=3"]
        in_one_job([[*recipe, *keys, f"run.dir={name}{suffix}"] for name, (recipe, _) in recipes.items()], ranks)
    for name, (_, tolerance) in recipes.items():
        assert_same_run(name, f"{name}-2", tolerance)
    in_one_job([[*recipes["own"][0], "train.stop_at=3", "run.dir=replicated"]], 2)
    torch.testing.assert_close(weights_of("own-2"), weights_of("replicated"), atol=1e-3, rtol=0)  # with its buffers


def bytes_held(model):
    return sum({p.untyped_storage().data_ptr(): p.untyped_storage().nbytes() for p in model.parameters()}.values())


def block_bytes(loaded):
    return sum(p.nbytes for p in loaded.model.get_blocks()[0].parameters())


@pytest.mark.parametrize("kind", ["ours", "fresh", "trained"])
def test_until_it_is_sharded_a_model_holds_the_matrices_of_one_block(kind):
    config = ModelConfig(layers=8, width=32, ffn=40, tied=False)
    if kind != "ours":
        config = ModelConfig(name=theirs("llama", num_hidden_layers=8).partition("=")[2], weights=kind)
    loaded = create_model(config, 257, 16, may_shard=True)
    whole = sum(p.nbytes for p in loaded.model.parameters())
    assert bytes_held(loaded.model) < whole - 7 * block_bytes(loaded)


def test_experts_are_read_a_tensor_at_a_time(monkeypatch):
    config = ModelConfig(name=theirs("mixtral", num_local_experts=2, num_experts_per_tok=1).partition("=")[2])
    whole, loaded = create_model(config, 257, 16).state_dict(), create_model(config, 257, 16, may_shard=True)
    monkeypatch.setattr(pretrained, "_explaining", None)  # so that transformers' loader, which reads all, would fail
    stored, _ = _stored_weights(loaded, Path("mixtral"))
    torch.testing.assert_close(dict(stored), whole, atol=0, rtol=0)


def test_what_cannot_be_sharded_is_refused_in_one_line(small):
    with pytest.raises(UserError, match=r"train\.bitwise .* train\.shard"):
        compose(["train.bitwise=true", "train.shard=true"])
    run([*small, "train.shard=3"], ranks=2).refused("train.shard=3", "divide")
    own = [*small, "train.shard=2", "+model.factory._target_=parts.Choosy"]
    run([*own, "+model.factory.share=true"], ranks=2).refused("cannot be sharded", "shares a parameter")
    run([*own, "+model.factory.skip=0.3"], ranks=2).refused("the same blocks in every pass")


def test_a_model_with_a_buffer_made_from_a_matrix_is_built_whole(monkeypatch):
    make = transformer.MLP.__init__

    def with_a_mask(self, config):
        make(self, config)
        self.register_buffer("mask", torch.ones_like(self.down_proj.weight))

    monkeypatch.setattr(transformer.MLP, "__init__", with_a_mask)
    model = create_model(ModelConfig(), 257, 16).model
    assert model.model.layers[0].mlp.mask.all() and bytes_held(model) == sum(p.nbytes for p in model.parameters())


@pytest.mark.slow
def test_a_warning_a_kill_in_mid_save_and_a_full_disk_lose_nothing(small, finished):
    recipe = [*small, "train.shard=true", "run.dir=run", "checkpoint.every=2"]

    def with_a_mishap(mishap):
        from codsworth.checkpoint import sharded

        write = sharded.write_shard

        def writing(folder, *arguments):
            if os.environ["RANK"] == "1" and (found := mishap.get(int(folder.name.split(".")[1][5:]))):
                found()
            return write(folder, *arguments)

        sharded.write_shard = writing
        command(recipe)

    def full_disk():
        raise OSError(28, "No space left on device")

    def saved():
        return sorted(int(path.name[5:]) for path in Path("run/checkpoints").glob("step_*"))

    run(lambda: with_a_mishap({4: full_disk}), 2).refused("step_00000004", "space", code=1)
    assert saved() == [2] and not list(Path("run/checkpoints").glob(".*"))
    killed = run(lambda: with_a_mishap({4: functools.partial(signal.raise_signal, signal.SIGKILL)}), 2)
    assert all(killed.codes) and saved() == [2]
    job = Job(lambda: with_a_mishap({4: lambda: until(Path("warned").exists)}), 2)
    until(lambda: len(metrics("run")) >= 4 and "Resuming" in job.output() and list(Path("run/checkpoints").glob(".*")))
    job.signal(signal.SIGUSR1, rank=1)
    Path("warned").touch()
    assert "Stopped on a signal" in job.wait().output and 4 in saved() and saved()[-1] < 8
    run(recipe, 2).ok()
    assert_same_result(finished, "run")


@pytest.mark.slow
def test_memory_that_runs_out_on_one_rank_leads_to_a_smaller_sharded_plan(small):
    recipe = [*small, "train.shard=true", "run.dir=run", "checkpoint.every=2", "train.seq_len=256", "train.steps=4"]

    def squeezed():
        backward, calls = ModelWithLoss.backward, []

        def failing(*arguments):
            calls.append(None)
            if os.environ["RANK"] == "1" and len(calls) == 6:
                torch.empty(1 << 60, dtype=torch.uint8)
            return backward(*arguments)

        ModelWithLoss.backward = failing
        command(recipe)

    run(squeezed, 2).refused("smaller plan", code=3)
    smaller = read("run/plan.json")
    assert smaller["shard"] == 2 and (smaller["micro_batch"] < 4 or smaller["activation_checkpointing"])
    run(recipe, 2).ok()
    assert column("run", "step") == [1, 2, 3, 4] and read("run/plan.json")["micro_batch"] == smaller["micro_batch"]


@pytest.mark.slow
def test_auto_shards_a_model_that_ddp_has_no_room_for(small):
    """The kernel enforces the cap."""
    shape = ["model.layers=24", "model.width=512", "model.ffn=2048", "model.head_dim=128", "train.global_batch=4"]
    recipe = [*small, *shape, "train.seq_len=8", "optim=adamw", "eval.every=2", "eval.max_tokens=8", "run.dir=run"]
    room = 900 << 20  # The weights take 360 MiB, and all that DDP holds four times that.

    def capped(*keys):
        resource.setrlimit(resource.RLIMIT_DATA, (psutil.Process().memory_info().data + room,) * 2)
        command([*recipe, *keys])

    run(lambda: capped("train.shard=false"), 4).refused("data limit")
    run(lambda: capped("train.stop_at=1"), 4).ok()
    run(lambda: capped("train.stop_at=2"), 4).ok()
    assert read("run/plan.json")["shard"] == 4 and column("run", "step") == [1, 2]
    assert [one["after_step"] for one in json.loads(Path("run/provenance.json").read_text())["launches"]] == [0, 1]


@pytest.mark.slow
def test_8b_fits_eight_h100s_and_its_step_sends_what_the_plan_says_among_64_ranks():
    keys = ["model=8b", "train.seq_len=4096", "train.global_batch=256"]
    assert "0 blocks checkpointed, loss chunk 8192, sharded over 8 ranks" in run(["plan", *keys]).ok().output
    sent = run(lambda: traced_step(keys, ranks=64, shard=8)).ok().values[0]
    assert sent.pop("planned") == pytest.approx(sum(size for _, size in sent.values()), rel=0.01)
    calls = {name: count for name, (count, _) in sent.items()}
    # In each of 2 micro-batches, 36 blocks are gathered twice and the rest once. Replicas meet once, as does the norm.
    assert calls["_allgather_base_"] == 2 * 73 and calls["_reduce_scatter_base_"] == 2 * 37
    assert calls["allreduce_"] == 37 + 1 and calls["alltoall_base_"] == 2 * 4  # Muon's 207 stacks take four rounds.


def traced_step(keys, ranks, shard):
    """Rank 0's collectives, with their number and the bytes that they send, on tensors that have only a shape."""
    from bench.fake_ranks import fake_world

    config, sent = compose(keys), {}

    class Traffic(TorchDispatchMode):
        def __torch_dispatch__(self, operation, types, args=(), kwargs=None):
            if any(kind is DTensor for kind in types):
                return NotImplemented
            if operation.namespace == "c10d":
                name = operation.__name__.split(".")[0]
                group = next(dist.ProcessGroup.unbox(one) for one in args if isinstance(one, torch.ScriptObject))
                largest = max(one.nbytes for one in tree_leaves(args) if isinstance(one, torch.Tensor))
                size = largest * (group.size() - 1) / group.size() * (2 if name == "allreduce_" else 1)
                if name == "alltoall_base_":
                    size = sum(args[4][1:]) * args[1].itemsize
                sent[name] = tuple(map(sum, zip(sent.get(name, (0, 0)), (1, size))))
            return operation(*args, **(kwargs or {}))

    with fake_world(ranks) as world:
        mesh = fsdp._mesh(shard, world)  # It needs real tensors.
        fsdp._mesh = lambda *_: mesh
        mode, plan = ComputeMode(world.device, "bf16", gpu=True), Plan(2, 2, 0, 8192, shard)
        with FakeTensorMode(allow_non_fake_inputs=True):
            loaded = construct(config.model, 50304, 4096)
            memory = build_optimizer(loaded, config, mode.dtype, world).memory()
            planned = Footprint(ModelWithLoss(loaded.model), 50304, memory, mode, config, ranks, 8).traffic(plan)
            sharded = fsdp.FullySharded(loaded, mode, plan, config.train, world)
            optimizer = build_optimizer(loaded, config, mode.dtype, world)
            with Traffic():  # train_step, but for reading the norm's value
                sharded.zero_grad()
                for ids in torch.zeros(2, 2, 4096, dtype=torch.long):
                    with mode.autocast():
                        outputs = sharded(ids, ids)
                    sharded.backward(outputs, ids, 1.0)
                sharded.finish_grad_sync()
                sharded.grad_norm()
                optimizer.step()
    return sent | {"planned": planned}
