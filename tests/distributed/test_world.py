import json
import os
import queue
import signal
import socket
import sys
import threading
import time
from pathlib import Path

import psutil
import pytest
import torch
import torch.distributed as dist
from harness import Job, assert_same_run, command, free_port, metrics, read, run, spawn, until

from codsworth import connect
from codsworth.checkpoint.run_dir import RunDir
from codsworth.distributed import lock


@pytest.mark.parametrize("ranks", [1, 3])
def test_broadcast_and_gather(ranks):
    def talk():
        from codsworth.distributed import world as module

        module.CHUNK_BYTES = 1000
        with connect() as world:
            sent = [world.broadcast(value if world.is_main else "ignored") for value in (None, b"", list(range(5000)))]
            return sent, world.gather(world.rank or None), world.local_rank, str(world.device)

    expected = [([None, b"", list(range(5000))], [None, 1, 2][:ranks], rank, "cpu") for rank in range(ranks)]
    assert run(talk, ranks).ok().values == expected


@pytest.mark.exhaustive
def test_a_payload_over_2_gib_arrives_whole():
    def talk():
        with connect() as world:
            payload = world.broadcast(b"a" * 2**31 + b"end" if world.is_main else None)
            return len(payload), payload.count(b"a"), payload[-3:]

    assert run(talk, 2).ok().values == [(2**31 + 3, 2**31, b"end")] * 2


@pytest.mark.parametrize(("ranks", "main_works"), [(1, False), (3, True), (3, False)])
def test_dispatch_reports_a_failure_and_goes_on(ranks, main_works):
    def serve():
        with connect() as world:
            tasks = [("squares", range(9)), ("broken", [1, None, 3]), (None, []), world.STOP, ("never", [1])]
            return world.dispatch(
                lambda _, x: (x * x, world.rank), tasks if world.is_main else None, main_works=main_works
            )

    (squares, broken, empty), *others = run(serve, ranks).ok().values
    assert [value for value, _ in squares.value] == [x * x for x in range(9)] and not any(others)
    assert (broken.id, broken.status, empty.value) == ("broken", "failed", [])
    assert broken.error.startswith("rank ") and "Traceback" in broken.error and "TypeError" in broken.error
    assert ranks == 1 or main_works or all(rank for _, rank in squares.value)


def test_ranks_idle_past_the_timeout_and_a_slow_one_holds_nobody_up():
    def serve():
        def work(_, item):
            Path(f"item{item}").touch()
            if world.rank == 1:
                until(lambda: len(list(Path().glob("item*"))) == 10)  # only if the other takes all the rest
            return world.rank

        with connect(timeout=1.5) as world:
            tasks, results = queue.Queue(), queue.Queue()
            threading.Timer(2, lambda: [tasks.put(task) for task in (("late", range(10)), world.STOP)]).start()
            world.dispatch(work, tasks, results)
            return world.is_main and results.get_nowait().value

    assert run(serve, 2).ok().values[0].count(1) <= 1


def test_roles_and_endpoints():
    def split():
        with connect() as world:
            role, total = world.split_roles(), torch.tensor(world.rank)
            dist.all_reduce(total, group=role.group)
            role.barrier()
            endpoints = world.reserve_ports(**({"control": 1} if world.is_main else {"data": 2}))
            control = endpoints["control"][0]
            with pytest.raises(OSError), socket.socket() as rival:
                rival.bind(("127.0.0.1", control.port))
            world.on_main(lambda: control.socket.listen())
            socket.create_connection((control.address, control.port)).close()
            world.barrier()  # Rank 0 closes its socket as it leaves.
            return (role.name, role.index, role.count, int(total)), [(e.rank, e.port) for e in endpoints["data"]]

    roles, ports = zip(*run(split, 3).ok().values)
    assert roles == (("scheduler", 0, 1, 0), ("worker", 0, 2, 3), ("worker", 1, 2, 3))
    assert (
        ports[0] == ports[1] == ports[2] and [rank for rank, _ in ports[0]] == [1, 1, 2, 2] and len(set(ports[0])) == 4
    )


