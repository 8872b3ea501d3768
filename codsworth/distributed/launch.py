"""What the launcher gave this process: its rank, and its limits on cores and memory.

This is the one place that reads a launcher's variables. It does not import torch, so `--help` stays quick.
"""

import os
import re
from collections.abc import Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import psutil

from codsworth.errors import UserError

LOOPBACK = "127.0.0.1"
CGROUPS = Path("/sys/fs/cgroup")
MEMBERSHIP = Path("/proc/self/cgroup")
Env = Mapping[str, str]


@dataclass
class Launch:
    launcher: str = "python"
    rank: int = 0
    world_size: int = 1
    local_rank: int | None = None  # None where the launcher doesn't say
    local_world_size: int | None = None  # likewise
    node: str | None = None  # equal for the ranks of one node; None where the hostname must do
    id: str = ""  # differs from one launch to the next, where the launcher tells them apart
    address: str | None = None  # where the ranks meet
    listens: bool | None = None  # Whether this rank is the one to wait there. By default that is rank 0.
    port: int | None = None
    agent_store: bool = False  # torchrun's agent already serves a TCPStore on that port
    cpus: int | None = None  # granted to this Slurm task
    cpu_sharers: int = 1  # the ranks that the task started

    @property
    def is_local(self) -> bool:
        """Whether all ranks are known to be on this machine."""
        return self.local_world_size == self.world_size or self.address in (LOOPBACK, "localhost")


def detect(env: Env = os.environ) -> Launch:
    try:
        launch = _innermost(env)
        if env.get("MASTER_ADDR"):
            launch = replace(launch, address=env["MASTER_ADDR"], listens=None)
        elif not launch.address and launch.id and launch.is_local:
            launch.address = LOOPBACK
        return replace(launch, port=_int(env, "MASTER_PORT"), cpus=_int(env, "SLURM_CPUS_PER_TASK"))
    except (KeyError, ValueError) as error:
        raise UserError(
            f"The launcher's variables are incomplete ({error}). Set RANK and WORLD_SIZE, or neither."
        ) from error


def _innermost(env: Env) -> Launch:
    """Launchers nest: under torchrun or mpirun, Slurm's variables describe the launcher and not the rank."""

    def read(launcher: str, variables: list[str], **known: Any) -> Launch:
        rank, size, local_rank, local_size = variables
        return Launch(launcher, int(env[rank]), int(env[size]), _int(env, local_rank), _int(env, local_size), **known)

    if "RANK" in env:
        return read(
            "torchrun" if "TORCHELASTIC_RUN_ID" in env else "environment",
            ["RANK", "WORLD_SIZE", "LOCAL_RANK", "LOCAL_WORLD_SIZE"],
            node=env.get("GROUP_RANK") or env.get("NODE_RANK"),
            id=env.get("TORCHELASTIC_RUN_ID", "") + env.get("MASTER_PORT", ""),
            agent_store=env.get("TORCHELASTIC_USE_AGENT_STORE") == "True",
            cpu_sharers=_int(env, "LOCAL_WORLD_SIZE") or 1,
        )
    if "OMPI_COMM_WORLD_RANK" in env:
        names = [f"OMPI_COMM_WORLD_{name}" for name in ("RANK", "SIZE", "LOCAL_RANK", "LOCAL_SIZE")]
        token = env.get("OMPI_MCA_orte_precondition_transports", "") + env.get("PMIX_NAMESPACE", "")
        return read("mpirun", names, id=token)
    # The batch shell has SLURM_PROCID too, but a process started there is alone. Its step's id is a reserved one.
    in_step = "SLURM_STEP_ID" in env and "SLURM_PROCID" in env and int(env["SLURM_STEP_ID"]) < 0xFFFFFFF0
    if "PMI_RANK" in env and ("MPI_LOCALRANKID" in env or not in_step):
        launch = read("mpirun", ["PMI_RANK", "PMI_SIZE", "MPI_LOCALRANKID", "MPI_LOCALNRANKS"])
        # MPICH's ranks on one node are children of one proxy, which therefore identifies a one-node launch.
        return replace(launch, id=str(os.getppid())) if launch.is_local else launch
    if "SUBMITIT_LOCAL_GLOBALID" in env:
        names = [f"SUBMITIT_LOCAL_{name}" for name in ("GLOBALID", "NTASKS", "GLOBALID", "NTASKS")]
        return read("submitit", names, id=env["SUBMITIT_LOCAL_JOB_ID"])
    if in_step:
        size = "SLURM_STEP_NUM_TASKS" if "SLURM_STEP_NUM_TASKS" in env else "SLURM_NTASKS"
        return read(
            "srun",
            ["SLURM_PROCID", size, "SLURM_LOCALID", size if env.get("SLURM_STEP_NUM_NODES") == "1" else ""],
            node=env.get("SLURM_NODEID"),
            id=f"{env['SLURM_JOB_ID']}.{env['SLURM_STEP_ID']}.{env.get('SLURM_RESTART_COUNT')}",
            address=first_host(env.get("SLURM_STEP_NODELIST") or env.get("SLURM_JOB_NODELIST", "")),
            # Slurm may number the tasks by the network's topology, so rank 0 need not be on the first node.
            listens=env["SLURM_NODEID"] == env.get("SLURM_LOCALID") == "0" if "SLURM_NODEID" in env else None,
        )
    return Launch()


