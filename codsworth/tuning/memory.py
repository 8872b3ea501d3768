"""How much more memory this rank may use, and which limit says so."""

import ctypes
import os
import resource
from typing import NamedTuple

import psutil
import torch

from codsworth.config.checks import parse_size
from codsworth.distributed.launch import memory_room, slurm_memory
from codsworth.distributed.world import World

MIB = 2**20
# Left free for what is no tensor: on CUDA, fragmentation and NCCL's buffers; on CPU, threads, imports and the heap.
CUDA_HEADROOM_FRACTION = 0.06
CUDA_HEADROOM = 1024 * MIB
CPU_HEADROOM = 96 * MIB
LARGEST_ON_HEAP = MIB  # A larger CPU tensor gets pages of its own, and gives them back when it is freed.
_LIBC = ctypes.CDLL(None)


class Budget(NamedTuple):
    room: int  # bytes that tensors may take, beyond those that exist now
    limit: str


def host_budget(sharers: int, cap: int | None = None) -> Budget:
    """`sharers` ranks divide what belongs to the whole node. `cap` bounds this process's resident memory."""
    if hasattr(_LIBC, "malloc_trim"):
        _LIBC.malloc_trim(0)  # so that what has been freed doesn't count as used
    used = psutil.Process().memory_info()
    rooms = {"available memory": psutil.virtual_memory().available // sharers}
    if (room := memory_room()) is not None:
        rooms["the cgroup limit"] = room // sharers
    if grant := slurm_memory():
        rooms["Slurm's memory grant"] = grant // sharers - used.rss
    for name, kind, counted in (
        ("the process's data limit", resource.RLIMIT_DATA, getattr(used, "data", used.rss)),
        ("the process's address space limit", resource.RLIMIT_AS, used.vms),
    ):
        if (limit := resource.getrlimit(kind)[0]) != resource.RLIM_INFINITY:
            rooms[name] = limit - counted
    if cap:
        rooms["train.memory_limit"] = cap - used.rss
    return min(Budget(room - CPU_HEADROOM, name) for name, room in rooms.items())


def own_budget(world: World, limit: str | None) -> Budget:
    """This rank's, under train.memory_limit. Every rank must call this."""
    world.barrier()  # Every rank on the node has allocated what it is going to.
    return device_budget(world.device, world.ranks_on_host, parse_size(limit, "train.memory_limit") if limit else None)


def tightest_budget(world: World, limit: str | None) -> Budget:
    return min(world.gather(own_budget(world, limit)))


def device_budget(device: torch.device, sharers: int, cap: int | None = None) -> Budget:
    if device.type == "cpu":
        return host_budget(sharers, cap)
    torch.get_device_module(device).empty_cache()
    if device.type == "mps":  # Apple's GPU takes its memory from the host's, up to a limit that Metal names.
        taken = torch.mps.driver_allocated_memory()
        free = min(torch.mps.recommended_max_memory() - taken, psutil.virtual_memory().available)
    else:
        taken = torch.accelerator.memory_reserved(device)
        free = torch.accelerator.get_memory_info(device)[0]
    budgets = [Budget(usable_on_gpu(free), "free GPU memory")]
    if cap:
        budgets.append(Budget(usable_on_gpu(cap - taken), "train.memory_limit"))
    return min(budgets)


def usable_on_gpu(free: int) -> int:
    return int(free * (1 - CUDA_HEADROOM_FRACTION)) - CUDA_HEADROOM


def rounded(room: int) -> int:
    """Round down to five significant bits, so that a reading which wobbles nearly always gives the same plan."""
    step = max(32 * MIB, 1 << max(room.bit_length() - 5, 0))
    return room // step * step


def is_out_of_memory(error: BaseException) -> bool:
    if "NCCL" in str(error):  # Its "Cannot allocate memory" means the limit on locked memory, which no plan changes.
        return "out of memory" in str(error)
    # Under a process limit, torch's CPU allocator raises a plain RuntimeError.
    signs = ("DefaultCPUAllocator", "bad_alloc", "Cannot allocate memory", "out of memory")
    return isinstance(error, MemoryError | torch.OutOfMemoryError) or any(sign in str(error) for sign in signs)


def steady_allocator() -> None:
    """Make memory use follow the live tensors, so that it can be predicted. Call it before making any."""
    if not os.environ.keys() & {"PYTORCH_ALLOC_CONF", "PYTORCH_HIP_ALLOC_CONF"}:  # The name below wins over both.
        os.environ.setdefault("PYTORCH_CUDA_ALLOC_CONF", "expandable_segments:True")
    os.environ.setdefault("THP_MEM_ALLOC_ENABLE", "1")  # Huge pages spare large CPU tensors most of their page faults.
    # glibc's own threshold for returning memory drifts up to 32 MiB, and below it the heap fills with holes.
    if hasattr(_LIBC, "mallopt"):
        trim_threshold = -1
        mmap_threshold = -3
        arena_max = -8
        _LIBC.mallopt(mmap_threshold, LARGEST_ON_HEAP)
        _LIBC.mallopt(trim_threshold, 256 * MIB)
        _LIBC.mallopt(arena_max, 2)
