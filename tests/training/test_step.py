import functools
import math
from pathlib import Path

import pytest
import torch
from harness import assert_same_run, column, command, metrics, run, same_weights
from torch.utils._python_dispatch import TorchDispatchMode

from codsworth import connect
from codsworth.config.schema import ScheduleConfig
from codsworth.training.muon import Muon, orthogonalize
from codsworth.training.optimizers import AdamW
from codsworth.training.schedule import rate_share


@pytest.mark.parametrize("shape", [(3, 16, 16), (2, 16, 64), (2, 64, 16), (1, 24, 16)])
def test_orthogonalizing_is_the_quintic_on_singular_values(shape):
    torch.manual_seed(0)
    stack = torch.randn(shape)
    left, values, right = torch.linalg.svd(stack.double() / stack.norm(dim=(1, 2), keepdim=True), full_matrices=False)
    for _ in range(5):
        values = 3.4445 * values - 4.7750 * values**3 + 2.0315 * values**5
    torch.testing.assert_close(orthogonalize(stack).double(), left * values[:, None] @ right, atol=1e-4, rtol=0)


def test_the_optimizers_agree_with_torchs():
    torch.manual_seed(0)
    start, grads = torch.randn(24, 16), torch.randn(3, 24, 16)

    def moved(create):
        matrix = start.clone().requires_grad_()
        optimizer = create([matrix])
        for grad in grads:
            matrix.grad = grad.clone()
            optimizer.step()
        return matrix.detach() - start

    ours = moved(lambda p: AdamW([{"params": p, "lr": 0.1, "weight_decay": 0.1}], (0.8, 0.95), 1e-8))
    torch.testing.assert_close(ours, moved(lambda p: torch.optim.AdamW(p, 0.1, (0.8, 0.95), weight_decay=0.1)))
    with connect(device="cpu") as world:
        ours = moved(lambda p: Muon(p, 0.1, 0.1, 0.95, torch.float32, world))
    torch.testing.assert_close(
        ours, moved(lambda p: torch.optim.Muon(p, 0.1, 0.1, 0.95)), atol=5e-3, rtol=0
    )  # torch's is bf16


def test_schedules():
    wsd, cosine = ScheduleConfig(warmup=2, decay=0.3), ScheduleConfig("cosine", warmup=1, floor=0.1)
    assert [rate_share(wsd, 10, step) for step in range(1, 11)] == [0.5, 1, 1, 1, 1, 1, 1, 0.75, 0.5, 0.25]
    assert [rate_share(cosine, 4, step) for step in (1, 3)] == pytest.approx([1, 0.55])
    assert all(0 < rate_share(one, 1, 1) <= 1 for one in (wsd, cosine, ScheduleConfig()))


def test_any_torch_optimizer_plugs_in_and_resumes(small):
    def with_nadam(*overrides):
        from codsworth.training.optimizers import OPTIMIZERS

        OPTIMIZERS["nadam"] = lambda groups, *_: [torch.optim.NAdam(groups)]
        command([*small, "optim.name=nadam", *overrides])

    run(lambda: with_nadam("run.dir=whole")).ok()
    run(lambda: with_nadam("run.dir=broken", "train.stop_at=3")).ok()
    run(lambda: with_nadam("run.dir=broken")).ok()
    assert same_weights("whole", "broken")


def test_an_untied_head_is_reduced_though_autograd_never_sees_its_gradient(small):
    for ranks in (1, 3):
        run([*small, "model.tied=false", "train.micro_batch=2", f"run.dir={ranks}"], ranks).ok()
    assert_same_run("1", "3")
    assert column("3", "grad_norm") == pytest.approx(column("1", "grad_norm"), rel=1e-4)


def test_gradients_sync_once_and_the_host_never_waits_in_a_micro_batch(small):
    def watched():
        from codsworth.training.step import Trainer

        backward, seen = Trainer.backward, []

        class Watch(TorchDispatchMode):
            def __torch_dispatch__(self, operation, types, args=(), kwargs=None):
                seen.append(operation)
                return operation(*args, **(kwargs or {}))

        def watching(*args):
            seen.clear()
            with Watch():
                return backward(*args)

        Trainer.backward = watching
        command([*small, "train.micro_batch=2", "data.packing=padded", "data.mask_documents=true"])
        waits = {torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape}
        return [str(op) for op in seen if waits & set(op.tags)], sum("allreduce" in str(op) for op in seen)

    assert run(watched, ranks=2).ok().values == [([], 1)] * 2


@pytest.mark.parametrize("extra", [[], ["data.mask_documents=true", "train.activation_checkpointing=1"]])
def test_all_blocks_share_one_graph_that_is_never_recompiled(small, extra):
    def counted():
        from codsworth.training import execution

        graphs, compile = [], torch.compile
        execution._compiler_problem = lambda device: None
        torch.compile = functools.partial(
            compile, backend=lambda graph, _: graphs.append(graph) or graph.forward, fullgraph=True
        )
        command([*small, "train.compile=true", "train.micro_batch=4", "eval.every=2", "run.dir=compiled", *extra])
        return len(graphs)

    done = run(counted).ok()
    assert done.values == [1], done.output
    run([*small, "run.dir=eager", *extra]).ok()
    assert_same_run("compiled", "eager")


def test_every_run_of_a_sweep_is_compiled(small):
    def counted():
        import torch._dynamo

        from codsworth.training import execution

        graphs, torch._dynamo.config.recompile_limit = [], 1
        execution._compiler_problem = lambda device: None
        torch.compile = functools.partial(torch.compile, backend=lambda graph, _: graphs.append(graph) or graph.forward)
        command([*small, "-m", "train.compile=true", "train.stop_at=1", "model.ffn=16,24"])
        return len(graphs)

    assert run(counted).ok().values == [2]


@pytest.mark.slow
def test_a_compiled_run_matches_eager_and_resumes_exactly(small, finished):
    for folder, stop in (("whole", "null"), ("broken", 3), ("broken", "null")):
        assert (
            "compiled"
            in run([*small, "train.compile=true", f"run.dir={folder}", f"train.stop_at={stop}"], 2).ok().output
        )
    assert_same_run("whole", finished)
    assert same_weights("whole", "broken")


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
        from codsworth.training.step import Trainer

        backward = Trainer.backward

        def poisoning(trainer, step, batch):
            bad = step in steps and trainer.world.rank == trainer.world.world_size - 1
            hook = trainer.objective.model.model.norm.register_full_backward_hook(
                lambda _module, grads, _: (grads[0] * (factor if bad else 1),)
            )
            losses = backward(trainer, step, batch)
            hook.remove()
            return losses

        Trainer.backward = poisoning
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


def test_a_sweep_goes_on_after_a_run_diverges(small):
    run([*small, "-m", "optim.lr=1e30,0.02", "run.dir=sweep"], ranks=2).refused("in a row", "Finished", code=1)
    assert len(list(Path("sweep").glob("*/summary.json"))) == 1


def test_skipping_spikes_resumes_exactly(small):
    recipe = [*small, "train.steps=16", "train.skip_spikes=5"]
    for folder, stop in (("whole", "null"), ("broken", 12), ("broken", "null")):
        run(poisoned([*recipe, f"run.dir={folder}", f"train.stop_at={stop}"], {14}, 100)).ok()
    assert [record["step"] for record in metrics("broken") if "skipped" in record] == [14]
    assert same_weights("whole", "broken")
