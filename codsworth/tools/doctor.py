"""`codsworth doctor`: find what is wrong with an allocation before a run does."""

import shutil
import socket
import statistics
import time
import uuid
from contextlib import suppress
from pathlib import Path

import torch
import torch.distributed as dist

from codsworth.checkpoint.provenance import differences, versions
from codsworth.config.schema import DistConfig
from codsworth.console import table
from codsworth.distributed.launch import detect
from codsworth.distributed.roster import name_ranks
from codsworth.distributed.session import init_distributed
from codsworth.distributed.world import World
from codsworth.errors import CodsworthError
from codsworth.model.mode import DTYPES
from codsworth.tuning import hardware as chips

SLOW = 0.7  # of the median matmul rate


def doctor(folder: Path, timeout: float) -> None:
    with init_distributed(DistConfig(timeout=timeout), folder) as world:
        dtype = DTYPES[chips.fastest_precision(world.device)]
        rates = world.gather(chips.matmul_rate(world.device, dtype))
        details = world.gather((chips.device_name(world.device), torch.get_num_threads()))
        rows: list[tuple[object, ...]] = [
            ("rank", "node", "local", "host", "address", "device", "name", "threads", "TFLOP/s")
        ]
        rows += [
            (*vars(member).values(), *detail, f"{rate / 1e12:.3g}")
            for member, detail, rate in zip(world.roster, details, rates)
        ]
        problems = {
            "Versions": _versions(world),
            f"Folder {folder}": _storage(world, folder),
            "Network": _network(world),
        }
        slow = [rank for rank, rate in enumerate(rates) if rate < SLOW * statistics.median(rates)]
        lines = [f"Launcher: {detect().launcher}, backend: {world.backend}", table(rows)]
        lines += [f"{name}: {'; '.join(found) or 'ok'}" for name, found in problems.items()]
        lines += [f"Speed: {f'slow on {name_ranks(slow)}' if slow else 'even'}", f"All-reduce: {_bandwidth(world)}"]
        if world.is_main:
            print("\n".join(lines), flush=True)
        world.barrier()
        if failed := [name for name, found in problems.items() if found]:
            raise CodsworthError(f"Fix these before training: {', '.join(failed)}.")


def _versions(world: World) -> list[str]:
    first, *others = world.gather(versions() | {"cuda": str(torch.version.cuda)})
    return [f"rank {rank} has {change}" for rank, other in enumerate(others, 1) for change in differences(first, other)]


def _storage(world: World, folder: Path) -> list[str]:
    """Every rank writes a file, and rank 0 must see them all."""
    scratch, problem = folder / f".doctor-{world.broadcast(uuid.uuid4().hex[:8])}", None
    try:
        scratch.mkdir(parents=True, exist_ok=True)
        (scratch / str(world.rank)).write_text("here")
    except OSError as error:
        problem = f"rank {world.rank} cannot write ({error.strerror})"
    problems = [found for found in world.gather(problem) if found]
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
        with suppress(OSError), socket.socket() as connection:
            connection.settimeout(3)
            connection.connect((endpoint.address, endpoint.port))
            continue
        problems.append(
            f"node {world.node_rank} cannot reach node {world.roster[endpoint.rank].node_rank} at "
            f"{endpoint.address}:{endpoint.port}"
        )
    return [problem for share in world.gather(problems) for problem in share]


def _bandwidth(world: World) -> str:
    if world.world_size == 1:
        return "nothing to measure with one rank"
    payload, times = torch.zeros(1 << (22 if world.device.type == "cpu" else 26), device=world.device), []
    for _ in range(4):
        world.barrier()
        began = time.perf_counter()
        dist.all_reduce(payload)
        payload[0].item()
        times.append(time.perf_counter() - began)
    moved = payload.nbytes * 2 * (1 - 1 / world.world_size)  # by each rank, in a ring
    return f"{moved / min(times) / 1e9:.2f} GB/s bus bandwidth on {payload.nbytes >> 20} MiB"