def _int(env: Env, name: str) -> int | None:
    return int(env[name]) if env.get(name) else None


def first_host(nodelist: str) -> str:
    """The first name in a Slurm host list: gpu03 for gpu[03-05,9],cpu1."""
    return re.sub(r"\[(\d+)[^\]]*\]", r"\1", nodelist).split(",")[0]


def slurm_job(env: Env = os.environ) -> tuple[str, int] | None:
    """This Slurm job's id, and how often it has restarted."""
    job = env.get("SLURM_JOB_ID")
    # One task of an array has the whole array's id, and requeueing that would requeue them all.
    if "SLURM_ARRAY_TASK_ID" in env:
        job = f"{env['SLURM_ARRAY_JOB_ID']}_{env['SLURM_ARRAY_TASK_ID']}"
    return (job, int(env.get("SLURM_RESTART_COUNT", 0))) if job else None


def slurm_memory(env: Env = os.environ) -> int | None:
    """The bytes that Slurm granted on this node. A grant of 0 means all of it."""
    per_cpu = int(env.get("SLURM_MEM_PER_CPU", 0)) * int(env.get("SLURM_CPUS_ON_NODE", 0))
    return (int(env.get("SLURM_MEM_PER_NODE", 0)) or per_cpu) * 2**20 or None


def gpus_granted(env: Env = os.environ) -> bool | None:
    """Whether Slurm or the user gave this process GPUs. None if neither said."""
    if "CUDA_VISIBLE_DEVICES" in env:
        return env["CUDA_VISIBLE_DEVICES"] not in ("", "-1", "NoDevFiles")
    if env.get("SLURM_JOB_GPUS") or env.get("SLURM_STEP_GPUS"):
        return True
    return False if "SLURM_JOB_ID" in env else None  # A job for CPUs may land on a node with GPUs.


def requested_threads(env: Env = os.environ) -> int | None:
    """OMP_NUM_THREADS, unless it is the 1 that torchrun sets on everybody's behalf."""
    threads = env.get("OMP_NUM_THREADS", "")
    return int(threads) if threads.isdigit() and not (threads == "1" and "TORCHELASTIC_RUN_ID" in env) else None


def set_omp_wait_policy() -> None:
    """Call it before importing torch. OpenMP's idle threads spin, which ruins the speed of two jobs on the same cores.

    They sleep only if another program is at work, since waking them can take half of a small model's time.
    """
    running = [one for one in psutil.process_iter(["status"]) if one.info["status"] == psutil.STATUS_RUNNING]
    if len(running) > (detect().local_world_size or 1):
        os.environ.setdefault("OMP_WAIT_POLICY", "passive")


def cpu_quota() -> float | None:
    """The cores that the tightest cgroup allows."""
    quotas = []
    for folder in _cgroups("cpu"):
        for names in (["cpu.max"], ["cpu.cfs_quota_us", "cpu.cfs_period_us"]):  # cgroup v2, and v1
            with suppress(OSError, ValueError):  # absent, or "max"
                quota, period = map(int, " ".join((folder / name).read_text() for name in names).split())
                quotas.append(quota / period)
    return min((quota for quota in quotas if quota > 0), default=None)


def memory_room() -> int | None:
    """Bytes left in the tightest cgroup. Cached files don't count as used, because the kernel drops them first."""
    rooms = []
    for folder in _cgroups("memory"):
        for name, keys in (("memory.max", ("anon", "shmem")), ("memory.limit_in_bytes", ("total_rss", "total_shmem"))):
            with suppress(OSError, ValueError):
                stat = dict(line.split() for line in (folder / "memory.stat").read_text().splitlines())
                rooms.append(int((folder / name).read_text()) - sum(int(stat.get(key, 0)) for key in keys))
    return min(rooms, default=None)


def _cgroups(controller: str) -> Iterator[Path]:
    """This process's cgroup and its ancestors, since a limit on any of them binds."""
    for line in MEMBERSHIP.read_text().splitlines() if MEMBERSHIP.exists() else ():
        _, controllers, name = line.split(":", 2)
        if not controllers or controller in controllers.split(","):
            group = Path(name.lstrip("/"))
            yield from (CGROUPS / controllers / folder for folder in (group, *group.parents))
