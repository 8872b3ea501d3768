"""Asking Slurm to run this job again. A job that exits by itself within the grace period is otherwise over."""

import re
import signal
import subprocess
import threading
from collections.abc import Collection, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from loguru import logger

from codsworth.config.schema import ClusterConfig
from codsworth.distributed import signals
from codsworth.distributed.launch import slurm_job
from codsworth.distributed.world import World
from codsworth.files import read_json, write_json


def wants_requeue(job: dict[str, str], received: Collection[int]) -> bool:
    """Preemption, the time limit and scancel all send TERM, so only the job's record tells them apart."""
    if signal.SIGINT in received or job.get("BatchFlag", "0") == "0":
        return False
    if job.get("JobState") == "TIMEOUT" or job.get("Reason") == "TimeLimit":
        return True
    if job.get("JobState") != "RUNNING":
        return is_cancelled_by_preemption(job)
    return job.get("PreemptTime", "None") != "None" or set(received) <= signals.WARNINGS


def is_cancelled_by_preemption(job: dict[str, str]) -> bool:
    """As under PreemptMode=CANCEL, once any grace time is over. A job that Slurm has requeued has no PreemptTime."""
    return job.get("JobState") in ("COMPLETING", "PREEMPTED") and job.get("PreemptTime", "None") != "None"


@contextmanager
def before_the_kill(job_id: str) -> Iterator[None]:
    """Requeue such a job at once, since it may be killed before its step and its save are done."""
    ended = threading.Event()

    def watch() -> None:
        while not ended.wait(1):
            with suppress(OSError, subprocess.SubprocessError):
                if signal.SIGTERM in signals.received and is_cancelled_by_preemption(_show(job_id)):
                    _scontrol("requeue", job_id)
                    return

    threading.Thread(target=watch, daemon=True).start()
    try:
        yield
    finally:
        ended.set()


def after_signal(world: World, settings: ClusterConfig, stop: signals.Interrupted) -> bool:
    """Requeue if the signal calls for it. The other ranks wait, since a launcher may end the job when one exits."""
    received = {number for numbers in world.gather(list(signals.received)) for number in numbers}
    return world.on_main(lambda: requeue(settings, stop.folder or Path("runs"), stop.progress, received))


@contextmanager
def on_interruption(world: World, settings: ClusterConfig) -> Iterator[None]:
    """For work that has no result until it is done: stopping early is a failure, unless the job will come back."""
    try:
        yield
    except signals.Interrupted as stop:
        if not after_signal(world, settings, stop):
            raise


def requeue(settings: ClusterConfig, folder: Path, progress: int, received: Collection[int] = ()) -> bool:
    """`progress` is any count that grows while work gets done; `folder` remembers it from one requeue to the next."""
    if not (settings.requeue and (job := slurm_job())):
        return False
    job_id = job[0]
    try:
        if not wants_requeue(_show(job_id), received):
            return False
        record = folder / "requeues.json"
        last = read_json(record, {})
        fruitless = last["count"] if (last.get("job"), last.get("progress")) == (job_id, progress) else 0
        if fruitless >= settings.max_requeues:
            logger.error(f"Not requeueing: {fruitless} requeues made no progress. Raise the job's time limit.")
            return False
        write_json(record, {"format": 1, "job": job_id, "progress": progress, "count": fruitless + 1})
        logger.info(f"Requeueing job {job_id}, which then goes on by itself.")
        _scontrol("requeue", job_id)
    except (OSError, subprocess.SubprocessError) as error:
        logger.warning(f"Cannot requeue job {job_id}: {getattr(error, 'stderr', None) or error}. Submit it again.")
        return False
    return True


def is_queued(job: str) -> bool:
    """Whether Slurm runs that job, or is going to."""
    try:
        return _show(job).get("JobState") in ("PENDING", "RUNNING", "REQUEUED", "SUSPENDED", "COMPLETING")
    except (OSError, subprocess.SubprocessError):
        return False


def _show(job: str) -> dict[str, str]:
    return dict(re.findall(r"(\w+)=(\S*)", _scontrol("show", "job", job)))


def _scontrol(*arguments: str) -> str:
    # Slurm keeps sending TERM to every process of the job, scontrol included.
    with signals.shielding_children():
        return subprocess.run(["scontrol", *arguments], capture_output=True, text=True, check=True, timeout=60).stdout
