"""`codsworth doctor`: find what is wrong with an allocation before a run does."""

import shutil
import socket
import statistics
import timeit
import uuid
from itertools import chain
from pathlib import Path

import torch
import torch.distributed as dist

from codsworth.checkpoint.provenance import differences, versions
from codsworth.config.keys import checked
from codsworth.config.schema import DistConfig
from codsworth.console import table
from codsworth.distributed.heartbeat import name_ranks
from codsworth.distributed.launch import detect
from codsworth.distributed.world import World, init_distributed
from codsworth.errors import CodsworthError
from codsworth.tuning.hardware import DTYPES, device_name, fastest_precision, matmul_rate

SLOW = 0.7  # of the median matmul speed
COLUMNS = "rank node local host address device name threads TFLOP/s"


def doctor(folder: Path, timeout: float) -> None:
    with init_distributed(DistConfig(timeout=checked("dist.timeout", timeout)), folder) as world:
        tflops = matmul_rate(world.device, DTYPES[fastest_precision(world.device)]) / 1e12
        member = vars(world.roster[world.rank]).values()
        rows = world.gather([*member, device_name(world.device), torch.get_num_threads(), f"{tflops:.3g}"])
        speeds = world.gather(tflops)
        slow = [rank for rank, speed in enumerate(speeds) if speed < SLOW * statistics.median(speeds)]
        first, *others = world.gather(versions() | {"cuda": str(torch.version.cuda)})
        problems = {
            "Versions": [f"rank {rank} has {x}" for rank, own in enumerate(others, 1) for x in differences(first, own)],
            f"Folder {folder}": _storage(world, folder),
            "Network": _network(world),
        }
        bandwidth = _bandwidth(world) if world.world_size > 1 else "nothing to measure with one rank"
        if world.is_main:
            print(f"Launcher: {detect().launcher}, backend: {world.backend}\n{table([COLUMNS.split(), *rows])}")
            for name, found in problems.items():
                print(f"{name}: {'; '.join(found) or 'ok'}")
            print(f"Speed: {f'slow on {name_ranks(slow)}' if slow else 'even'}\nAll-reduce: {bandwidth}")
            if failed := [name for name, found in problems.items() if found]:
                raise CodsworthError(f"Fix these before training: {', '.join(failed)}.")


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
