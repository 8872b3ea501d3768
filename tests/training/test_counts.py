"""What a step costs a GPU, held by counting: on CPU tensors, with the GPU's choices, in worlds of fake ranks."""

import functools
from collections import Counter
from types import SimpleNamespace

import pytest
import torch
import torch.distributed as dist
from harness import SMALL, assert_same_run, column, command, compose, run
from torch.utils._python_dispatch import TorchDispatchMode

from codsworth.config.stages import stage_at
from codsworth.data.dataset import Batch, load_micro_batches
from codsworth.model.creation import create_model
from codsworth.model.loss import ModelWithLoss
from codsworth.tools.bench import RandomDataset
from codsworth.training import parallel
from codsworth.training.bitwise import BitwiseParallel
from codsworth.training.optim import build_optimizer
from codsworth.training.trainer import Trainer
from codsworth.tuning.footprint import count_activations
from codsworth.tuning.hardware import ComputeMode
from codsworth.tuning.plan import Plan

WAITS = {torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape}
CPU = torch.device("cpu")


class Log(TorchDispatchMode):
    """Every operation, with the host's waits and its talk with other hosts among them."""

    def __init__(self):
        super().__init__()
        self.events = []
        self.sent = 0  # bytes, apart from the gradients

    def __torch_dispatch__(self, operation, types, args=(), kwargs=None):
        self.events.append("wait" if WAITS & set(operation.tags) else operation.__name__.split(".")[0])
        if operation.namespace == "c10d" and self.events[-1] != "allreduce_":
            self.sent += sum(tensor.nbytes for tensor in torch.utils._pytree.tree_leaves(args[0]))
        return operation(*args, **(kwargs or {}))


class OverFakeRanks(torch.nn.parallel.DistributedDataParallel):
    """The fake group's futures hold no tensor, and DDP needs one."""

    def __init__(self, *args, **kwargs):
        def reduce(_, bucket):
            return dist.all_reduce(bucket.buffer(), async_op=True).get_future().then(lambda _: bucket.buffer())

        super().__init__(*args, **kwargs)
        self.register_comm_hook(None, reduce)


def as_on_a_gpu(ranks, *overrides, compiled=False, log=None):
    """Rank 0's trainer, and its batches of two micro-batches of two rows."""
    from torch.testing._internal.distributed.fake_pg import FakeStore

    dist.init_process_group("fake", rank=0, world_size=ranks, store=FakeStore())
    torch.Tensor.new_empty = torch.Tensor.new_zeros  # The fake ranks send nothing into it.
    parallel.DistributedDataParallel = OverFakeRanks
    config = compose([*SMALL, f"train.global_batch={4 * ranks}", *overrides])
    world = SimpleNamespace(rank=0, world_size=ranks, device=CPU, progress=int)
    world.sum = lambda numbers: (log and log.events.append("control"), [int(number) for number in numbers])[1]
    mode, plan = ComputeMode(CPU, "bf16", compiled, gpu=True), Plan(2, 2, 0, 32)
    loaded = create_model(config.model, 320, config.train.seq_len)
    model = (BitwiseParallel if config.train.bitwise else parallel.DataParallel)(
        loaded, mode, plan, config.train, world
    )
    trainer = Trainer(model, build_optimizer(loaded, config, mode.dtype, world), None, config, world)
    dataset = RandomDataset(8 * ranks, config.train.seq_len, 320)
    loader = load_micro_batches(dataset, stage_at(config, 1), 0, config, plan.micro_batch, compiled, world)
    return trainer, [Batch(micro_batches, 128 * ranks) for micro_batches in loader]


def events_of_a_step(ranks, *overrides):
    log, tolist = Log(), torch.Tensor.tolist
    trainer, batches = as_on_a_gpu(ranks, *overrides, log=log)
    trainer.train_step(1, batches[0], 0.1)
    torch.Tensor.tolist = lambda tensor: (log.events.append("wait"), tolist(tensor))[1]  # On CPU it is no operation.
    with log:
        trainer.finish_step(batches[1], trainer.train_step(2, batches[1], 0.1), 0, [False, False])
    return log.events, len(trainer.optimizer.optimizers[0].stacks)


def counting_graphs():
    """Makes the compiler note each graph and run it as it is. The probe's own backend is left alone."""
    from codsworth.tuning import hardware

    graphs, compile = [], torch.compile
    hardware.compiler_problem = lambda device: None

    def note(graph, _inputs):
        graphs.append(str(graph.graph))
        return graph.forward

    torch._dynamo.register_backend(note, "note")  # By name, since DDP cuts a graph only for a backend that allows it.
    torch.compile = functools.partial(compile, backend="note")
    return graphs


@pytest.mark.parametrize("ranks", [8, 64])
@pytest.mark.parametrize("extra", [[], ["data.mask_documents=true", "train.precision=bf16", "optim.clip=0.001"]])
def test_a_step_waits_once_and_talks_once_while_the_device_updates(ranks, extra):
    events, stacks = run(lambda: events_of_a_step(ranks, "model.layers=24", *extra)).ok().values[0]
    counts = Counter(events)
    assert counts["wait"] == counts["control"] == 1 and events[-1] == "control"
    assert events.index("_fused_adamw_") > events.index("wait")
    assert counts["allreduce_"] == 1  # This model fills one of DDP's buckets, which the last micro-batch alone sends.
    assert counts["broadcast_"] == stacks > 16


