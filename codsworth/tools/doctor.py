"""`codsworth doctor`: find what is wrong with an allocation before a run does."""

import ctypes
import os
import re
import resource
import shutil
import socket
import statistics
import tempfile
import timeit
import uuid
from collections.abc import Iterator
from contextlib import suppress
from itertools import chain
from pathlib import Path

import torch
import torch.distributed as dist
from loguru import logger

from codsworth.checkpoint.provenance import differences, versions
from codsworth.config.keys import checked
from codsworth.config.schema import DistConfig
from codsworth.console import table
from codsworth.distributed.heartbeat import name_ranks
from codsworth.distributed.launch import detect
from codsworth.distributed.world import World, init_distributed
from codsworth.errors import CodsworthError, some
from codsworth.tuning.hardware import DTYPES, device_name, fastest_precision, matmul_rate

SLOW = 0.7  # of the median matmul speed
RDMA_DEVICES = Path("/sys/class/infiniband")
COLUMNS = "rank node local host address device name threads TFLOP/s"


def doctor(folder: Path, timeout: float) -> None:
    """The hosts come first, and without NCCL, which may hang on the very faults that they show."""
    settings = DistConfig(timeout=checked("dist.timeout", timeout))
    with init_distributed(settings, folder, device="cpu") as world:
        first, *others = world.gather(versions() | {"cuda": str(torch.version.cuda)})
        problems = {
            "Versions": [f"rank {rank} has {x}" for rank, own in enumerate(others, 1) for x in differences(first, own)],
            f"Folder {folder}": _storage(world, folder),
            "Network": _network(world),
        }
        names = world.gather(os.environ.get("NCCL_SOCKET_IFNAME", "none, with one rank").lstrip("="))
        warnings = dict.fromkeys(chain(*world.gather(list(rdma_problems()))))
        if world.is_main:
            print(f"Launcher: {detect().launcher}\nNCCL's interface: {some(list(dict.fromkeys(names)))}")
            for name, found in problems.items():
                print(f"{name}: {'; '.join(found) or 'ok'}")
            for warning in warnings:
                logger.warning(warning)
            if failed := [name for name, found in problems.items() if found]:
                raise CodsworthError(f"Fix these before training: {', '.join(failed)}.")

    with tempfile.NamedTemporaryFile("r") as log:  # NCCL tells only its log what it has chosen.
        if os.environ.get("NCCL_DEBUG", "").upper() not in ("INFO", "TRACE"):  # A user who asks for it keeps it.
            os.environ.update(NCCL_DEBUG="INFO", NCCL_DEBUG_SUBSYS="INIT,NET", NCCL_DEBUG_FILE=log.name)
        with init_distributed(settings, folder) as world:
            tflops = matmul_rate(world.device, DTYPES[fastest_precision(world.device)]) / 1e12
            member = vars(world.roster[world.rank]).values()
            rows = world.gather([*member, device_name(world.device), torch.get_num_threads(), f"{tflops:.3g}"])
            speeds = world.gather(tflops)
            slow = [rank for rank, speed in enumerate(speeds) if speed < SLOW * statistics.median(speeds)]
            bandwidth = _bandwidth(world) if world.world_size > 1 else "nothing to measure with one rank"
            used = sorted(set(chain(*world.gather(transports(log.read())))))
            if world.is_main:
                print(table([COLUMNS.split(), *rows]))
                print(f"Speed: {f'slow on {name_ranks(slow)}' if slow else 'even'}")
                print(f"Backend: {', '.join([world.backend, *used])}\nAll-reduce: {bandwidth}")


def transports(log: str) -> list[str]:
    """Such as P2P/CUMEM inside a node, and between nodes NET/IB, or NET/Socket for TCP."""
    return re.findall(r" via (\w+/[A-Za-z][\w ]*)", log)


def rdma_problems() -> Iterator[str]:
    """Why NCCL would fall back to TCP, without a word, on a host that has InfiniBand, RoCE or Amazon's EFA."""
    if not (adapters := list(RDMA_DEVICES.glob("*"))):
        return
    if not _loads("libibverbs.so.1"):
        yield "There is InfiniBand but no libibverbs, so NCCL will use TCP. Install libibverbs1 and ibverbs-providers."
    is_efa = any((adapter / "device/driver").resolve().name == "efa" for adapter in adapters)
    if is_efa and not ("NCCL_NET_PLUGIN" in os.environ or _loads("libnccl-net.so")):
        yield "There is an EFA but no plugin for it, so NCCL will use TCP. Put aws-ofi-nccl on LD_LIBRARY_PATH."
    if 0 <= resource.getrlimit(resource.RLIMIT_MEMLOCK)[0] < 2**30:
        yield "Locked memory is limited, so NCCL may fail to allocate its buffers. Set `ulimit -l unlimited`."


def _loads(library: str) -> bool:
    with suppress(OSError):
        return bool(ctypes.CDLL(library))
    return False


def _storage(world: World, folder: Path) -> list[str]:
    """Every rank writes a file, and rank 0 must see them all."""
    scratch = folder / f".doctor-{world.broadcast(uuid.uuid4().hex)}"
    problem = ""
    try:
        scratch.mkdir(parents=True, exist_ok=True)
        (scratch / str(world.rank)).write_text("here")
    except OSError as error:
        problem = f"rank {world.rank} cannot write ({error.strerror})"
    problems = list(filter(None, world.gather(problem)))
    unseen = world.on_main(lambda: [rank for rank in range(world.world_size) if not (scratch / str(rank)).exists()])
    shutil.rmtree(scratch, ignore_errors=True)
    return problems or ([f"not shared with {name_ranks(unseen)}"] if unseen else [])


def _network(world: World) -> list[str]:
    """One rank of each node calls one of every node."""
    endpoints = world.reserve_ports(doctor=int(world.local_rank == 0))["doctor"]
    for endpoint in endpoints:
        if endpoint.socket:
            endpoint.socket.listen(len(endpoints) + 1)
    world.barrier()
    problems = []
    for endpoint in endpoints if world.local_rank == 0 else ():
        try:
            socket.create_connection((endpoint.address, endpoint.port), timeout=3).close()
        except OSError:
            node = world.roster[endpoint.rank].node_rank
            problems.append(f"node {world.node_rank} cannot reach node {node} at {endpoint.address}:{endpoint.port}")
    return list(chain(*world.gather(problems)))


def _bandwidth(world: World) -> str:
    payload = torch.zeros(1 << (22 if world.device.type == "cpu" else 26), device=world.device)
    # Reading a value waits for the GPU.
    times = timeit.repeat(lambda: (dist.all_reduce(payload), payload[0].item()), world.barrier, number=1)
    moved = payload.nbytes * 2 * (1 - 1 / world.world_size)  # by each rank, in a ring
    return f"{moved / min(times) / 1e9:.2f} GB/s bus bandwidth on {payload.nbytes >> 20} MiB"
