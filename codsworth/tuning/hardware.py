"""What a processor is good at, and so how a model is computed on it: in which precision, and whether compiled.

Every `auto` follows from the config and the hardware, and never from a timing.
"""

import os
import platform
import re
import timeit
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

import torch
from loguru import logger
from torch import Tensor

from codsworth.config.schema import Config, TrainConfig
from codsworth.config.stages import stages
from codsworth.distributed.world import World
from codsworth.errors import UserError, first_line
from codsworth.model.creation import LoadedModel
from codsworth.model.interface import hidden_size
from codsworth.model.kernels import document_mask

DTYPES = {"fp32": torch.float32, "bf16": torch.bfloat16, "fp16": torch.float16, "fp8": torch.bfloat16}  # of autocast
CPU_COMPILE_FLOPS = 3e14  # about an hour on two cores; a shorter run doesn't win back its compilation
NARROWEST_FOR_CPU_BF16 = 128  # Below this width, casting costs more than the faster matmuls save.


@dataclass(frozen=True)
class ComputeMode:
    device: torch.device
    precision: str = "fp32"  # of matmuls; weights, gradients and optimizer state are always fp32
    compiled: bool = False
    gpu: bool = False  # Take the code paths that suit a GPU. `codsworth plan` and the tests take them on CPU tensors.
    varlen: bool = False  # Attention takes the documents' offsets, which is faster than a mask.

    @property
    def dtype(self) -> torch.dtype:
        return DTYPES[self.precision]

    def autocast(self) -> AbstractContextManager[object]:
        return nullcontext() if self.precision == "fp32" else torch.autocast(self.device.type, self.dtype)

    def force_eager(self) -> AbstractContextManager[object]:
        """For work that comes in many shapes, such as tasks and sampling. Each shape would be compiled anew."""
        return torch.compiler.set_stance("force_eager") if self.compiled else nullcontext()

    def to_device(
        self, inputs: Tensor, targets: Tensor, positions: Tensor | None, starts: Tensor | None
    ) -> list[Tensor]:
        """A micro-batch as ModelWithLoss's arguments. From pinned memory, the host does not wait for the copy."""
        tensors = [inputs, targets] if positions is None or starts is None else [inputs, targets, positions, starts]
        tensors = [tensor.to(self.device, non_blocking=self.device.type == "cuda") for tensor in tensors]
        if positions is not None:
            tensors[3] = tensors[3].int() if self.varlen else document_mask(tensors[2])
            if self.varlen and self.compiled:
                torch._dynamo.maybe_mark_dynamic(tensors[3], 0)  # Every batch has another number of documents.
        return tensors


def configure_torch(train: TrainConfig, device: torch.device) -> None:
    if train.threads != "auto" or train.bitwise:  # CPU results change with the thread count.
        torch.set_num_threads(1 if train.threads == "auto" else train.threads)
    if train.bitwise and device.type == "cuda":
        os.environ.setdefault("CUBLAS_WORKSPACE_CONFIG", ":4096:8")
        torch.use_deterministic_algorithms(True)


def choose_mode(cfg: Config, loaded: LoadedModel, began_in: str | None, world: World) -> ComputeMode:
    """`began_in` is the precision of the run's earlier steps, if it has any. Every rank must call this."""
    train = cfg.train
    device = world.device
    too_narrow = device.type == "cpu" and hidden_size(loaded.model) < NARROWEST_FOR_CPU_BF16
    fastest = world.gather("fp32" if too_narrow else fastest_precision(device))
    precision = choose_precision(train, fastest, began_in)

    if precision == "fp8" and not has_fp8(device):
        raise no_fp8(device_name(device))
    compiled = train.compile
    if compiled == "auto":
        flops = sum(loaded.model.flops_per_token(stage.seq_len) * stage.tokens for stage in stages(cfg))
        compiled = not train.bitwise and (device.type == "cuda" or (device.type == "cpu" and flops > CPU_COMPILE_FLOPS))
    if compiled and (problem := next(filter(None, world.gather(compiler_problem(device))), None)):
        logger.warning(f"Running in eager mode, because torch.compile does not work here: {problem[:200]}.")
        compiled = False
    varlen = device.type == "cuda" and DTYPES[precision] == torch.bfloat16 and loaded.identity and not cfg.model.dropout
    return ComputeMode(device, precision, compiled, gpu=device.type != "cpu", varlen=bool(varlen))


def choose_precision(train: TrainConfig, fastest: list[str], began_in: str | None = None) -> str:
    """`fastest` has each rank's own fastest precision."""
    if train.precision != "auto":
        return train.precision
    if began_in and not (train.bitwise and began_in == "fp16"):
        return began_in
    if "fp32" in fastest or ("fp16" in fastest and train.bitwise):  # Bitwise mode's own scale would overflow fp16.
        return "fp32"
    return "fp16" if "fp16" in fastest else "bf16"


def has_fp8(device: torch.device) -> bool:
    """It came with Ada and Hopper. A CPU emulates it."""
    return torch.cuda.get_device_capability(device) >= (8, 9) if device.type == "cuda" else device.type == "cpu"


def no_fp8(name: str) -> UserError:
    return UserError(f"The {name} has no fp8 units, which came with the H100 and L40. Set train.precision=auto.")


def compiler_problem(device: torch.device) -> str | None:
    try:
        torch.compile(lambda x: x.sin() + 1, fullgraph=True)(torch.zeros(64, device=device))
    except Exception as error:
        return first_line(error)
    return None


class Gpu(NamedTuple):
    pattern: str  # matches the name that the driver reports
    memory_gib: float
    peak_flops: float  # dense, in `precision` with fp32 accumulation, from NVIDIA's data sheets
    precision: str = "bf16"
    has_fp8: bool = False


GPUS = {
    "B200": Gpu(r"NVIDIA B200", 178.3, 2250e12, has_fp8=True),
    "H100": Gpu(r"H100 (80GB HBM3|SXM)", 79.1, 989e12, has_fp8=True),
    "H200": Gpu(r"H200$", 139.7, 989e12, has_fp8=True),
    "A100-40": Gpu(r"A100.*40GB", 39.4, 312e12),
    "A100-80": Gpu(r"A100.*80GB", 79.1, 312e12),
    "L40S": Gpu(r"L40S", 44.3, 362e12, has_fp8=True),
    "V100": Gpu(r"V100-SXM.*32GB", 31.7, 125e12, "fp16"),
    "V100-16": Gpu(r"V100-SXM.*16GB", 15.7, 125e12, "fp16"),
    "T4": Gpu(r"Tesla T4$", 14.5, 65e12, "fp16"),
    "RTX3090": Gpu(r"RTX 3090$", 23.5, 71e12),
    "RTX4090": Gpu(r"RTX 4090$", 23.5, 165e12, has_fp8=True),
    "RTX5090": Gpu(r"RTX 5090$", 31.3, 209.5e12, has_fp8=True),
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


def matmul_rate(device: torch.device, dtype: torch.dtype) -> float:
    size = 8192 if device.type == "cuda" else 768
    matrix = torch.ones(size, size, device=device, dtype=dtype)
    return 2 * size**3 / min(timeit.repeat(lambda: (matrix @ matrix)[0, 0].item(), number=1))
