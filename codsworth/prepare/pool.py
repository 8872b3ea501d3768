"""Doing units of work on every core of every rank."""

import multiprocessing
import os
import time
from collections.abc import Callable, Iterable, Sequence
from concurrent.futures import FIRST_COMPLETED, ProcessPoolExecutor, wait
from concurrent.futures.process import BrokenProcessPool
from pathlib import Path
from typing import Protocol, TypeVar

from loguru import logger

from codsworth.distributed import signals
from codsworth.distributed.activity import Stillness
from codsworth.distributed.world import World
from codsworth.errors import CodsworthError

REPORT_SECONDS = 5.0
POLL_SECONDS = 0.2
_do_unit: Callable[[int], None]  # Forked workers inherit it, so a job need not be picklable.


class Unit(Protocol):
    def summary(self, work: Path, /) -> Path:
        """The file that exists once this unit is done."""


U = TypeVar("U", bound=Unit)


def share_out(title: str, units: Sequence[U], job: Callable[[U], None], work: Path, world: World) -> None:
    """Do the units that have no summary yet: each rank its share, in one process for each of its cores."""
    global _do_unit
    left = world.on_main(lambda: [index for index, unit in enumerate(units) if not unit.summary(work).exists()])
    if len(left) < len(units):
        logger.info(f"{title}: {len(units) - len(left)} of {len(units)} were done before.")
    own = [units[index] for index in left[world.rank :: world.world_size]]
    fork = multiprocessing.get_context("fork")
    worked_on_by = fork.RawArray("i", len(own))  # for each unit, the id of the process that is at it now, or 0

    def do_unit(index: int) -> None:
        worked_on_by[index] = os.getpid()
        job(own[index])
        worked_on_by[index] = 0

    _do_unit = do_unit
    pool = ProcessPoolExecutor(max(1, min(world.cores, len(own))), fork, signals.die_with_parent)
    other_children = set(multiprocessing.active_children())
    stillness = Stillness(world.watchdog.timeout)
    began = reported = time.monotonic()
    try:
        with signals.shielding_children():
            pending = {pool.submit(_do, index) for index in range(len(own))}
        while remaining := world.sum([len(pending)])[0]:
            stop_if_signalled(world, work)
            finished, pending = wait(pending, POLL_SECONDS, FIRST_COMPLETED)
            for future in finished:
                future.result()
            _check_workers(title, filter(None, worked_on_by[:]), stillness, world)
            if (now := time.monotonic()) - reported > REPORT_SECONDS:
                reported, made = now, len(left) - remaining
                estimate = f", about {(now - began) * remaining / made:,.0f} s left" if made else ""
                logger.info(f"{title}: {len(units) - remaining} of {len(units)}{estimate}")
    except BrokenProcessPool as error:
        raise CodsworthError(
            "A preparation worker was killed, perhaps for memory. Run the same command again."
        ) from error
    finally:
        for worker in set(multiprocessing.active_children()) - other_children:
            worker.kill()  # A part may take hours, and an unfinished one leaves no trace.
        pool.shutdown(cancel_futures=True)


def _do(index: int) -> None:
    _do_unit(index)


def _check_workers(title: str, busy: Iterable[int], stillness: Stillness, world: World) -> None:
    """The watchdog sees only this process, which goes on polling whatever becomes of its workers."""
    world.progress()
    if stillness.longest(busy) > world.watchdog.limit:
        world.watchdog.give_up(
            f"a worker stalled in {title.lower()}, with no progress within "
            f"dist.timeout ({world.watchdog.timeout:g} s). Check the source and the filesystem of data.dir, "
            "or raise dist.timeout. The same command goes on from here."
        )


def stop_if_signalled(world: World, work: Path) -> None:
    if signals.agreed(world):
        done = world.on_main(lambda: sum(1 for _ in work.glob("[!r]*.json")))
        raise signals.Interrupted("Preparation stopped on a signal. The same command goes on from here.", work, done)
