"""Tasks that rank 0 feeds and all ranks serve, each taking the next item when it is free."""

import enum
import traceback
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from queue import Queue
from typing import Generic, Literal, TypeVar, cast

from codsworth.distributed.ranks import Ranks


class Signal(enum.Enum):
    STOP = "stop"  # An enum member is still itself after pickling.


STOP = Signal.STOP
Id = TypeVar("Id")
Item = TypeVar("Item")
Value = TypeVar("Value")
Task = tuple[Id, Iterable[Item]] | Signal
Tasks = Iterable[Task[Id, Item]] | Queue[Task[Id, Item]]
Counter = Callable[[int], int]  # Adds to a number that all ranks share, and returns its value before.


@dataclass(frozen=True)
class Result(Generic[Id, Value]):
    id: Id
    status: Literal["done", "failed"]
    value: list[Value] | None = None  # what work returned for each item, in the items' order
    error: str | None = None  # the failing rank and its traceback


def serve(
    ranks: Ranks,
    new_counter: Callable[[], Counter],
    work: Callable[[Id, Item], Value],
    tasks: Tasks[Id, Item] | None,
    results: Queue[Result[Id, Value]] | None,
    main_works: bool,
) -> list[Result[Id, Value]]:
    feed = _feed(tasks)
    finished: list[Result[Id, Value]] = []
    works = main_works or not ranks.is_main or ranks.world_size == 1
    while task := ranks.on_main(lambda: next(feed, None)):
        task_id, items = task
        take, values, error = new_counter(), {}, None
        try:
            while works and (index := take(1)) < len(items):
                values[index] = work(task_id, items[index])
                ranks.progress()
        except Exception:
            error = f"rank {ranks.rank}: {traceback.format_exc()}"
            take(len(items))  # Leaves the others nothing to take.
        shares = ranks.gather((values, error))
        if not ranks.is_main:
            continue
        if errors := [error for _, error in shares if error]:
            finished.append(Result(task_id, "failed", error=errors[0]))
        else:
            merged = {index: value for share, _ in shares for index, value in share.items()}
            finished.append(Result(task_id, "done", [merged[index] for index in range(len(items))]))
        if results is not None:
            results.put(finished[-1])
    return finished


def _feed(tasks: Tasks[Id, Item] | None) -> Iterator[tuple[Id, list[Item]]]:
    if tasks is None:
        return
    # Any queue will do, and multiprocessing's is no Queue.
    source = iter(cast(Queue, tasks).get, STOP) if hasattr(tasks, "put") else tasks
    for task in source:
        if isinstance(task, Signal):
            return
        task_id, items = task
        yield task_id, list(items)