@pytest.mark.parametrize("ranks", [3, 8, 256])
def test_muon_sends_each_update_once_with_no_padding_as_the_plan_says(ranks):
    def sent():
        log = Log()
        trainer, batches = as_on_a_gpu(ranks, "model.layers=24")
        trainer.train_step(1, batches[0], 0.1)
        with log:
            trainer.train_step(2, batches[1], 0.1)
        return log.sent, trainer.optimizer.memory().muon // 2  # in bf16

    updates, planned = run(sent).ok().values[0]
    assert updates == planned


def test_muon_computes_a_round_while_the_last_one_travels():
    events, _ = run(lambda: events_of_a_step(8, "model.layers=24")).ok().values[0]
    sent = [index for index, event in enumerate(events) if event == "broadcast_"][::8]  # each round's first
    first_use = events.index("_foreach_add_", sent[0])
    assert len(sent) == 3 and sent[1] < first_use < sent[2] and "baddbmm" in events[sent[0] : sent[1]]


def test_bitwise_mode_converts_in_as_few_calls_at_any_depth():
    def conversions(layers):
        events, _ = run(lambda: events_of_a_step(8, "train.bitwise=true", f"model.layers={layers}")).ok().values[0]
        return [events.count(name) for name in ("aminmax", "allreduce_", "wait", "control")]

    assert conversions(2) == conversions(12) == [2, 1, 1, 1]


@pytest.mark.parametrize("ranks", [8, 64])
@pytest.mark.slow
def test_under_ddp_all_blocks_share_one_whole_graph(ranks):
    def counted():
        graphs = counting_graphs()
        # Wide enough that DDP's buckets would cut a block in three.
        wide = ["model.width=1024", "model.ffn=3072", "train.seq_len=4", "optim=adamw"]
        trainer, batches = as_on_a_gpu(ranks, *wide, compiled=True)
        for step in (1, 2):
            trainer.train_step(step, batches[step - 1], 0.1)
        return ["softmax" if "log_softmax" in graph else graph.count("_nn.linear") for graph in graphs]

    assert run(counted).ok().values == [[7, "softmax"]]


@pytest.mark.parametrize(
    ("extra", "most"),
    [([], 2), (["data.mask_documents=true", "train.activation_checkpointing=1"], 2), (["data.packing=padded"], 5)],
)
@pytest.mark.slow
def test_training_and_validation_each_compile_once_for_a_width_and_nothing_else_does(small, extra, most):
    def counted():
        graphs = counting_graphs()
        command([*small, "train.compile=true", "train.micro_batch=4", "eval.every=2", "run.dir=compiled", *extra])
        return len(graphs)

    assert 2 <= run(counted).ok().values[0] <= most
    run([*small, "run.dir=eager", *extra]).ok()
    assert_same_run("compiled", "eager")
    assert column("compiled", "val_loss")[-1] == pytest.approx(column("eager", "val_loss")[-1], abs=1e-4)


@pytest.mark.parametrize(("ranks", "extra"), [(1, []), (2, []), (2, ["train.shard=true"])])
@pytest.mark.slow
def test_fp8_has_one_graph_for_all_blocks_and_validation_has_another(small, finished, ranks, extra):
    def counted():
        graphs = counting_graphs()
        command([*small, "train.compile=true", "train.precision=fp8", "run.dir=run", *extra])
        return [("float8" in graph, graph.count("_nn.linear")) for graph in graphs]

    assert run(counted, ranks).ok().values[0] == [(True, 0), (False, 7)]
    assert_same_run("run", finished, tolerance=0.03)


@pytest.mark.slow
def test_every_run_of_a_sweep_is_compiled(small):
    def counted():
        import torch._dynamo

        graphs, torch._dynamo.config.recompile_limit = counting_graphs(), 1
        command([*small, "-m", "train.compile=true", "train.stop_at=1", "model.ffn=16,24"])
        return len(graphs)

    assert run(counted).ok().values == [2]


def saved_by_blocks(module, length):
    """The activations that the blocks keep for one row, by storage."""
    weights = {p.untyped_storage().data_ptr() for p in module.parameters()}
    kept, inside, ids = {}, [], torch.zeros(1, length, dtype=torch.long)

    def pack(tensor):
        if inside and tensor.untyped_storage().data_ptr() not in weights:
            kept[tensor.untyped_storage().data_ptr()] = tensor
        return tensor

    module.model.model.layers[0].register_forward_pre_hook(lambda *_: inside.append(True))
    module.model.model.norm.register_forward_pre_hook(lambda *_: inside.clear())
    with torch.autograd.graph.saved_tensors_hooks(pack, lambda tensor: tensor), torch.autocast("cpu"):
        module(ids, ids)
    return list(kept.values())


def test_in_bf16_no_activation_of_a_streams_size_is_kept_in_fp32():
    module = ModelWithLoss(create_model(compose(SMALL).model, 320, 256).model, torch.bfloat16)
    large = [tensor for tensor in saved_by_blocks(module, 256) if tensor.numel() >= 256 * 16]
    assert len(large) > 20 and {tensor.dtype for tensor in large} == {torch.bfloat16}


@pytest.mark.slow
def test_the_plan_counts_what_really_compiled_blocks_keep():
    def counted():
        shape = compose(["model=30m", "model.layers=1", "model.ffn=1152"]).model
        module, mode = ModelWithLoss(create_model(shape, 320, 2048).model), ComputeMode(CPU, "bf16", True, gpu=True)
        planned = count_activations(module, mode, 2048, masked=False)
        module.model.model.layers[0].forward = torch.compile(module.model.model.layers[0].forward)
        return planned, sum(tensor.untyped_storage().nbytes() for tensor in saved_by_blocks(module, 2048))

    planned, kept = run(counted).ok().values[0]
    assert planned.blocks == pytest.approx(kept, rel=0.05) and kept < 0.95 * planned.eager_blocks
