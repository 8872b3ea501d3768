"""Tasks that rank 0 feeds and all ranks serve, each taking the next item when it is free."""

import enum
import itertools
import queue
import traceback
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, Literal

if TYPE_CHECKING:
    from codsworth.cluster.world import World


class Signal(enum.Enum):
    STOP = "stop"  # An enum member is still itself after pickling.


STOP = Signal.STOP


@dataclass(frozen=True)
class Result:
    id: Any
    status: Literal["done", "failed"]
    value: list[Any] | None = None  # what work returned for each item, in the items' order
    error: str | None = None  # the failing rank and its traceback


def serve(
    world: "World", work: Callable[[Any, Any], Any], tasks: Any, results: "queue.Queue | None", main_works: bool
) -> list[Result]:
    feed, finished = _feed(tasks), []
    works = main_works or not world.is_main or world.world_size == 1
    while (task := world.on_main(lambda: next(feed, STOP))) is not STOP:
        task_id, items = task
        take, values, error = _counter(world), {}, None
        try:
            while works and (index := take(1)) < len(items):
                values[index] = work(task_id, items[index])
                world.progress()
        except Exception:
            error = f"rank {world.rank}: {traceback.format_exc()}"
            take(len(items))  # Leaves the others nothing to take.
        shares = world.gather((values, error))
        if not world.is_main:
            continue
        if errors := [error for _, error in shares if error]:
            finished.append(Result(task_id, "failed", error=errors[0]))
        else:
            merged = {index: value for share, _ in shares for index, value in share.items()}
            finished.append(Result(task_id, "done", [merged[index] for index in range(len(items))]))
        if results is not None:
            results.put(finished[-1])
    return finished


def _feed(tasks: Any) -> Iterator[tuple[Any, list[Any]]]:
    source: Iterable[Any] = iter(tasks.get, STOP) if hasattr(tasks, "put") else () if tasks is None else tasks
    for task_id, items in itertools.takewhile(lambda task: task is not STOP, source):
        yield task_id, list(items)


def _counter(world: "World") -> Callable[[int], int]:
    """A counter that all ranks share. Adding to it returns its value before."""
    world._rounds += 1
    key = f"dispatch/{world._rounds}"
    return lambda amount: world._store.add(key, amount) - amount