@pytest.mark.parametrize("how", ["tcp", "file"])
def test_explicit_ranks(how):
    where = {"address": "127.0.0.1", "port": free_port()} if how == "tcp" else {"file": "meet/here"}

    def meet():
        with connect(rank=int(os.environ["ME"]), world_size=2, **where) as world:
            return world.gather(world.rank)

    assert run(meet, 2, env=lambda rank: {"ME": rank}).ok().values == [[0, 1]] * 2
    assert not list(Path().glob("meet/*"))


def test_ranks_on_one_machine_listen_on_loopback_only():
    def listening():
        with connect() as world:
            world.reserve_ports(data=1)["data"][world.rank].socket.listen()
            return {one.laddr.ip for one in psutil.Process().net_connections() if one.status == psutil.CONN_LISTEN}

    assert run(listening, 2).ok().values == [{"127.0.0.1"}] * 2
    # These ranks learn only as they meet that they share a machine.
    assert run(listening, 2, lambda rank: {"RANK": rank, "WORLD_SIZE": 2}).ok().values == [{"127.0.0.1"}] * 2


def test_ranks_meet_again_and_again_on_one_port_and_say_nothing():
    def sweep():
        for _ in range(4):
            with connect() as world:
                assert world.sum([1]) == [2]

    assert not run(sweep, 2).ok().output


def test_a_stale_file_that_names_a_port_where_something_else_listens_does_no_harm():
    def meet():
        with connect(rendezvous="file", timeout=60) as world:
            return world.gather(world.rank)

    def variables(rank):
        return {"RANK": rank, "WORLD_SIZE": 2, "LOCAL_WORLD_SIZE": 2}

    killed = Job(meet, 2, variables, only=[0])
    (file,) = until(lambda: list(Path().glob(".rendezvous*")))
    killed.signal(signal.SIGKILL)
    killed.wait()
    with socket.create_server(("127.0.0.1", read(file)["port"])) as mute:  # TCPStore would wait on it for ever.
        early = Job(meet, 2, variables, only=[1])
        mute.settimeout(60)
        with mute.accept()[0]:
            assert Job(meet, 2, variables, only=[0]).wait().ok().values == early.wait().ok().values == [[0, 1]]


@pytest.mark.parametrize("how", ["tcp", "file"])
def test_mpich_variables_and_a_stale_rendezvous(small, finished, how):
    def mpich(rank):
        return {"PMI_RANK": rank, "PMI_SIZE": 2, "MPI_LOCALRANKID": rank, "MPI_LOCALNRANKS": 2}

    recipe = [*small, "run.dir=run", f"dist.rendezvous={how}"]
    if how == "file":
        killed = Job(recipe, 2, mpich, only=[0])
        until(lambda: list(Path().glob("run/rendezvous*")))
        killed.signal(signal.SIGKILL)
        killed.wait()
    late = Job(recipe, 2, mpich, only=[1])
    time.sleep(0.3)
    Job(recipe, 2, mpich, only=[0]).wait().ok()
    late.wait().ok()
    assert_same_run("run", finished)
    assert not list(Path().glob("run/rendezvous*"))


@pytest.mark.slow
def test_two_torchruns_make_two_nodes_and_restart_elastically(small, finished):
    Path("flaky.py").write_text(
        "import os, sys\nfrom codsworth.cli import main\nfrom codsworth.training.trainer import Trainer\nstep = "
        "Trainer.train_step\n"
        "def flaky(trainer, n, *args):\n"
        "    if n == 5 and trainer.world.rank and not os.path.exists('crashed'):\n"
        "        open('crashed', 'w'); os._exit(9)\n"
        "    return step(trainer, n, *args)\n"
        "Trainer.train_step = flaky\nmain(sys.argv[1:])\n"
    )
    launcher = [sys.executable, "-m", "torch.distributed.run", "--nnodes=2", "--max-restarts=3", "--rdzv-backend=c10d"]
    launcher += [f"--rdzv-endpoint=127.0.0.1:{free_port()}", "--local-addr=127.0.0.1", "flaky.py"]
    nodes = [Job(lambda: spawn(*launcher, *small, "run.dir=run", "checkpoint.every=2").ok()) for _ in range(2)]
    for node in nodes:
        node.wait().ok()
    assert_same_run("run", finished)
    assert [launch["hardware"]["nodes"] for launch in read("run/provenance.json")["launches"]] == [2, 2]


