"""The callbacks that a config asks for, called in order on every rank."""

import json
from pathlib import Path

from codsworth import bucket
from codsworth.callbacks.interface import Run
from codsworth.callbacks.layer_norms import LayerNorms
from codsworth.callbacks.progress import Progress
from codsworth.callbacks.tensorboard import TensorBoard
from codsworth.callbacks.throughput import Throughput
from codsworth.callbacks.tracing import Tracing
from codsworth.callbacks.wandb import Wandb
from codsworth.checkpoint.metrics import Record
from codsworth.checkpoint.run_dir import RunDir
from codsworth.config.schema import Config
from codsworth.config.stages import stages
from codsworth.errors import UserError
from codsworth.model.tensor_files import StateDict
from codsworth.plugins import instantiate
from codsworth.training.parallel import DataParallel

HOOKS = ("on_start", "on_step", "on_save", "on_end")
RESERVED = ("val_loss", "val_bpb", "skipped")  # even in the records that lack them


class Callbacks:
    """The user's come after those that measure and before the loggers, so that what they add to a record is logged."""

    def __init__(self, cfg: Config, run_dir: RunDir, model: DataParallel) -> None:
        loaded = model.loaded
        world = model.world
        self._run = Run(cfg, loaded.callable, 0, world, run_dir.path)
        self._meters: list[object] = [Throughput(loaded.model, stages(cfg), model.mode, world)]
        if cfg.log.profile:
            self._meters.append(Tracing())
        if cfg.log.layer_norms:
            self._meters.append(LayerNorms(loaded.model.get_blocks()))

        # By name, so that the order in which they were typed changes nothing.
        self._own = {
            name: instantiate(f"callbacks.{name}", node) for name, node in sorted((cfg.callbacks or {}).items())
        }
        for name, callback in self._own.items():
            if not any(hasattr(callback, hook) for hook in HOOKS):
                raise UserError(f"callbacks.{name} would never be called. Give it one of: {', '.join(HOOKS)}.")
            if hasattr(callback, "state_dict") != hasattr(callback, "load_state_dict"):
                raise UserError(f"callbacks.{name} needs both state_dict and load_state_dict to resume, or neither.")

        self._loggers: list[object] = [Progress()] if world.is_main else []
        if world.is_main and cfg.log.tensorboard:
            self._loggers.append(TensorBoard())
        if world.is_main and cfg.wandb.mode != "disabled":
            self._loggers.append(Wandb(run_dir))
        self._all = [*self._meters, *self._own.values(), *self._loggers]
        self.awaits_saves = any(hasattr(callback, "on_save") for callback in self._all)

    def on_start(self, step: int) -> None:
        """Once in each launch, when any checkpoint has been loaded."""
        self._run.step = step
        _call(self._all, "on_start", self._run)

    def on_step(self, step: int, record: Record) -> None:
        """After the update and any evaluation, and before any save."""
        self._run.step = step
        _call(self._meters, "on_step", self._run, record)
        if self._own:
            ours = dict.fromkeys(RESERVED) | record
            _call(list(self._own.values()), "on_step", self._run, record)
            if changed := [name for name, value in ours.items() if record.get(name) is not value]:
                raise UserError(
                    f"A callback set {changed[0]!r} in the record, which is the run's own. Use another name."
                )
            for name, value in record.items():
                record[name] = value = value.tolist() if hasattr(value, "tolist") else value  # a tensor, or numpy's
                try:
                    json.dumps(value)
                except TypeError:
                    raise UserError(
                        f"A callback put a {type(value).__name__} in the record as {name!r}. Give a number."
                    ) from None
        _call(self._loggers, "on_step", self._run, record)

    def on_save(self, path: Path) -> None:
        """When the checkpoint at `path` is complete."""
        if self.awaits_saves and (url := bucket.url_of(path)):  # Other ranks' files have gone straight to the bucket.
            path = bucket.fetch(bucket.local(url), ".*")
        _call(self._all, "on_save", self._run, path)

    def on_end(self) -> None:
        """When this launch stops in good order: at the last step, at train.stop_at, or on a signal."""
        _call(self._all, "on_end", self._run)

    def close(self) -> None:
        """After an error too."""
        _call([*self._meters, *self._loggers], "close")

    def state_dict(self) -> StateDict:
        return {name: callback.state_dict() for name, callback in self._own.items() if hasattr(callback, "state_dict")}

    def load_state_dict(self, state: StateDict) -> None:
        """A branch may add a callback or drop one."""
        for name, callback in self._own.items():
            if name in state and hasattr(callback, "load_state_dict"):
                callback.load_state_dict(state[name])


def _call(callbacks: list[object], hook: str, *arguments: object) -> None:
    for callback in callbacks:
        if method := getattr(callback, hook, None):
            method(*arguments)
