"""Running jobs on every core of every rank, so that a killed preparation repeats only those that had not finished."""

import time
import uuid
from collections.abc import Callable, Mapping
from concurrent.futures import FIRST_COMPLETED, ProcessPoolExecutor, wait
from concurrent.futures.process import BrokenProcessPool
from contextlib import suppress
from multiprocessing import active_children, get_context
from pathlib import Path
from typing import TypeVar

import psutil
from loguru import logger

from codsworth.distributed import signals
from codsworth.distributed.world import World
from codsworth.errors import CodsworthError
from codsworth.files import read_json, revalidate, write_json

T = TypeVar("T")
REPORT_SECONDS = 5.0
POLL_SECONDS = 0.2
_jobs: Mapping[str, Callable[[], object]]  # Forked workers inherit them, so they need not be picklable.


def run_jobs(title: str, jobs: Mapping[str, Callable[[], T]], work: Path, world: World) -> list[T]:
    """The jobs' results, on every rank. Each is kept in `work` as NAME.json, and a job that has one is not run."""
    global _jobs
    _jobs = jobs
    left = world.on_main(lambda: [name for name in jobs if not (work / f"{name}.json").exists()])
    if len(left) < len(jobs):
        logger.info(f"{title}: {len(jobs) - len(left)} of {len(jobs)} were done before.")
    world.on_main((mark := work / world.broadcast(uuid.uuid4().hex)).touch)
    revalidate(work)
    sees = world.gather(mark.exists())  # A node that shares no disk with rank 0 can only wait.
    own = left[sum(sees[: world.rank]) :: sum(sees)] if sees[world.rank] else []
    others = set(active_children())
    pool = ProcessPoolExecutor(min(world.cores, len(own)) or 1, get_context("fork"), signals.die_with_parent)
    began = reported = time.monotonic()
    activity = None
    idle_polls = 0
    try:
        with signals.shielding_children():
            pending = {pool.submit(_run, name, work) for name in own}
        while remaining := world.sum([len(pending)])[0]:
            stop_if_signalled(world, work)
            finished, pending = wait(pending, POLL_SECONDS, FIRST_COMPLETED)
            for future in finished:
                future.result()
            # This process goes on polling whatever becomes of its workers, so it must judge them itself. It counts
            # polls and not seconds, so that a suspended job goes on.
            world.progress()
            before = activity
            activity = _activity()
            idle_polls = idle_polls + 1 if pending and activity == before else 0
            if idle_polls * POLL_SECONDS > world.heartbeat.timeout:
                raise CodsworthError(
                    f"A worker stalled in {title.lower()}, with no progress within dist.timeout "
                    f"({world.heartbeat.timeout:g} s). Check the source and the filesystem of data.dir, or raise "
                    "dist.timeout. The same command goes on from here."
                )
            if (now := time.monotonic()) - reported > REPORT_SECONDS:
                reported = now
                made = len(left) - remaining
                estimate = f", about {(now - began) * remaining / made:,.0f} s left" if made else ""
                logger.info(f"{title}: {len(jobs) - remaining} of {len(jobs)}{estimate}")
    except BrokenProcessPool:
        raise CodsworthError(
            "A preparation worker was killed, perhaps for memory. Run the same command again."
        ) from None
    finally:
        for worker in set(active_children()) - others:
            worker.kill()  # A job may take hours, and an unfinished one leaves no trace.
        pool.shutdown(cancel_futures=True)
    revalidate(work)
    return world.on_main(lambda: [read_json(work / f"{name}.json") for name in jobs])


def _activity() -> object:
    """Stays equal for as long as no worker does anything. One that sleeps is waiting on purpose, as for the hub."""
    with suppress(OSError, psutil.Error):  # Where this cannot be told, they are given the benefit of the doubt.
        if not any("nanosleep" in Path(f"/proc/{one.pid}/wchan").read_text() for one in active_children()):
            return [psutil.Process(one.pid).cpu_times() for one in active_children()]
    return object()


def _run(name: str, work: Path) -> None:
    write_json(work / f"{name}.json", _jobs[name]())


def stop_if_signalled(world: World, work: Path) -> None:
    if signals.agreed(world):
        done = world.on_main(lambda: len(list(work.glob("[!r]*.json"))))  # not requeues.json
        raise signals.Interrupted("Preparation stopped on a signal. The same command goes on from here.", work, done)
