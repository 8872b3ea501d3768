"""Which device and cores this rank may use."""

import os
import socket
import subprocess
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

import torch
from loguru import logger

from codsworth.distributed import cgroups
from codsworth.distributed.launch import Launch
from codsworth.distributed.roster import Arrival
from codsworth.errors import UserError, first_line

DEVICE_FILES = Path("/dev")
OR_THE_CPU = "To use the CPU, set dist.device=cpu, or hide the GPU with CUDA_VISIBLE_DEVICES=-1."


def describe_rank(launch: Launch, device: str) -> Arrival:
    """A problem goes into the description, so that all ranks hear of it and none is left waiting."""
    host = socket.gethostname()
    on_cpu = Arrival(launch.node, host, launch.local_rank, allowed_cpus())
    if device == "cpu":
        return on_cpu
    if device == "mps":
        return replace(on_cpu, device_type="mps", problem=_mps_problem(launch))
    if torch.cuda.is_available():
        gpus = [str(torch.cuda.get_device_properties(index).uuid) for index in range(torch.cuda.device_count())]
        return replace(on_cpu, device_type="cuda", gpus=gpus)
    if problem := _cuda_problem(launch, host):
        return replace(on_cpu, problem=problem)
    if launch.gpus == "granted" and launch.rank == 0:
        logger.warning("This job was granted GPUs, but this torch has no CUDA and uses the CPU. Install a CUDA build.")
    return on_cpu


def select(device: torch.device) -> None:
    """Make `device` the current one, and run a kernel on it: torch also lists GPUs that its build has no code for."""
    if device.type == "cpu":
        return
    try:
        if device.index is not None:
            torch.accelerator.set_device_index(device)
        torch.ones(1, device=device).item()
    except RuntimeError as error:
        raise UserError(
            f"torch {torch.__version__} cannot use {device} on {socket.gethostname()}: {first_line(error)}. "
            f"Check that the GPU is free and that this torch is built for it. {OR_THE_CPU}"
        ) from error


def _mps_problem(launch: Launch) -> str | None:
    if launch.world_size > 1:
        return f"The device mps serves one rank, and {launch.world_size} were started. Start a single process."
    if not torch.mps.is_available():
        return "torch finds no mps device, which takes a Mac with Apple silicon. Ask for the device auto or cpu."
    return None


def _cuda_problem(launch: Launch, host: str) -> str | None:
    """Why it would be a mistake to go on with the CPU, now that torch has found no GPU."""
    if launch.gpus == "withheld":
        return None
    if torch.version.cuda and (launch.gpus == "granted" or _has_nvidia_gpu()):
        subject = f"This job was granted GPUs on {host}" if launch.gpus == "granted" else f"{host} has GPUs"
        return (
            f"{subject}, but torch (built for CUDA {torch.version.cuda}) cannot use them. "
            f"Check the driver with nvidia-smi, and install a torch that matches it. {OR_THE_CPU}"
        )
    if not torch.version.cuda and _has_nvidia_gpu():
        return f"{host} has GPUs, but torch {torch.__version__} has no CUDA. Install a CUDA build. {OR_THE_CPU}"
    return None


def _has_nvidia_gpu() -> bool:
    """A broken driver still has its device files. One that nothing has used yet has none, but lists its GPUs."""
    if any(DEVICE_FILES.glob("nvidia[0-9]*")):
        return True
    with suppress(OSError, subprocess.SubprocessError):
        return subprocess.run(["nvidia-smi", "-L"], capture_output=True, timeout=30).stdout.startswith(b"GPU ")
    return False


def allowed_cpus() -> list[int]:
    return sorted(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else list(range(os.cpu_count() or 1))


def core_share(launch: Launch, arrivals: Sequence[Arrival]) -> int:
    """The cores that this rank may use, divided among the ranks that may use them too."""
    own = arrivals[launch.rank]
    neighbours = [arrival for arrival in arrivals if arrival.host == own.host]
    rivals = sum(not set(own.cpus).isdisjoint(neighbour.cpus) for neighbour in neighbours)
    shares = [len(own.cpus) // rivals]
    if launch.cpus:
        shares.append(launch.cpus // launch.cpu_sharers)
    if quota := cgroups.cpu_quota():
        shares.append(int(quota) // len(neighbours))
    return max(1, min(shares))
