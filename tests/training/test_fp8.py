"""fp8, emulated on the CPU. Meta tensors are held to CUDA's rules for layout and size, which the CPU does not have."""

import sys
from collections import Counter
from pathlib import Path

import pytest
import torch
import transformers
from harness import SMALL, assert_same_run, column, compose, read, run, same_weights, weights_of
from models import fresh_model
from torch.utils._python_dispatch import TorchDispatchMode

from codsworth.data.tokenizer import load_tokenizer
from codsworth.model.creation import construct
from codsworth.model.loss import ModelWithLoss
from codsworth.training import fp8
from codsworth.tuning import hardware
from codsworth.tuning.footprint import Footprint, OptimizerMemory
from codsworth.tuning.hardware import ComputeMode

FP8 = "train.precision=fp8"
CPU = torch.device("cpu")


@pytest.mark.parametrize(("ranks", "layout"), [(1, []), (2, []), (2, ["train.shard=true"])])
def test_it_follows_fp32_and_resumes_exactly(small, finished, ranks, layout):
    for folder, stop in (("whole", "null"), ("broken", 3), ("broken", "null")):
        keys = [FP8, *layout, "train.activation_checkpointing=1", f"run.dir={folder}", f"train.stop_at={stop}"]
        assert "fp8 covers 14 of the blocks' 14" in run([*small, *keys], ranks).ok().output
    assert_same_run("whole", finished, tolerance=0.03)
    assert same_weights("whole", "broken")


def test_it_is_not_bf16_but_its_scores_and_checkpoints_are(small):
    for precision in ("fp8", "bf16"):
        run([*small, f"train.precision={precision}", f"run.dir={precision}"]).ok()
    assert column("fp8", "loss")[0] != column("bf16", "loss")[0]
    run(["eval", "eval.model=fp8", "train.precision=bf16", "eval.output=scores.json"]).ok()
    assert read("scores.json")["val"]["val_loss"] == pytest.approx(column("fp8", "val_loss")[-1], abs=1e-5)
    load = transformers.AutoModelForCausalLM.from_pretrained
    model, report = load("fp8/checkpoints/latest", output_loading_info=True)
    assert type(model).__name__ == "Qwen3ForCausalLM" and not any(report.values())
    assert {tensor.dtype for tensor in weights_of("fp8").values()} == {torch.float32}


def test_bitwise_mode_holds_on_any_number_of_ranks(small):
    for ranks in (1, 2):
        run([*small, FP8, "train.bitwise=true", "train.steps=3", f"run.dir={ranks}"], ranks).ok()
    assert same_weights("1", "2") and not any(column("1", "skipped"))


def test_a_transformers_model_follows_fp32(small):
    shape = {"hidden_size": 32, "intermediate_size": 48, "num_hidden_layers": 2, "num_attention_heads": 2}
    torch.manual_seed(0)
    settings = transformers.Qwen2Config(vocab_size=320, num_key_value_heads=1, **shape)
    transformers.Qwen2ForCausalLM(settings).save_pretrained("base")
    load_tokenizer("bytes").save(Path("base"))
    for precision in ("fp8", "fp32"):
        keys = ["model=pretrained", "model.name=base", f"train.precision={precision}", f"run.dir={precision}"]
        run([*small, *keys]).ok()
    assert_same_run("fp8", "fp32", tolerance=0.01)
    assert weights_of("fp8").keys() == weights_of("fp32").keys()


@pytest.mark.parametrize("tokens", [(1, 2), (3, 7), (2, 64)])
def test_a_gpu_gets_the_large_matmuls_in_layouts_that_cuda_accepts(tokens):
    class Matmuls(TorchDispatchMode):
        def __torch_dispatch__(self, operation, types, args=(), kwargs=None):
            if any(kind is not torch.Tensor for kind in types):
                return NotImplemented  # torchao's tensors first say what they come to.
            if operation is torch.ops.aten._scaled_mm.default:
                seen[args[0].dtype, args[1].dtype] += 1
            return operation(*args, **(kwargs or {}))

    seen = Counter()
    e4m3, e5m2 = torch.float8_e4m3fn, torch.float8_e5m2
    with torch.device("meta"):
        with pytest.raises(RuntimeError, match="divisible by 16"):  # So these tensors do have the rules.
            odd = torch.empty(16, 7, dtype=e4m3)
            torch._scaled_mm(odd, odd.T, torch.ones(()), torch.ones(()))
        model = construct(compose(["model=350m", "model.layers=1"]).model, 320, 64).model.bfloat16()
        fp8.convert_to_fp8(model, ComputeMode(CPU, "fp8", gpu=True))
        with Matmuls():
            stream = torch.empty(*tokens, 1024, dtype=torch.bfloat16, requires_grad=True)
            angles = stream.new_empty(*tokens, 1, 128)
            model.get_blocks()[0](stream, angles, angles, None).sum().backward()
    assert seen == {(e4m3, e4m3): 3, (e5m2, e4m3): 6}  # the MLP's three, and their two gradients each


@pytest.mark.slow
def test_the_plan_counts_the_weights_copies_once_and_not_for_each_sequence(monkeypatch):
    monkeypatch.setattr(fp8, "SMALLEST_ON_GPU", 0)
    mode = ComputeMode(CPU, "fp8", compiled=True, gpu=True)

    def block(seq_len):
        cfg = compose(["model.layers=1", f"train.seq_len={seq_len}"])
        fp8.convert_to_fp8(model := fresh_model(cfg.model, 320).model, mode)
        return Footprint(ModelWithLoss(model), 320, OptimizerMemory(0, 0, 0), mode, cfg, 1, seq_len).block

    assert block(128) == pytest.approx(4 * block(32), rel=0.02)


def test_what_cannot_gain_is_refused(small, monkeypatch):
    run([*small, FP8, "model.width=24"]).refused("multiples of 16", "bf16")
    run(["plan", "model=124m", FP8]).refused("would change nothing")
    run(["plan", "model=1b", FP8, "plan.card=A100-80"]).refused("A100-80 has no fp8 units")
    monkeypatch.setitem(sys.modules, "torchao.float8", None)
    run([*small, FP8]).refused("[fp8] extra")

    cards = {"A100": (8, 0), "RTX3090": (8, 6), "L40": (8, 9), "H100": (9, 0)}
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda device: list(cards.values())[device.index])
    assert [hardware.has_fp8(torch.device("cuda", index)) for index in range(4)] == [False, False, True, True]
    monkeypatch.setattr(hardware, "has_fp8", lambda device: False)
    run([*small, FP8]).refused("has no fp8 units")


def test_bench_knows_it():
    run(["bench", *SMALL, FP8, "bench.steps=1", "bench.output=bench.json"]).ok()
    assert read("bench.json")["hardware"]["precision"] == "fp8"
