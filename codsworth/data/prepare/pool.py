"""Doing units of work on every core of every rank."""

import multiprocessing
import time
from collections.abc import Callable, Sequence
from concurrent.futures import FIRST_COMPLETED, ProcessPoolExecutor, wait
from concurrent.futures.process import BrokenProcessPool
from pathlib import Path
from typing import Any

from loguru import logger

from codsworth.cluster import signals
from codsworth.cluster.world import World
from codsworth.errors import CodsworthError

REPORT_SECONDS = 5.0
_job: Callable[[Any], None]  # what a forked worker does with each unit of work


def share_out(title: str, units: Sequence[Any], job: Callable[[Any], None], work: Path, world: World) -> None:
    """Do the units that have no summary yet: each rank its share, in one process for each of its cores."""
    global _job
    _job = job
    left = world.on_main(lambda: [index for index, unit in enumerate(units) if not unit.summary(work).exists()])
    if len(left) < len(units):
        logger.info(f"{title}: {len(units) - len(left)} of {len(units)} were done before.")
    own = [units[index] for index in left[world.rank :: world.world_size]]
    fork = multiprocessing.get_context("fork")
    pool = ProcessPoolExecutor(max(1, min(world.cores, len(own))), fork, signals.die_with_parent)
    began = reported = time.monotonic()
    try:
        with signals.shielding_children():
            pending = {pool.submit(_do, unit) for unit in own}
        while remaining := world.sum([len(pending)])[0]:
            stop_if_signalled(world, work)
            finished, pending = wait(pending, 0.2, FIRST_COMPLETED)
            for future in finished:
                future.result()
            if (now := time.monotonic()) - reported > REPORT_SECONDS:
                reported, made = now, len(left) - remaining
                estimate = f", about {(now - began) * remaining / made:,.0f} s left" if made else ""
                logger.info(f"{title}: {len(units) - remaining} of {len(units)}{estimate}")
    except BrokenProcessPool as error:
        raise CodsworthError(
            "A preparation worker was killed, perhaps for memory. Run the same command again."
        ) from error
    finally:
        for process in list(pool._processes.values()):  # A part may take hours, and an unfinished one leaves no trace.
            process.kill()
        pool.shutdown(cancel_futures=True)


def _do(unit: Any) -> None:
    _job(unit)


def stop_if_signalled(world: World, work: Path) -> None:
    if signals.agreed(world):
        done = world.on_main(lambda: sum(1 for _ in work.glob("[!r]*.json")))
        raise signals.Interrupted("Preparation stopped on a signal. The same command goes on from here.", work, done)
