"""Who am I? The one place that reads a launcher's variables."""

import os
import re
import socket
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Literal

from codsworth.errors import UserError

LOOPBACK = "127.0.0.1"
GpuGrant = Literal["granted", "withheld", "unsaid"]


@dataclass(frozen=True)
class Launch:
    launcher: str = "python"
    rank: int = 0
    world_size: int = 1
    local_rank: int | None = None  # None where only the roster can tell
    node: str = field(default_factory=socket.gethostname)  # equal for the ranks of one node
    id: str = ""  # equal for the ranks of one launch, and different from any other launch, where that is known
    address: str | None = None  # rank 0's
    port: int | None = None
    agent_store: bool = False  # torchrun's agent already listens on that port
    cpus: int | None = None  # granted to this process and the others started by the same task
    cpu_sharers: int = 1
    gpus: GpuGrant = "unsaid"  # by Slurm or by the user


def detect(env: Mapping[str, str] = os.environ) -> Launch:
    """Launchers nest, so the innermost wins: under torchrun or mpirun, Slurm's variables describe the agent."""
    try:
        launch = _innermost(env)
        port = int(env["MASTER_PORT"]) if env.get("MASTER_PORT") else None
    except (KeyError, ValueError) as error:
        raise UserError(
            f"The launcher's variables are incomplete ({error}). Set RANK and WORLD_SIZE, or neither."
        ) from error
    return replace(launch, address=env.get("MASTER_ADDR") or launch.address, port=port, gpus=_gpu_grant(env))


def _gpu_grant(env: Mapping[str, str]) -> GpuGrant:
    if "CUDA_VISIBLE_DEVICES" in env:
        return "withheld" if env["CUDA_VISIBLE_DEVICES"] in ("", "-1", "NoDevFiles") else "granted"
    if env.get("SLURM_JOB_GPUS") or env.get("SLURM_STEP_GPUS"):
        return "granted"
    return "withheld" if "SLURM_JOB_ID" in env else "unsaid"  # A job for CPUs may land on a node with GPUs.


def _innermost(env: Mapping[str, str]) -> Launch:
    node = socket.gethostname()  # mpirun passes the first node's SLURMD_NODENAME to every rank
    cpus = int(env["SLURM_CPUS_PER_TASK"]) if "SLURM_CPUS_PER_TASK" in env else None
    if "RANK" in env:
        return Launch(
            "torchrun" if "TORCHELASTIC_RUN_ID" in env else "environment",
            int(env["RANK"]),
            int(env["WORLD_SIZE"]),
            int(env["LOCAL_RANK"]) if "LOCAL_RANK" in env else None,
            node=env.get("GROUP_RANK") or env.get("NODE_RANK") or node,
            id=f"{env.get('TORCHELASTIC_RUN_ID', '')}.{env.get('MASTER_PORT', '')}",
            agent_store=env.get("TORCHELASTIC_USE_AGENT_STORE") == "True",
            cpus=cpus,
            cpu_sharers=int(env.get("LOCAL_WORLD_SIZE", 1)),
        )
    if "OMPI_COMM_WORLD_RANK" in env:
        rank, size, local, local_size = (
            int(env[f"OMPI_COMM_WORLD_{name}"]) if f"OMPI_COMM_WORLD_{name}" in env else None
            for name in ("RANK", "SIZE", "LOCAL_RANK", "LOCAL_SIZE")
        )
        token = env.get("OMPI_MCA_orte_precondition_transports", "") + env.get("PMIX_NAMESPACE", "")
        address = LOOPBACK if token and local_size == size else None
        return Launch("mpirun", rank or 0, size or 1, local, node, token, address, cpus=cpus)
    in_step = "SLURM_STEP_ID" in env and "SLURM_PROCID" in env and int(env["SLURM_STEP_ID"]) < 0xFFFFFFF0
    if "PMI_RANK" in env and ("MPI_LOCALRANKID" in env or not in_step):
        local = int(env["MPI_LOCALRANKID"]) if "MPI_LOCALRANKID" in env else None
        # The ranks of one node are children of one proxy, which therefore identifies a one-node launch.
        one_node = env.get("MPI_LOCALNRANKS") == env["PMI_SIZE"]
        token, address = (f"proxy{os.getppid()}", LOOPBACK) if one_node else ("", None)
        return Launch("mpirun", int(env["PMI_RANK"]), int(env["PMI_SIZE"]), local, node, token, address, cpus=cpus)
    if "SUBMITIT_LOCAL_GLOBALID" in env:
        rank, size = int(env["SUBMITIT_LOCAL_GLOBALID"]), int(env["SUBMITIT_LOCAL_NTASKS"])
        return Launch("submitit", rank, size, rank, id=env["SUBMITIT_LOCAL_JOB_ID"], address=LOOPBACK)
    if in_step:  # The batch shell has SLURM_PROCID too, but a process started there is alone.
        nodes = env.get("SLURM_STEP_NODELIST") or env.get("SLURM_JOB_NODELIST")
        return Launch(
            "srun",
            int(env["SLURM_PROCID"]),
            int(env.get("SLURM_STEP_NUM_TASKS") or env["SLURM_NTASKS"]),
            int(env["SLURM_LOCALID"]) if "SLURM_LOCALID" in env else None,
            node=env.get("SLURM_NODEID", node),
            id=f"{env['SLURM_JOB_ID']}.{env['SLURM_STEP_ID']}.{env.get('SLURM_RESTART_COUNT', 0)}",
            address=first_host(nodes) if nodes else None,
            cpus=cpus,
        )
    return Launch(cpus=cpus)


def first_host(nodelist: str) -> str:
    """The first name in a Slurm host list: gpu03 for gpu[03-05,9],cpu1."""
    return re.sub(r"\[(\d+)[^\]]*\]", r"\1", nodelist).split(",")[0]


def slurm_job(env: Mapping[str, str] = os.environ) -> tuple[str, int] | None:
    """This Slurm job's id and how often it has restarted."""
    if "SLURM_JOB_ID" not in env:
        return None
    # One task of an array has the whole array's id, and requeueing that would requeue them all.
    task = "SLURM_ARRAY_TASK_ID" in env and f"{env['SLURM_ARRAY_JOB_ID']}_{env['SLURM_ARRAY_TASK_ID']}"
    return task or env["SLURM_JOB_ID"], int(env.get("SLURM_RESTART_COUNT", 0))


def slurm_memory(env: Mapping[str, str] = os.environ) -> int | None:
    """The bytes that Slurm granted on this node. A grant of 0 means all of it."""
    per_cpu = int(env.get("SLURM_MEM_PER_CPU", 0)) * int(env.get("SLURM_CPUS_ON_NODE", 0))
    return (int(env.get("SLURM_MEM_PER_NODE", 0)) or per_cpu) * 2**20 or None


def requested_threads(env: Mapping[str, str] = os.environ) -> int | None:
    """OMP_NUM_THREADS, unless it is the 1 that torchrun sets on everybody's behalf."""
    threads = env.get("OMP_NUM_THREADS", "")
    return int(threads) if threads.isdigit() and not (threads == "1" and "TORCHELASTIC_RUN_ID" in env) else None
