"""No wait in a command is unlimited, and slow work is no hang. A FIFO that nobody opens is the hung filesystem."""

import ctypes
import gc
import os
import random
import signal
import subprocess
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
from harness import Job, command, run, until

from codsworth import connect
from codsworth.config.schema import DistConfig
from codsworth.distributed.lock import locked
from codsworth.distributed.world import init_distributed
from codsworth.files import sha256

TIMEOUT = 1
SLOW = 1.5 * TIMEOUT


@pytest.fixture(autouse=True)
def hung(scratch):
    os.mkfifo("hung")


def spin(seconds=3600):
    """One call that takes a whole core, as a wait for NCCL does, and a tokenizer too."""
    libc, lock = ctypes.CDLL(None), ctypes.c_int()
    libc.pthread_spin_init(ctypes.byref(lock), 0)
    libc.pthread_spin_lock(ctypes.byref(lock))
    release = threading.Timer(seconds, libc.pthread_spin_unlock, [ctypes.byref(lock)])
    release.daemon = True
    release.start()
    libc.pthread_spin_lock(ctypes.byref(lock))


def in_a_command(work, ranks=1):
    def target():
        with init_distributed(DistConfig(timeout=TIMEOUT), Path()) as world:
            work(world)

    return Job(target, ranks)


def assert_stalled(job, *words):
    done = job.wait(45)
    assert all(done.codes) and "Traceback" not in done.output, done.output
    assert all(word in done.output for word in ("stalled", "dist.timeout", *words)), done.output


def test_a_first_collective_that_spins_for_ever_ends_the_job(small):
    def broken_network():
        from torch.nn.parallel import DistributedDataParallel

        DistributedDataParallel.__init__ = lambda *_, **__: spin()
        command([*small, "dist.timeout=2"])

    assert_stalled(Job(broken_network, ranks=2), "rank 0, rank 1")


def test_a_single_rank_whose_device_spins_is_ended():
    assert_stalled(in_a_command(lambda world: spin()), "rank 0")


@pytest.mark.slow
@pytest.mark.parametrize("ranks", [1, 2])
def test_a_hung_filesystem_under_rank_0_ends_all(ranks):
    job = in_a_command(lambda world: world.on_main(lambda: sha256(Path("hung"))), ranks)
    assert_stalled(job, "rank 0 stalled", "in sha256")


@pytest.mark.slow
def test_a_hung_filesystem_in_loading_ends_the_run(small):
    recipe = [*small, "run.dir=run", "dist.timeout=2"]
    run([*recipe, "train.stop_at=2"]).ok()
    os.replace("hung", "run/checkpoints/latest/state.json")
    assert_stalled(Job(recipe))


def test_a_hung_filesystem_in_saving_ends_the_run(small):
    def cannot_save():
        fsync = os.fsync

        def hanging(descriptor):
            if "checkpoints" in os.readlink(f"/proc/self/fd/{descriptor}"):
                Path("hung").read_bytes()
            fsync(descriptor)

        os.fsync = hanging
        command([*small, "run.dir=run", "checkpoint.every=2", "dist.timeout=2"])

    assert_stalled(Job(cannot_save))


def test_a_call_that_hangs_with_the_interpreter_lock_held_is_ended():
    def stuck_here(world):
        time.sleep(TIMEOUT / 4)  # until the first beat
        ctypes.PyDLL(None).open(b"hung", os.O_RDONLY)

    done = in_a_command(stuck_here).wait(45)
    assert done.codes == [1] and "Timeout" in done.output and "in stuck_here" in done.output


@pytest.mark.slow
def test_a_rendezvous_file_on_a_hung_filesystem_is_given_up(small):
    def cannot_meet():
        os.fsync = lambda _: Path("hung").read_bytes()
        command([*small, "dist.rendezvous=file", f"dist.timeout={TIMEOUT}"])

    assert_stalled(Job(cannot_meet, ranks=2, only=[0]))


def test_the_exit_does_not_wait_for_a_lock_on_the_hung_filesystem():
    def hold(world):
        if world.is_main:
            with locked(Path("run"), world):
                os.replace("hung", "run/lock")
                Path("run/lock").read_bytes()
        world.barrier()

    assert_stalled(in_a_command(hold, ranks=2))


def compile_in_a_subprocess(world):
    subprocess.run([sys.executable, "-c", f"import time\nend = time.time() + {SLOW}\nwhile time.time() < end: pass"])


def tokenize_on_main(world):
    world.on_main(lambda: spin(SLOW))


def read_a_slow_file(world):
    def trickle():
        with open("hung", "wb", buffering=0) as file:
            for _ in range(10):
                file.write(b"text")
                time.sleep(SLOW / 10)

    threading.Thread(target=trickle, daemon=True).start()
    world.on_main(Path("hung").read_bytes)


def wait_for_a_slow_download(world):
    def download():
        for _ in range(10):
            Path("file").write_bytes(bytes(100_000))
            time.sleep(SLOW / 10)

    ThreadPoolExecutor(1).submit(download).result()


def trace_in_python(world):
    """As dynamo does, with no call to progress()."""
    for _ in range(5):
        time.sleep(SLOW / 10)
        time.sleep(SLOW / 10)


def poll_for_another_job(world):
    world.on_main(lambda: [time.sleep(SLOW / 10) for _ in range(10)])


@pytest.mark.slow
@pytest.mark.parametrize(
    "work",
    [
        compile_in_a_subprocess,
        tokenize_on_main,
        read_a_slow_file,
        trace_in_python,
        wait_for_a_slow_download,
        poll_for_another_job,
    ],
)
def test_slow_work_is_no_hang(work):
    in_a_command(work).wait().ok()


def test_a_suspended_command_goes_on():
    def train(world):
        Path("begun").touch()
        while not Path("enough").exists():
            world.progress()
            time.sleep(0.05)

    job = in_a_command(train)
    until(Path("begun").exists)
    job.signal(signal.SIGSTOP)
    time.sleep(SLOW)
    Path("enough").touch()
    job.signal(signal.SIGCONT)
    job.wait().ok()


@pytest.mark.parametrize("ranks", [1, 2])
def test_a_users_program_may_wait_for_as_long_as_it_was_promised(ranks):
    def program():
        with connect(timeout=TIMEOUT) as world:
            with init_distributed(DistConfig(timeout=TIMEOUT), Path()):  # as codsworth.train() does
                pass
            if ranks == 1:
                time.sleep(SLOW)
            else:
                world.on_main(lambda: time.sleep(SLOW))

    run(program, ranks).ok()


def test_watching_a_busy_thread_survives_garbage_collections_that_let_it_run():
    def watch():
        depths = random.Random(0)

        def descend(depth):
            return descend(depth - 1) + 0.5 if depth else time.sleep(0) or 0.0

        gc.callbacks.append(lambda *_: time.sleep(0))  # as a finalizer does that closes a file or frees a tensor
        with ThreadPoolExecutor(1) as pool, init_distributed(DistConfig(), Path()) as world:
            gc.set_threshold(1)
            looks = pool.submit(lambda: [world.heartbeat._made_progress(0) for _ in range(300)])
            while not looks.done():
                descend(depths.randrange(200))
        return any(looks.result())

    assert run(watch).ok().values == [True]
