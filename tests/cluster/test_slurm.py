"""Against real programs: a private two-node Slurm, Open MPI, network namespaces and small filesystems."""

import os
import re
import shutil
import subprocess
import sys
import tempfile
import time
import uuid
from pathlib import Path

import psutil
import pytest
from harness import (
    ROOT,
    Job,
    assert_same_run,
    column,
    dirty_corpus,
    free_port,
    metrics,
    read,
    run,
    same_weights,
    spawn,
    stories,
    until,
    write_jsonl,
)

from codsworth import TokenStore

pytestmark = [pytest.mark.cluster, pytest.mark.skipif(os.geteuid() != 0, reason="a private Slurm needs root")]
CODSWORTH = [sys.executable, "-m", "codsworth"]
TWO_NODES = ["--nodes=2", "--ntasks-per-node=1", "--gpus-per-node=1"]
SUBMIT = ["cluster=cpu", "cluster.nodes=2"]


@pytest.fixture(scope="module")
def sandbox():
    folder, script = tempfile.mkdtemp(dir="/tmp"), ROOT / "tests/slurm-sandbox"
    spawn(script, "up", folder, seconds=900).ok()
    try:
        lines = subprocess.check_output(["bash", "-c", f'eval "$({script} env {folder})"; env -0'], text=True).split(
            "\0"
        )
        with pytest.MonkeyPatch.context() as patch:
            for name, value in (line.split("=", 1) for line in lines if re.match("SLURM|PATH=|OMPI", line)):
                patch.setenv(name, value)
            patch.setenv("PATH", f"{Path(sys.executable).parent}:{os.environ['PATH']}")
            yield
    finally:
        spawn(script, "down", folder)
        shutil.rmtree(folder)


@pytest.fixture
def slurm(sandbox, tmp_path):
    """A checkout to submit from. Afterwards, no process may be left in it."""
    for name in ("codsworth", "conf", "slurm"):
        shutil.copytree(ROOT / name, name)
    yield
    spawn("scancel", "--user=root")
    until(lambda: not spawn("squeue", "-h").output)
    ours = {os.getpid(), *(child.pid for child in psutil.Process().children())}
    until(
        lambda: not [p for p in psutil.process_iter(["cwd"]) if p.info["cwd"] == str(tmp_path) and p.pid not in ours],
        20,
    )


def sbatch(*arguments):
    return spawn("sbatch", "--parsable", *arguments).ok().output.strip()


def submit(*arguments):
    return re.findall(r"Submitted job (\S+)", run(["submit", *arguments]).ok().output)


def field(job, name):
    return re.search(rf"\b{name}=(\S+)", spawn("scontrol", "show", "job", job).output)[1]


def logs():
    return "".join(path.read_text() for path in (*Path().glob("slurm-*.out"), *Path().glob("runs/jobs/*/*.out")))


def wait_for(job, condition, seconds=150):
    """Sits out Slurm's delay on a requeued job. Without it, a restart meets its revoked credential and fails."""

    def check():
        assert field(job, "JobState") != "FAILED" or condition()
        time.sleep(0.2)
        return condition()

    try:
        until(check, seconds)
    except AssertionError as error:
        raise AssertionError(f"{spawn('scontrol', 'show', 'job', job).output}\n{logs()}") from error


def ends(job, state="COMPLETED"):
    wait_for(job, lambda: field(job, "JobState") == state)


def launches():
    return len(read("run/provenance.json")["launches"]) if Path("run/config.yaml").exists() else 0


def is_training(launch):
    return launches() == launch and len(metrics("run")) > read("run/provenance.json")["launches"][-1]["after_step"] + 3


@pytest.mark.parametrize(
    ("launcher", "rendezvous"),
    [
        (["srun", "-N2", "-n3"], "tcp"),
        (["srun", "-N2", "-n2"], "file"),
        (["mpirun", "--oversubscribe", "-n", "2"], "tcp"),
        (["mpirun", "--oversubscribe", "-n", "2"], "file"),
    ],
)
def test_every_launcher_gives_the_same_run(slurm, small, finished, launcher, rendezvous):
    spawn(*launcher, *CODSWORTH, *small, "run.dir=run", f"dist.rendezvous={rendezvous}").ok()
    assert_same_run("run", finished)
    assert read("run/provenance.json")["hardware"]["nodes"] == (2 if launcher[0] == "srun" else 1)


def test_two_jobs_share_the_hosts_and_the_scripts_work(slurm, small, finished):
    jobs = [sbatch(*TWO_NODES, "slurm/train.sbatch", *small[1:], "run.dir=a b'$c", "dist.rendezvous=file")]
    jobs.append(sbatch(*TWO_NODES, "slurm/train-mpi.sbatch", *small[1:], "run.dir=mpi"))
    jobs.append(sbatch("slurm/eval.sbatch", "eval.model=mpi", "eval.watch=true", "eval.output=scores.json"))
    for job in jobs:
        ends(job)
    for folder in ("a b'$c", "mpi"):
        assert_same_run(folder, finished)
        assert read(f"{folder}/provenance.json")["hardware"]["nodes"] == 2
    assert read("scores.json")["val"]["val_loss"] > 0


