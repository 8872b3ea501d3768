"""The sbatch scripts as most clusters run them: with old system tools, and with signals sent to the task alone.

The private Slurm of test_slurm.py has no cgroups and so signals every process. Here srun is a stand-in that becomes
the task, and the test does the signalling.
"""

import os
import re
import shutil
import signal
import sys
from pathlib import Path

import psutil
import pytest
from harness import ROOT, Job, metrics, read, until

TORCHRUN = [sys.executable, "-m", "torch.distributed.run", "--standalone"]


@pytest.fixture
def sbatch(stand_in, old_env):
    for name in ("codsworth", "conf", "slurm"):
        shutil.copytree(ROOT / name, name)
    stand_in("python", f'exec {sys.executable} "$@"')
    stand_in("scontrol", "[[ $2 != hostnames ]] || echo 127.0.0.1")
    stand_in("srun", 'while [[ $1 == -* ]]; do shift; done\necho $$ >task.tmp; mv task.tmp task\nexec "$@"')
    allocation = {"SLURM_JOB_ID": os.getpid(), "SLURM_JOB_NUM_NODES": 1, "SLURM_NODEID": 0, "RANKS_PER_NODE": 2}

    def start(*argv):
        return Job(lambda: (os.setsid(), os.execvp("bash", ["bash", *argv])), env=allocation)

    yield start
    if Path("task").exists():
        end(int(Path("task").read_text()))


def end(pid):
    """Leaves nothing running after a failure."""
    if psutil.pid_exists(pid):
        for process in [*psutil.Process(pid).children(recursive=True), psutil.Process(pid)]:
            process.kill()


def task():
    until(Path("task").exists, 20)
    return psutil.Process(int(Path("task").read_text()))


def wait_for_steps(job):
    until(lambda: len(metrics("run")) > 2 or not job.processes[0].is_alive(), 180)
    assert metrics("run"), job.output()


def assert_saved(done):
    assert "Stopped on a signal" in done.output, done.output
    assert read("run/checkpoints/latest/state.json")["step"] == len(metrics("run"))


@pytest.mark.slow
def test_a_warning_to_the_launcher_alone_makes_the_ranks_save(sbatch, small):
    with open("slurm/env.sh", "a") as settings:
        settings.write("container=(env INSIDE=yes)\n")
    job = sbatch("slurm/train.sbatch", *small[1:], "train.steps=100000", "run.dir=run")
    wait_for_steps(job)
    assert [rank.environ()["INSIDE"] for rank in task().children()] == ["yes", "yes"]
    task().send_signal(signal.SIGUSR1)
    done = job.wait(60).ok()
    assert_saved(done)
    assert "Traceback" not in done.output


@pytest.mark.slow
def test_a_warning_that_comes_before_the_ranks_have_started_is_kept(sbatch, small):
    job = sbatch("slurm/train.sbatch", *small[1:], "train.steps=100000", "run.dir=run")
    until(lambda: any("torch/lib" in region.path for region in task().memory_maps()))  # It is importing torch.
    task().send_signal(signal.SIGUSR2)
    assert "on a signal" in job.wait(120).ok().output


@pytest.mark.slow
def test_plain_torchrun_passes_the_warning_on_with_the_documented_flag(small):
    flag = re.search(r"--signals-to-handle=[A-Z12,]+", (ROOT / "docs/clusters.md").read_text())[0]
    argv = [*TORCHRUN, flag, "-m", "codsworth", *small, "train.steps=100000", "run.dir=run"]
    job = Job(lambda: os.execv(argv[0], argv))
    try:
        wait_for_steps(job)
        job.signal(signal.SIGUSR1)
        assert_saved(job.wait(60))
    finally:
        end(job.processes[0].pid)


def test_a_script_without_torchrun_runs_with_old_tools(sbatch, store):
    job = sbatch(
        "slurm/prepare.sbatch", f"data.source={store.parent}/stories.jsonl", "data.tokenizer=bytes", "data.dir=a b"
    )
    job.wait().ok()
    assert Path("a b/store.json").exists()


@pytest.mark.parametrize("script", sorted((ROOT / "slurm").glob("*.sbatch")), ids=lambda path: path.name)
def test_every_script_asks_for_memory(script):
    assert re.search(r"^#SBATCH --mem=\d+G$", script.read_text(), re.MULTILINE)
