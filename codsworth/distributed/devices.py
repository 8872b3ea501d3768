"""Which device and cores each rank gets. Every rank reports what it sees, and all work out the same roster."""

import itertools
import math
import os
import socket
import subprocess
from collections import Counter
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

import torch
from loguru import logger

from codsworth.distributed.launch import LOOPBACK, Launch, cpu_quota, gpus_granted
from codsworth.errors import UserError, first_line

DEVICE_FILES = Path("/dev")
OR_THE_CPU = "To use the CPU, set dist.device=cpu, or hide the GPU with CUDA_VISIBLE_DEVICES=-1."


@dataclass
class RankInfo:
    """What a rank tells the others at the rendezvous."""

    node: str  # equal for the ranks of one node
    host: str
    local_rank: int | None = None
    cpus: Sequence[int] = ()  # its CPU affinity
    device_type: str = "cpu"
    gpus: Sequence[str] = ()  # the UUIDs of the GPUs that it sees
    problem: str | None = None  # why it cannot use its device. All ranks hear of it, so none is left waiting.
    address: str = LOOPBACK  # its end of the route to rank 0
    master_address: str = LOOPBACK  # the other end


@dataclass(frozen=True)
class Member:
    rank: int
    node_rank: int
    local_rank: int
    host: str
    address: str
    device: str


def describe_rank(launch: Launch, device: str) -> RankInfo:
    host = socket.gethostname()
    cpus = os.sched_getaffinity(0) if hasattr(os, "sched_getaffinity") else range(os.cpu_count() or 1)
    info = RankInfo(launch.node or host, host, launch.local_rank, list(cpus))
    if device == "mps":
        info.device_type = "mps"
        if launch.world_size > 1:
            info.problem = f"The device mps serves one rank, and {launch.world_size} were started. Start only one."
        elif not torch.mps.is_available():
            info.problem = "torch finds no mps device, which takes Apple silicon. Ask for the device auto or cpu."
    elif device == "auto" and torch.cuda.is_available():
        info.gpus = [str(torch.cuda.get_device_properties(index).uuid) for index in range(torch.cuda.device_count())]
    elif device == "auto":
        info.problem = _unusable_gpu(host)
    return info


def _unusable_gpu(host: str) -> str | None:
    """Why falling back to the CPU would be a mistake, now that torch has found no GPU."""
    granted = gpus_granted()
    if granted is False:
        return None
    has_amd = (DEVICE_FILES / "kfd").exists()  # A laptop's integrated graphics has that too, and is no reason to stop.
    is_meant = (granted and (torch.version.cuda or torch.version.hip or has_amd)) or (has_amd and torch.version.hip)
    if is_meant or _has_nvidia_gpu():
        return (
            f"{host} has GPUs, but torch {torch.__version__} cannot use them. Check the driver with nvidia-smi or "
            f"rocm-smi, and install a CUDA build of torch, or a ROCm one, to match. {OR_THE_CPU}"
        )
    if granted or has_amd:
        whose = "This job was granted GPUs" if granted else f"{host} has an AMD GPU"
        logger.warning(f"{whose}, but this torch uses the CPU. Install a CUDA build, or for AMD a ROCm build.")
    return None


def _has_nvidia_gpu() -> bool:
    """A broken driver still has its device files. One that nothing has used yet has none, but lists its GPUs."""
    if any(DEVICE_FILES.glob("nvidia[0-9]*")):
        return True
    with suppress(OSError, subprocess.SubprocessError):
        return subprocess.run(["nvidia-smi", "-L"], capture_output=True, timeout=30).stdout.startswith(b"GPU ")
    return False


def make_roster(infos: list[RankInfo]) -> list[Member]:
    roster = []
    nodes: dict[tuple[str, int], int] = {}
    seen: Counter[object] = Counter()

    def earlier(*key: object) -> int:
        """How many ranks before this one had the same key."""
        seen[key] += 1
        return seen[key] - 1

    for rank, info in enumerate(infos):
        if info.problem:
            raise UserError(info.problem)
        local_rank = earlier("node", info.node) if info.local_rank is None else info.local_rank
        # A local rank that comes again belongs to another node of the same name, as containers may have.
        node_rank = nodes.setdefault((info.node, earlier("slot", info.node, local_rank)), len(nodes))
        device = info.device_type
        if info.gpus:
            # Slurm may show each task only its own GPUs, so count among the ranks that see the same ones.
            index = earlier(*info.gpus)
            if index >= len(info.gpus):
                raise UserError(f"{info.host} has more ranks than its {len(info.gpus)} GPUs. Start one rank per GPU.")
            device = f"cuda:{index}"
        roster.append(Member(rank, node_rank, local_rank, info.host, info.address, device))
    on_cpu = [member for member in roster if member.device == "cpu"]
    if 0 < len(on_cpu) < len(roster):
        raise UserError(f"rank {on_cpu[0].rank} on {on_cpu[0].host} sees no GPU, and others do. Check its driver.")
    return roster


def cores_for(launch: Launch, infos: list[RankInfo]) -> int:
    """The cores that this rank may use, divided among the ranks that may use them too."""
    own = infos[launch.rank]
    on_host = [info for info in infos if info.host == own.host]
    limits = [len(own.cpus) // sum(not set(own.cpus).isdisjoint(info.cpus) for info in on_host)]
    if launch.cpus:
        limits.append(launch.cpus // launch.cpu_sharers)
    if quota := cpu_quota():
        limits.append(int(quota) // len(on_host))
    return max(1, min(limits))


def set_device(device: torch.device) -> None:
    """Make `device` the current one, and run a kernel on it: torch also lists GPUs that its build has no code for."""
    try:
        if device.index is not None:
            torch.accelerator.set_device_index(device)
        torch.ones(1, device=device).item()
    except RuntimeError as error:
        raise UserError(
            f"torch {torch.__version__} cannot use {device} on {socket.gethostname()}: {first_line(error)}. "
            f"Check that the GPU is free and that this torch is built for it. {OR_THE_CPU}"
        ) from error


def neighbours_on_a_node(roster: Sequence[Member]) -> int:
    """The largest n such that every n consecutive ranks, counted from rank 0, are on one node."""
    return math.gcd(*(len(list(run)) for _, run in itertools.groupby(member.node_rank for member in roster)))