@pytest.mark.slow
@pytest.mark.parametrize(("missing", "message"), [(0, "rank 0 never answered"), (2, "rank 2 never arrived")])
def test_a_rank_that_never_arrives_is_named(small, missing, message):
    done = Job([*small, "dist.timeout=2"], 3, only=sorted({0, 1, 2} - {missing})).wait()
    assert done.codes == [1, 1] and all(message in output for output in done.outputs)


def test_ctrl_c_while_waiting_for_ranks_leaves_no_file(small):
    job = Job([*small, "run.dir=run", "dist.rendezvous=file"], 2, only=[0])
    until(lambda: list(Path().glob("run/rendezvous*")))
    job.signal(signal.SIGINT)
    job.wait().refused("before all ranks had arrived", code=1)
    assert not os.listdir("run")


@pytest.mark.slow
@pytest.mark.parametrize("victim", [0, 2])
@pytest.mark.parametrize(
    ("number", "message"), [(signal.SIGKILL, "rank {} (on"), (signal.SIGSTOP, "No heartbeat from rank {}")]
)
def test_a_dead_or_frozen_rank_is_named_and_the_others_exit(small, victim, number, message):
    job = Job([*small, "train.steps=100000", "run.dir=run", "dist.timeout=3"], ranks=3)
    until(lambda: metrics("run"))
    job.signal(number, victim)
    done = job.wait(30, ranks=sorted({0, 1, 2} - {victim}))
    assert done.codes == [1, 1] and all(message.format(victim) in output for output in done.outputs), done.output
    assert "Traceback" not in done.output


def test_a_rank_that_dies_is_named_long_before_the_timeout():
    def die():
        with connect() as world:
            if world.rank:
                os._exit(9)
            world.barrier()

    done = Job(die, 2).wait(20)
    assert done.codes == [1, 9] and "No heartbeat from rank 1" in done.output and "Traceback" not in done.output


@pytest.mark.slow
@pytest.mark.parametrize("trouble", ["stall", "raise"])
def test_trouble_inside_one_rank_ends_all(small, trouble):
    def troubled():
        backward = torch.autograd.backward

        def stuck_here(*args, **keywords):
            if dist.get_rank() == 1 and len(metrics("run")) > 1:
                time.sleep(600 if trouble == "stall" else -1)
            return backward(*args, **keywords)

        torch.autograd.backward = stuck_here
        command([*small, "run.dir=run", "dist.timeout=3"])

    done = run(troubled, ranks=3)
    assert done.codes == [1, 1, 1] and "stuck_here" in Path("run/logs/rank1.log").read_text()
    if trouble == "stall":
        assert "ERROR rank 1 stalled" in done.outputs[0]
    else:
        assert done.output.count("[rank 1] Traceback") == 1
    assert done.output.count("Traceback") == (trouble == "raise") and not Path("run/lock").exists()


def test_a_lock_from_another_node_is_taken_only_once_it_stops_beating(monkeypatch):
    monkeypatch.setattr(lock, "STALE_SECONDS", 1.5)

    def beat(count):
        Path("lock").write_text(json.dumps({"host": "far", "process": ["far", 1, 0], "job": None, "beat": count}))

    beat(0)
    threading.Timer(0.3, beat, [1]).start()
    with connect() as world:
        with pytest.raises(lock.Busy, match="on far"), lock.locked(Path(), world):
            pass
        with lock.locked(Path(), world):
            assert read("lock")["process"][1] == os.getpid()
    assert not Path("lock").exists()


@pytest.mark.parametrize(
    "left", ["", '{"ho', '{"host": "far", "process": ["far", 1, 0.5], "job": ["7", 0], "beat": 3}']
)
def test_a_lock_that_is_half_written_or_from_this_jobs_earlier_life_is_taken(monkeypatch, left):
    monkeypatch.setattr(lock, "BEAT_SECONDS", 0.05)
    monkeypatch.setattr(lock, "STALE_SECONDS", 3600)
    Path("lock").write_text(left)
    monkeypatch.setenv("SLURM_JOB_ID", "7")
    monkeypatch.setenv("SLURM_RESTART_COUNT", "1")
    with connect() as world, lock.locked(Path(), world):
        first = RunDir(Path()).pulse()
        until(lambda: RunDir(Path()).pulse() != first, 20)
        assert read("lock")["job"] == ["7", 1]