@pytest.mark.parametrize("how", ["sbatch", "submit", "mpirun"])
def test_warned_preempted_and_killed_it_ends_with_the_same_bits(slurm, small, how):
    recipe = [*small[1:], "train.steps=400", "checkpoint.every=50", "data.num_workers=1"]
    recipe += ["train.shard=true"] * (how == "submit")
    run(["train", *recipe, "run.dir=whole"], ranks=2).ok()
    if how == "submit":
        (job,) = submit(*recipe, *SUBMIT, "run.dir=run")
    else:
        job = sbatch(
            *TWO_NODES, "slurm/train.sbatch" if how == "sbatch" else "slurm/train-mpi.sbatch", *recipe, "run.dir=run"
        )
    wait_for(job, lambda: is_training(1))
    Path("codsworth/cli.py").write_text("raise SystemExit('The checkout has moved on.')")
    spawn("scancel", "--signal=USR1", *(["--batch"] if how == "mpirun" else []), job).ok()
    wait_for(job, lambda: is_training(2))
    sbatch("--partition=urgent", "--nodes=2", "--exclusive", "--wrap=true")
    wait_for(job, lambda: is_training(3))
    for process in psutil.process_iter(["environ"]):  # This job's ranks get no time to save.
        if (
            (process.info["environ"] or {}).get("SLURM_CONF") == os.environ["SLURM_CONF"]
            and process.info["environ"].get("SLURM_JOB_ID") == job
            and "python" in process.name()
        ):
            process.suspend()
    spawn("scontrol", "requeue", job).ok()
    ends(job)
    assert launches() == 4 and same_weights("run", "whole") and column("run", "step") == list(range(1, 401))
    assert logs().count("Stopped on a signal") >= (1 if how == "mpirun" else 2)


def test_a_preemption_that_cancels_with_no_grace_time_is_requeued_even_if_the_save_is_too_slow(slurm, small):
    Path("codsworth/slow.py").write_text("import time\nclass Save:\n    def on_save(self, *_): time.sleep(60)\n")
    recipe = [*small[1:], "train.steps=100000", "run.dir=run", "+callbacks.slow._target_=codsworth.slow.Save"]
    job = sbatch(*TWO_NODES, "--partition=spot", "slurm/train.sbatch", *recipe)
    wait_for(job, lambda: is_training(1))
    sbatch("--partition=urgent", "--nodes=2", "--exclusive", "--wrap=true")
    wait_for(job, lambda: is_training(2) or field(job, "JobState") == "PREEMPTED")
    assert launches() == 2 and read("run/provenance.json")["launches"][1]["after_step"]
    spawn("scancel", job).ok()  # That it was once preempted must not bring it back now.
    ends(job, "CANCELLED")
    assert field(job, "Restarts") == "1"


@pytest.mark.parametrize("how", ["sbatch", "submit"])
def test_a_cancelled_job_saves_and_stays_cancelled(slurm, small, how):
    recipe = [*small[1:], "train.steps=100000", "run.dir=run"]
    job = submit(*recipe, *SUBMIT)[0] if how == "submit" else sbatch(*TWO_NODES, "slurm/train.sbatch", *recipe)
    wait_for(job, lambda: is_training(1))
    spawn("scancel", job).ok()
    ends(job, "CANCELLED")
    assert field(job, "Restarts") == "0" and read("run/checkpoints/latest/state.json")["step"] == len(metrics("run")), (
        logs()
    )


def test_the_time_limit_requeues_without_a_warning(slurm, small):
    job = sbatch(*TWO_NODES, "--signal=USR1@0", "slurm/train.sbatch", *small[1:], "train.steps=100000", "run.dir=run")
    wait_for(job, lambda: is_training(1))
    spawn("scontrol", "update", f"job={job}", "EndTime=now+1").ok()
    wait_for(job, lambda: field(job, "Restarts") == "1")
    assert Path("run/checkpoints/latest").exists()


def test_a_crash_does_not_requeue(slurm):
    job = sbatch(*TWO_NODES, "slurm/train.sbatch", "data.source=nowhere")
    ends(job, "FAILED")
    assert field(job, "Restarts") == "0" and logs().count("matches no file") == 2
    assert "matches no file" in logs().splitlines()[-1]  # again, below the launcher's noise


def test_datatroves_jobs_feed_preparation(slurm):
    dirty_corpus()
    shown = spawn(sys.executable, ROOT / "examples/clean_corpus.py", "raw", "cleaned", "main").ok().output
    [last] = re.findall(r"(?m)^\d+$", shown)
    keys = ["data.source=cleaned/clean", "data.tokenizer=bytes", "data.dir=store"]
    ends(sbatch(f"--dependency=afterok:{last}", "--nodes=1", "slurm/prepare.sbatch", *keys))
    assert sum(split["documents"] for split in read("store/store.json")["splits"].values()) == 40


