"""What a callback is given, and when it is called."""

import json
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from torch import nn

from codsworth.checkpoint.metrics import Record
from codsworth.config.schema import Config
from codsworth.distributed.world import World
from codsworth.errors import UserError

HOOKS = ("on_start", "on_step", "on_save", "on_end")
TAKEN = ("val_loss", "val_bpb", "skipped")  # even in the records that lack them


@dataclass
class Run:
    config: Config
    model: nn.Module
    step: int  # the last one finished
    world: World
    folder: Path


class Callbacks:
    """Objects with any of the HOOKS, called in order on every rank.

    `own` are the user's. They come after those that measure and before those that write, so that what they add to a
    record is written.
    """

    def __init__(self, measuring: list[object], own: dict[str, object], writing: list[object]) -> None:
        self._measuring, self._own, self._writing = measuring, own, writing
        for name, callback in own.items():
            if not any(hasattr(callback, hook) for hook in HOOKS):
                raise UserError(f"callbacks.{name} would never be called. Give it one of: {', '.join(HOOKS)}.")
            if hasattr(callback, "state_dict") != hasattr(callback, "load_state_dict"):
                raise UserError(f"callbacks.{name} needs both state_dict and load_state_dict to resume, or neither.")
        self._all = [*measuring, *own.values(), *writing]

    @property
    def hear_of_saves(self) -> bool:
        return any(hasattr(callback, "on_save") for callback in self._all)

    def on_start(self, run: Run) -> None:
        """Once in each launch, when any checkpoint has been restored."""
        _call(self._all, "on_start", run)

    def on_step(self, run: Run, record: Record) -> None:
        """After the update and any evaluation, and before any save."""
        _call(self._measuring, "on_step", run, record)
        if self._own:
            ours = dict.fromkeys(TAKEN) | record
            _call(list(self._own.values()), "on_step", run, record)
            if changed := [name for name, value in ours.items() if record.get(name) is not value]:
                raise UserError(
                    f"A callback set {changed[0]!r} in the record, which is the run's own. Use another name."
                )
            record.update({name: _plain(name, value) for name, value in record.items()})
        _call(self._writing, "on_step", run, record)

    def on_save(self, run: Run, path: Path) -> None:
        """When the checkpoint at `path` is complete."""
        _call(self._all, "on_save", run, path)

    def on_end(self, run: Run) -> None:
        """When this launch stops in good order: at the last step, at train.stop_at, or on a signal."""
        _call(self._all, "on_end", run)

    def close(self) -> None:
        """After an error too."""
        _call([*self._measuring, *self._writing], "close")

    def state_dict(self) -> dict[str, Any]:
        return {name: callback.state_dict() for name, callback in self._own.items() if hasattr(callback, "state_dict")}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """A branch may add a callback or drop one."""
        for name, callback in self._own.items():
            if name in state and hasattr(callback, "load_state_dict"):
                callback.load_state_dict(state[name])


def _call(callbacks: list[object], hook: str, *arguments: object) -> None:
    for callback in callbacks:
        if method := getattr(callback, hook, None):
            method(*arguments)


def _plain(name: str, value: Any) -> Any:
    """A tensor or a numpy number as Python's own."""
    value = value.tolist() if hasattr(value, "tolist") else value
    try:
        json.dumps({name: value})
    except TypeError:
        raise UserError(
            f"A callback put a {type(value).__name__} in the record as {name!r}. Give a number, or text."
        ) from None
    return value
