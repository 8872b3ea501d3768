import functools
from types import SimpleNamespace

import pytest
from harness import assert_same_run, column, command, read, run, same_weights

from codsworth.config.schema import TrainConfig
from codsworth.training.fp16 import GROWTH_INTERVAL, Fp16Trainer
from codsworth.training.trainer import Trainer
from codsworth.tuning import hardware as chips
from codsworth.tuning.hardware import choose_precision


def test_auto_goes_by_what_the_hardware_has():
    cards = {"P100": (6, 0), "V100": (7, 0), "T4": (7, 5), "A100": (8, 0), "RTX5090": (12, 0)}
    assert [chips.gpu_precision(one) for one in cards.values()] == ["fp32", "fp16", "fp16", "bf16", "bf16"]
    cpus = [("GenuineIntel", True, False), ("GenuineIntel", True, True), ("AuthenticAMD", True, False)]
    cpus += [("AuthenticAMD", False, False), (None, False, False)]
    assert [chips.cpu_precision(*one) for one in cpus] == ["fp32", "bf16", "bf16", "fp32", "fp32"]
    assert choose_precision(TrainConfig(), ["bf16", "fp16"]) == "fp16"
    assert choose_precision(TrainConfig(), ["bf16", "fp32"]) == "fp32"
    assert choose_precision(TrainConfig(bitwise=True), ["fp16"]) == "fp32"


def test_a_resumed_run_keeps_the_precision_that_it_began_with(small):
    def on_hardware_with(fastest, *overrides):
        def job():
            chips.fastest_precision = lambda device: fastest
            command(
                [
                    *small,
                    "train.precision=auto",
                    "model.width=128",
                    "train.global_batch=2",
                    "eval.max_tokens=64",
                    *overrides,
                ]
            )

        return run(job).ok().output

    on_hardware_with("bf16", "run.dir=whole")
    on_hardware_with("bf16", "run.dir=moved", "train.stop_at=3")
    assert "bf16, eager" in on_hardware_with("fp32", "run.dir=moved") and same_weights("whole", "moved")
    assert "fp32, eager" in on_hardware_with("fp32", "run.dir=new")
    assert "fp32, eager" in on_hardware_with("bf16", "run.dir=narrow", "model.width=64")


def test_fp16_follows_fp32_drops_no_batch_and_resumes_its_scale(small, finished):
    def from_too_large_a_scale(*overrides):
        Fp16Trainer.loss_scale = 2.0**30
        command([*small, "train.precision=fp16", *overrides])

    for keys in (["run.dir=whole"], ["run.dir=broken", "train.stop_at=3"], ["run.dir=broken"]):
        run(functools.partial(from_too_large_a_scale, *keys), ranks=2).ok()
    assert_same_run("whole", finished, tolerance=0.01)
    assert column("whole", "grad_norm") == pytest.approx(column(finished, "grad_norm"), rel=0.02)
    assert column("whole", "loss") != column(finished, "loss") and not any(column("whole", "skipped"))
    assert 1 < column("whole", "loss_scale")[-1] < 2**24
    states = [read(f"{folder}/checkpoints/latest/state.json")["parts"]["trainer"] for folder in ("whole", "broken")]
    assert same_weights("whole", "broken") and states[0] == states[1] and states[0]["loss_scale"]


def test_the_loss_scale_falls_at_once_and_grows_slowly(monkeypatch):
    trainer, tried, bearable = object.__new__(Fp16Trainer), [], 0
    trainer.model, trainer.loss_scale = SimpleNamespace(), 32.0

    def attempt(*_):
        tried.append(trainer.model.loss_scale)
        return SimpleNamespace(record={"skipped": "non-finite"} if tried[-1] > bearable else {})

    monkeypatch.setattr(Trainer, "train_step", attempt)
    assert trainer.train_step(1, None, 1).record["skipped"] and tried == [32, 8, 2, 1] and trainer.loss_scale == 32
    bearable = 16
    for step in range(GROWTH_INTERVAL):
        trainer.train_step(step, None, 1)
    assert trainer.loss_scale == 8
    trainer.train_step(1, None, 1)
    assert trainer.loss_scale == 16
