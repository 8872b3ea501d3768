import os
from contextlib import nullcontext
from pathlib import Path

import pytest
import torch
from harness import command, run

from codsworth import connect
from codsworth.distributed import devices
from codsworth.errors import UserError
from codsworth.tuning import memory

GIB = 2**30


@pytest.fixture
def gpu(stand_in):
    stand_in("nvidia-smi", "echo 'GPU 0: NVIDIA H100 80GB HBM3 (UUID: GPU-0)'")


def no_usable_gpu(patch, cuda, env):
    """`cuda` is the version that torch was built for, if any."""
    patch.setattr(torch.version, "cuda", cuda)
    patch.setattr(torch.cuda, "is_available", lambda: False)
    patch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    for name, value in env.items():
        patch.setenv(name, value)


@pytest.mark.parametrize(("cuda", "advice"), [("13.0", "Check the driver"), (None, "install a CUDA build")])
@pytest.mark.parametrize("env", [{}, {"CUDA_VISIBLE_DEVICES": "1"}, {"SLURM_JOB_ID": "7", "SLURM_JOB_GPUS": "0"}])
def test_a_gpu_that_torch_cannot_use_is_an_error(gpu, monkeypatch, cuda, advice, env):
    no_usable_gpu(monkeypatch, cuda, env)
    with pytest.raises(UserError, match=f"{advice}.*dist.device=cpu"), connect():
        pass


@pytest.mark.parametrize(
    ("env", "device"),
    [
        ({"CUDA_VISIBLE_DEVICES": ""}, "auto"),
        ({"CUDA_VISIBLE_DEVICES": "-1", "SLURM_JOB_ID": "7", "SLURM_JOB_GPUS": "0"}, "auto"),
        ({"SLURM_JOB_ID": "7"}, "auto"),
        ({}, "cpu"),
    ],
)
def test_a_gpu_that_is_hidden_not_granted_or_not_wanted_is_left_alone(gpu, monkeypatch, env, device):
    no_usable_gpu(monkeypatch, "13.0", env)
    with connect(device=device) as world:
        assert world.device.type == "cpu"


def test_a_broken_driver_is_known_by_its_device_files(stand_in, monkeypatch):
    stand_in("nvidia-smi", "echo 'Failed to initialize NVML: Driver/library version mismatch'; exit 18")
    monkeypatch.setattr(devices, "DEVICE_FILES", Path())
    no_usable_gpu(monkeypatch, "13.0", {})
    with connect() as world:
        assert world.device.type == "cpu"
    Path("nvidia0").touch()
    with pytest.raises(UserError, match="has GPUs"), connect():
        pass
    monkeypatch.setenv("SLURM_JOB_GPUS", "0")
    Path("nvidia0").unlink()
    with pytest.raises(UserError, match="cannot use them"), connect():
        pass


def test_one_rank_with_a_broken_gpu_ends_all_with_one_message(gpu, small):
    def launched():
        if os.environ["RANK"] == "1":
            no_usable_gpu(pytest.MonkeyPatch(), "13.0", {})
        command(small)

    run(launched, ranks=2).refused("cannot use them")


def test_granted_gpus_that_are_not_there_get_a_warning_from_a_cpu_build(stand_in, monkeypatch, warned):
    stand_in("nvidia-smi", "exit 6")
    no_usable_gpu(monkeypatch, None, {"SLURM_JOB_GPUS": "0"})
    monkeypatch.setattr(devices, "DEVICE_FILES", Path())
    with connect():
        assert "granted GPUs" in warned[0]


def test_a_gpu_that_the_build_has_no_kernels_for_is_an_error(monkeypatch):
    def launch_kernel(*_, **__):
        raise RuntimeError("CUDA error: no kernel image is available for execution on the device\nSearch for ...")

    monkeypatch.setattr(torch.accelerator, "set_device_index", lambda _: None)
    monkeypatch.setattr(torch, "ones", launch_kernel)
    with pytest.raises(UserError, match=r"cannot use cuda:0 .* no kernel image .* built for it"):
        devices.set_device(torch.device("cuda:0"))


def test_mps_is_refused_where_there_is_none_and_for_several_ranks(small):
    def without_mps():
        torch.mps.is_available = lambda: False
        command([*small, "dist.device=mps"])

    run(without_mps).refused("no mps device")
    run([*small, "dist.device=mps"], ranks=2).refused("mps serves one rank")


def test_mps_is_used_only_when_asked_for_and_has_a_budget(monkeypatch):
    monkeypatch.setattr(devices, "set_device", lambda _: None)
    monkeypatch.setattr(torch.mps, "is_available", lambda: True)
    monkeypatch.setattr(torch.mps, "empty_cache", lambda: None)
    monkeypatch.setattr(torch.mps, "recommended_max_memory", lambda: GIB // 2)
    monkeypatch.setattr(torch.mps, "driver_allocated_memory", lambda: GIB // 4)
    with connect() as world:
        assert world.device.type == "cpu"
    with connect(device="mps") as world:
        assert (world.device.type, world.roster[0].device) == ("mps", "mps")
        assert memory.tightest_budget(world, None) == memory.Budget(memory.usable_on_gpu(GIB // 4), "free GPU memory")
        assert memory.tightest_budget(world, "256MiB") == memory.Budget(memory.usable_on_gpu(0), "train.memory_limit")


def test_an_unknown_device_is_refused():
    with pytest.raises(UserError, match="must be 'auto', 'cpu' or 'mps'"), connect(device="cuda"):
        pass


@pytest.mark.parametrize(
    ("hip", "env", "is_refused"),
    [("7.1", {}, True), (None, {"SLURM_JOB_ID": "7", "SLURM_JOB_GPUS": "0"}, True), (None, {}, False)],
    ids=["a ROCm build", "granted", "a laptop's graphics"],
)
def test_an_amd_gpu_that_torch_cannot_use_is_never_passed_over_in_silence(monkeypatch, warned, hip, env, is_refused):
    no_usable_gpu(monkeypatch, None, env)
    monkeypatch.setattr(torch.version, "hip", hip)
    monkeypatch.setattr(devices, "DEVICE_FILES", Path())
    Path("kfd").touch()
    with pytest.raises(UserError, match="ROCm") if is_refused else nullcontext(), connect():
        assert "ROCm" in warned[0]


@pytest.mark.parametrize("name", ["PYTORCH_ALLOC_CONF", "PYTORCH_CUDA_ALLOC_CONF", "PYTORCH_HIP_ALLOC_CONF"])
def test_the_users_allocator_settings_stand(monkeypatch, name):
    monkeypatch.setattr(os, "environ", {name: "backend:cudaMallocAsync"})
    memory.steady_allocator()
    assert [value for key, value in os.environ.items() if "PYTORCH" in key] == ["backend:cudaMallocAsync"]


def test_a_limit_on_locked_memory_is_no_reason_for_a_smaller_plan():
    locked = "NCCL error: unhandled system error\nCall to ibv_reg_mr failed with error Cannot allocate memory"
    assert not memory.is_out_of_memory(torch.distributed.DistBackendError(locked))
    assert memory.is_out_of_memory(torch.distributed.DistBackendError("NCCL error\nCuda failure 2 'out of memory'"))
