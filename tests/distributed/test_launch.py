import os
import signal
from types import SimpleNamespace
from unittest.mock import patch

import psutil
import pytest

from codsworth.cluster.requeue import wants_requeue
from codsworth.distributed import devices
from codsworth.distributed.devices import RankInfo, make_roster
from codsworth.distributed.launch import Launch, detect, first_host, set_omp_wait_policy, slurm_job
from codsworth.errors import UserError

BATCH = {"SLURM_JOB_ID": "7", "SLURM_PROCID": "1", "SLURM_NTASKS": "4"}
STEP = BATCH | {"SLURM_STEP_ID": "0", "SLURM_LOCALID": "1", "SLURM_STEP_NODELIST": "gpu[03-04]"}


@pytest.mark.parametrize(
    ("env", "expected"),
    [
        ({}, ("python", 0, 1)),
        (BATCH, ("python", 0, 1)),
        (STEP, ("srun", 1, 4)),
        (STEP | {"PMI_RANK": "1", "PMI_SIZE": "4"}, ("srun", 1, 4)),
        (STEP | {"RANK": "0", "WORLD_SIZE": "8", "TORCHELASTIC_RUN_ID": "x"}, ("torchrun", 0, 8)),
        (STEP | {"OMPI_COMM_WORLD_RANK": "5", "OMPI_COMM_WORLD_SIZE": "6"}, ("mpirun", 5, 6)),
        (STEP | {"PMI_RANK": "2", "PMI_SIZE": "3", "MPI_LOCALRANKID": "0"}, ("mpirun", 2, 3)),
    ],
)
def test_the_innermost_launcher_wins(env, expected):
    launch = detect(env)
    assert (launch.launcher, launch.rank, launch.world_size) == expected


@pytest.mark.parametrize(
    ("env", "is_local"),
    [
        (STEP, False),
        (STEP | {"SLURM_STEP_NUM_NODES": "1"}, True),
        ({"RANK": "0", "WORLD_SIZE": "2", "MASTER_ADDR": "gpu03", "LOCAL_WORLD_SIZE": "1"}, False),
        ({"RANK": "0", "WORLD_SIZE": "2", "MASTER_ADDR": "gpu03", "LOCAL_WORLD_SIZE": "2"}, True),
        ({"RANK": "0", "WORLD_SIZE": "2", "MASTER_ADDR": "localhost"}, True),
        ({"RANK": "0", "WORLD_SIZE": "2"}, False),
    ],
)
def test_ranks_are_taken_to_be_on_one_machine_only_where_the_launcher_says_so(env, is_local):
    assert detect(env).is_local == is_local


def test_a_task_of_an_array_is_named_apart_from_the_array():
    assert slurm_job(BATCH) == ("7", 0)
    assert slurm_job(BATCH | {"SLURM_ARRAY_JOB_ID": "7", "SLURM_ARRAY_TASK_ID": "2"}) == ("7_2", 0)


def test_the_first_host_of_a_list():
    assert [first_host(text) for text in ("gpu[03-05,9],cpu1", "a,b", "r[1-2]n[07,9]")] == ["gpu03", "a", "r1n07"]


def test_devices_when_tasks_see_all_gpus_or_only_their_own():
    def roster(*ranks):
        infos = [RankInfo(node, host=node, gpus=gpus) for node, gpus in ranks]
        return [(member.node_rank, member.local_rank, member.device) for member in make_roster(infos)]

    assert roster(("a", "AB"), ("b", "CD"), ("a", "AB")) == [(0, 0, "cuda:0"), (1, 0, "cuda:0"), (0, 1, "cuda:1")]
    assert roster(("a", "A"), ("a", "B")) == [(0, 0, "cuda:0"), (0, 1, "cuda:0")]
    with pytest.raises(UserError, match="more ranks than"):
        roster(("a", "A"), ("a", "A"))


def test_cores_are_shared_among_the_ranks_that_may_use_them(monkeypatch):
    ranks = [("a", range(16)), ("a", range(16)), ("a", [16, 17]), ("b", range(16))]
    infos = [RankInfo(host, host, cpus=cpus) for host, cpus in ranks]
    monkeypatch.setattr(devices, "cpu_quota", lambda: None)
    assert [devices.cores_for(Launch(rank=rank), infos) for rank in range(4)] == [8, 8, 2, 16]
    assert devices.cores_for(Launch(cpus=6, cpu_sharers=2), infos) == 3


@pytest.mark.parametrize(
    ("job", "number", "expected"),
    [
        ({"JobState": "RUNNING"}, signal.SIGUSR1, True),
        ({"JobState": "RUNNING", "PreemptTime": "2030-01-01T00:00:00"}, signal.SIGTERM, True),
        ({"JobState": "COMPLETING", "Reason": "TimeLimit"}, signal.SIGTERM, True),
        ({"JobState": "RUNNING"}, signal.SIGTERM, False),
        ({"JobState": "COMPLETING"}, signal.SIGUSR1, False),
        ({"JobState": "RUNNING"}, signal.SIGINT, False),
    ],
)
def test_only_warnings_preemption_and_the_time_limit_requeue(job, number, expected):
    assert wants_requeue(job | {"BatchFlag": "1"}, {number}) == expected


@pytest.mark.parametrize(
    "env, running, policy",
    [
        ({}, 1, None),
        ({}, 2, "passive"),
        ({"OMP_WAIT_POLICY": "active"}, 2, "active"),
        ({"RANK": "0", "WORLD_SIZE": "2", "LOCAL_WORLD_SIZE": "2"}, 2, None),
    ],
)
def test_idle_threads_sleep_only_beside_another_program(monkeypatch, env, running, policy):
    processes = [SimpleNamespace(info={"status": status}) for status in ["sleeping", *["running"] * running]]
    monkeypatch.setattr(psutil, "process_iter", lambda _: processes)
    with patch.dict(os.environ, env, clear=True):
        set_omp_wait_policy()
        assert os.environ.get("OMP_WAIT_POLICY") == policy
