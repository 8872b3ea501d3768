"""Tasks that rank 0 feeds and all ranks serve, each taking the next item when it is free."""

import enum
import traceback
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from queue import Queue
from typing import TYPE_CHECKING, Any, Generic, Literal, TypeVar

if TYPE_CHECKING:
    from codsworth.distributed.world import World


class Stop(enum.Enum):
    STOP = "stop"  # An enum member is still itself after pickling.


STOP = Stop.STOP
T = TypeVar("T")
Task = tuple[Any, Iterable[Any]] | Stop  # an id, and the items
Tasks = Iterable[Task] | Queue[Task]


@dataclass(frozen=True)
class Result(Generic[T]):
    id: Any
    status: Literal["done", "failed"]
    value: list[T] | None = None  # what work returned for each item, in the items' order
    error: str | None = None  # the failing rank and its traceback


def serve(
    world: "World", work: Callable[[Any, Any], T], tasks: Tasks, results: Queue[Result[T]] | None, main_works: bool
) -> list[Result[T]]:
    feed = _feed(tasks)
    finished: list[Result[T]] = []
    works = main_works or not world.is_main or world.world_size == 1
    while task := world.on_main(lambda: next(feed, None)):
        task_id, items = task
        taken, values, error = f"taken/{next(world.task_numbers)}", {}, None  # `taken` names a counter in the store.
        try:
            while works and (index := world.store.add(taken, 1) - 1) < len(items):
                values[index] = work(task_id, items[index])
                world.progress()
        except Exception:
            error = f"rank {world.rank}: {traceback.format_exc()}"
            world.store.add(taken, len(items))  # Leaves the others nothing to take.
        all_values, errors = zip(*world.gather((values, error)))
        if not world.is_main:
            continue
        if any(errors):
            finished.append(Result(task_id, "failed", error=next(filter(None, errors))))
        else:
            merged = {index: value for values in all_values for index, value in values.items()}
            finished.append(Result(task_id, "done", [merged[index] for index in range(len(items))]))
        if results is not None:
            results.put(finished[-1])
    return finished


def _feed(tasks: Any) -> Iterator[tuple[Any, list[Any]]]:
    # Any queue will do, and multiprocessing's is no Queue.
    for task in iter(tasks.get, STOP) if hasattr(tasks, "put") else tasks:
        if task is STOP:
            return
        task_id, items = task
        yield task_id, list(items)
