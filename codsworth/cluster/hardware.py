"""What this rank runs on: GPUs, cores, number formats and peak speed."""

import os
import platform
import re
import time
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from loguru import logger

from codsworth.cluster import cgroups
from codsworth.cluster.launch import Launch
from codsworth.errors import UserError


@dataclass(frozen=True)
class Card:
    pattern: str  # matches the name that the driver reports
    memory_gib: float
    peak_flops: float  # dense bf16 with fp32 accumulation, from NVIDIA's data sheets


CARDS = {
    "H100": Card(r"H100 (80GB HBM3|SXM)", 79.1, 989e12),
    "H200": Card(r"H200$", 139.7, 989e12),
    "A100-40": Card(r"A100.*40GB", 39.4, 312e12),
    "A100-80": Card(r"A100.*80GB", 79.1, 312e12),
    "L40S": Card(r"L40S", 44.3, 362e12),
    "RTX4090": Card(r"RTX 4090$", 23.5, 165e12),
}


def usable_gpus(launch: Launch) -> list[str]:
    """The ids of the GPUs that this process sees."""
    if torch.cuda.is_available():
        return [str(torch.cuda.get_device_properties(index).uuid) for index in range(torch.cuda.device_count())]
    if torch.version.cuda and launch.gpus_granted:
        raise UserError(
            f"This job was granted GPUs, but torch (built for CUDA {torch.version.cuda}) cannot use them. "
            "Check the driver with nvidia-smi, and install a torch that matches it."
        )
    if launch.gpus_granted and launch.rank == 0:
        logger.warning("This job was granted GPUs, but this torch has no CUDA and uses the CPU. Install a CUDA build.")
    return []


def allowed_cpus() -> list[int]:
    return sorted(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else list(range(os.cpu_count() or 1))


def core_share(launch: Launch, cards: list[dict[str, Any]]) -> int:
    """The cores that this rank may use, divided among the ranks that may use them too."""
    own = cards[launch.rank]
    neighbours = [card for card in cards if card["host"] == own["host"]]
    shares = [len(own["cpus"]) // sum(bool(set(card["cpus"]) & set(own["cpus"])) for card in neighbours)]
    if launch.cpus:
        shares.append(launch.cpus // launch.cpu_sharers)
    if quota := cgroups.cpu_quota():
        shares.append(int(quota) // len(neighbours))
    return max(1, min(shares))


def has_bf16(device: torch.device) -> bool:
    """Emulated bf16 is many times slower than fp32, so only real units count."""
    if device.type == "cuda":
        return torch.cuda.get_device_capability(device) >= (8, 0)
    return bool(torch.cpu._is_avx512_bf16_supported() or torch.cpu._is_amx_tile_supported())


def device_name(device: torch.device) -> str:
    if device.type == "cuda":
        return torch.cuda.get_device_name(device)
    info = Path("/proc/cpuinfo")
    model = re.search(r"model name\s*: (.*)", info.read_text()) if info.exists() else None
    return f"{model[1] if model else platform.machine()} ({torch.backends.cpu.get_cpu_capability()})"


def peak_flops(device: torch.device, dtype: torch.dtype) -> tuple[float, str]:
    """The FLOP/s that MFU divides by, and where that figure comes from. It is shown, and decides nothing."""
    for name, card in CARDS.items():
        if re.search(card.pattern, device_name(device)):
            return card.peak_flops, f"the {name}'s dense bf16 peak"
    return matmul_rate(device, dtype), "a measured matmul rate"


def matmul_rate(device: torch.device, dtype: torch.dtype, size: int | None = None) -> float:
    size = size or (8192 if device.type == "cuda" else 768)
    matrix, best = torch.ones(size, size, device=device, dtype=dtype), float("inf")
    for _ in range(4):
        start = time.perf_counter()
        (matrix @ matrix)[0, 0].item()
        best = min(best, time.perf_counter() - start)
    return 2 * size**3 / best