def test_preparation_survives_a_requeue(slurm):
    write_jsonl("big.jsonl", stories(120_000))
    run(["prepare", "data.source=big.jsonl", "data.max_tokens=1000", "data.vocab_size=300", "data.dir=seed"]).ok()
    keys = ["data.source=big.jsonl", "data.tokenizer=seed"]
    job = sbatch("--nodes=2", "slurm/prepare.sbatch", *keys, "data.dir=cluster")
    wait_for(job, lambda: Path("cluster/.parts/0.json").exists())
    spawn("scancel", "--signal=USR1", job).ok()
    Job(["prepare", *keys, "data.dir=local"]).wait().ok()
    ends(job)
    assert field(job, "Restarts") == "1" and "were done before" in logs()
    assert TokenStore("cluster").fingerprint == TokenStore("local").fingerprint


def test_a_sweep_is_an_array_that_waits_for_a_cpu_job(slurm, small, store):
    data = ["data.dir=fresh", f"data.source={store.parent}/stories.jsonl", "data.tokenizer=bytes"]
    prepare, *jobs = submit(
        "-m", *small[1:], *data, "seed=1,2", "run.dir=sweep", "cluster.gpus=1", "cluster.parallel=1"
    )
    assert "gpu" not in spawn("scontrol", "show", "job", prepare).output and f"afterok:{prepare}" in field(
        jobs[0], "Dependency"
    )
    for job in jobs:
        ends(job)
    assert [len(metrics(folder)) for folder in Path("sweep").iterdir()] == [8, 8] and logs().count("Preparing") == 1


@pytest.fixture
def hosts(sandbox):
    """Two network namespaces, joined by a cable and to nothing else."""
    names = [f"cw{uuid.uuid4().hex[:6]}{side}" for side in "ab"]
    try:
        for name in names:
            spawn("ip", "netns", "add", name).ok()
        spawn(
            "ip", "-n", names[0], "link", "add", "wire", "type", "veth", "peer", "name", "wire", "netns", names[1]
        ).ok()
        for number, name in enumerate(names, 1):
            for change in (f"addr add 10.77.0.{number}/24 dev wire", "link set wire up", "link set lo up"):
                spawn("ip", "-n", name, *change.split()).ok()
        yield names
    finally:
        for name in names:
            spawn("ip", "netns", "delete", name)


@pytest.mark.parametrize("rendezvous", ["tcp", "file"])
def test_two_hosts_need_no_interface_and_notice_a_cut_link(hosts, small, finished, rendezvous):
    def start(rank):
        variables = [f"RANK={rank}", "WORLD_SIZE=2", "MASTER_ADDR=10.77.0.1", f"MASTER_PORT={port}"]
        recipe = [*small, "run.dir=run", "train.steps=100000", "dist.timeout=6", f"dist.rendezvous={rendezvous}"]
        return Job(
            lambda: os.execvp("ip", ["ip", "netns", "exec", hosts[rank], "env", *variables, *CODSWORTH, *recipe])
        )

    port = free_port()
    jobs = [start(0), start(1)]
    until(lambda: len(metrics("run")) > 8)
    spawn("ip", "-n", hosts[0], "link", "set", "wire", "down").ok()
    for rank, job in enumerate(jobs):
        done = job.wait(20)
        assert done.codes == [1] and f"No heartbeat from rank {1 - rank}" in done.output
    assert column("run", "batch_hash")[:8] == column(finished, "batch_hash")


def test_under_srun_rank_0_need_not_be_on_the_first_node(hosts, small, finished):
    def start(node):
        step = {"JOB_ID": 7, "STEP_ID": 0, "NTASKS": 2, "STEP_NODELIST": "10.77.0.[1-2]", "LOCALID": 0}
        variables = [f"SLURM_{name}={x}" for name, x in (step | {"NODEID": node, "PROCID": 1 - node}).items()]
        argv = ["ip", "netns", "exec", hosts[node], "env", *variables, *CODSWORTH, *small, "run.dir=run"]
        return Job(lambda: os.execvp("ip", [*argv, "dist.timeout=30"]))

    for job in [start(0), start(1)]:
        job.wait().ok()
    assert_same_run("run", finished)


def test_mpiruns_remote_ranks_get_all_of_their_nodes_cpus(slurm):
    Path("codsworth/__main__.py").write_text("import os; os.system('echo CPUs $SLURM_CPUS_ON_NODE here')")
    ends(sbatch("--nodes=2", "--ntasks-per-node=2", "--gpus-per-node=2", "slurm/train-mpi.sbatch"))
    assert re.findall(r"CPUs (\d+) here", logs()) == ["8"] * 4


def test_a_full_disk_and_a_read_only_folder_lose_nothing(small, finished):
    Path("disk").mkdir()
    recipe = [*small, "run.dir=disk/run", "checkpoint.every=1", "checkpoint.keep=9"]
    spawn("mount", "-t", "tmpfs", "-o", "size=2m", "tmpfs", "disk").ok()
    try:
        run(recipe).refused("disk is full", "disk/run/", code=1)
        spawn("mount", "-o", "remount,ro", "disk").ok()
        run(recipe).refused("Read-only", "disk/run")
        spawn("mount", "-o", "remount,rw,size=20m", "disk").ok()
        assert "Resuming" in run(recipe).ok().output and same_weights("disk/run", finished)
    finally:
        spawn("umount", "disk")
