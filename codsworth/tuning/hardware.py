"""What a processor is good at: its fastest precision, and its peak speed."""

import platform
import re
import time
from dataclasses import dataclass
from pathlib import Path

import torch


@dataclass(frozen=True)
class Gpu:
    pattern: str  # matches the name that the driver reports
    memory_gib: float
    peak_flops: float  # dense, in its fastest precision with fp32 accumulation, from NVIDIA's data sheets
    precision: str = "bf16"


GPUS = {
    "B200": Gpu(r"NVIDIA B200", 178.3, 2250e12),
    "H100": Gpu(r"H100 (80GB HBM3|SXM)", 79.1, 989e12),
    "H200": Gpu(r"H200$", 139.7, 989e12),
    "A100-40": Gpu(r"A100.*40GB", 39.4, 312e12),
    "A100-80": Gpu(r"A100.*80GB", 79.1, 312e12),
    "L40S": Gpu(r"L40S", 44.3, 362e12),
    "V100": Gpu(r"V100-SXM.*32GB", 31.7, 125e12, "fp16"),
    "V100-16": Gpu(r"V100-SXM.*16GB", 15.7, 125e12, "fp16"),
    "T4": Gpu(r"Tesla T4$", 14.5, 65e12, "fp16"),
    "RTX3090": Gpu(r"RTX 3090$", 23.5, 71e12),
    "RTX4090": Gpu(r"RTX 4090$", 23.5, 165e12),
    "RTX5090": Gpu(r"RTX 5090$", 31.3, 209.5e12),
}


def fastest_precision(device: torch.device) -> str:
    if device.type == "cuda":
        return gpu_precision(torch.cuda.get_device_capability(device))
    if device.type != "cpu":
        return "fp32"  # Nothing else has been tried on Apple's GPUs.
    # A virtual machine may show the AMX flag and withhold the unit, which only asking for it tells.
    has_amx = torch.cpu._is_amx_tile_supported() and torch.cpu._init_amx()
    return cpu_precision(_cpu_info("vendor_id"), torch.cpu._is_avx512_bf16_supported(), has_amx)


def gpu_precision(capability: tuple[int, int]) -> str:
    """Tensor cores came with Volta, for fp16, and learned bf16 with Ampere."""
    return "bf16" if capability >= (8, 0) else "fp16" if capability >= (7, 0) else "fp32"


def cpu_precision(vendor: str | None, has_avx512_bf16: bool, has_amx: bool) -> str:
    """AMD's AVX512-BF16 does twice the work of its fp32 units. Intel's is slower than fp32, and needs AMX to gain."""
    return "bf16" if has_avx512_bf16 and (has_amx or vendor == "AuthenticAMD") else "fp32"


def _cpu_info(field: str) -> str | None:
    info = Path("/proc/cpuinfo")
    found = re.search(rf"^{field}\s*: (.*)", info.read_text(), re.MULTILINE) if info.exists() else None
    return found[1] if found else None


def device_name(device: torch.device) -> str:
    if device.type == "cuda":
        return torch.cuda.get_device_name(device)
    if device.type == "mps":
        return "Apple GPU (MPS)"
    return f"{_cpu_info('model name') or platform.machine()} ({torch.backends.cpu.get_cpu_capability()})"


def known_peak_flops(device: torch.device) -> tuple[float, str] | None:
    """From the data sheet of a GPU that we know, with a description. It is shown, and decides nothing."""
    for name, gpu in GPUS.items():
        if re.search(gpu.pattern, device_name(device)):
            return gpu.peak_flops, f"the {name}'s dense {gpu.precision} peak"
    return None


def matmul_rate(device: torch.device, dtype: torch.dtype, size: int | None = None) -> float:
    size = size or (8192 if device.type == "cuda" else 768)
    matrix, best = torch.ones(size, size, device=device, dtype=dtype), float("inf")
    for _ in range(4):
        start = time.perf_counter()
        (matrix @ matrix)[0, 0].item()
        best = min(best, time.perf_counter() - start)
    return 2 * size**3 / best
