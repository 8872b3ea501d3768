"""What a processor is good at: its fastest number format, and its peak speed."""

import platform
import re
import time
from dataclasses import dataclass
from pathlib import Path

import torch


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
