"""A checkpoint is the model and every other part's state_dict. It is written while training goes on."""

import time
from collections.abc import Mapping
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import asdict
from pathlib import Path
from typing import Any

from loguru import logger
from torch import Tensor

from codsworth.checkpoint import checkpoints
from codsworth.checkpoint.parts import Stateful, pack
from codsworth.checkpoint.run_dir import RunDir
from codsworth.config.schema import Config
from codsworth.data.chat import equip_for_chat
from codsworth.data.tokenizer import Tokenizer, tokenizer_files
from codsworth.distributed.world import World
from codsworth.files import aside, sync
from codsworth.model import storage
from codsworth.model.creation import LoadedModel
from codsworth.model.interface import device_of
from codsworth.model.pretrained import side_files
from codsworth.model.shards import is_sharded
from codsworth.model.tensor_files import Grown, write_tensors
from codsworth.training.schedule import decay_start
from codsworth.training.sharded_saving import ShardWriter
from codsworth.training.start import Start
from codsworth.tuning.stages import TunedRun

Tensors = dict[str, Tensor]


def restore(start: Start, loaded: LoadedModel, parts: Mapping[str, Stateful]) -> None:
    if not start.checkpoint:
        return
    grown = storage.restore(start.checkpoint, loaded)
    for name, part in parts.items():
        if start.state and name in start.state["parts"]:  # A branch may have a part that its parent lacked.
            stored = checkpoints.read_part(start.checkpoint, start.state, name, device_of(loaded.model))
            part.load_state_dict(Grown(stored, grown) if grown else stored)
    logger.info(f"{'Resuming' if start.resuming else 'Branching'} from {start.checkpoint}.")


class Saver:
    def __init__(
        self,
        folder: RunDir,
        loaded: LoadedModel,
        tokenizer: Tokenizer,
        parts: Mapping[str, Stateful],
        about: dict[str, Any],
        tuned: TunedRun,
        config: Config,
        world: World,
    ) -> None:
        """`about` describes the launch."""
        self._folder, self._loaded, self._tokenizer, self._parts, self._about = folder, loaded, tokenizer, parts, about
        self._settings, self._tuned, self._world = config.checkpoint, tuned, world
        self._decay_start, self._warmup = decay_start(config.schedule, config.train.steps), config.schedule.warmup
        original = config.model.name if loaded.is_pretrained else None
        self._inherited = tokenizer_files(original) | side_files(original) if original else {}
        self._shards = ShardWriter(loaded, world) if is_sharded(loaded.model) else None
        self._writer = ThreadPoolExecutor(1, "checkpoint")
        self._writing: Future[Any] | None = None
        self._saved_at = time.monotonic()

    def check_storable(self) -> None:
        """State that a checkpoint cannot hold is refused now, and not hours later. The optimizer has none yet."""
        for name in sorted(self._parts.keys() - {checkpoints.OPTIMIZER}):
            pack(name, self._parts[name].state_dict())

    def due(self, step: int) -> bool:
        return any(every and step % every == 0 for every in (self._settings.every, self._settings.keep_every))

    def overdue(self) -> bool:
        """By rank 0's clock. Also the moment to hear of a write that failed."""
        if self._writing and self._writing.done():
            self.wait()
        return self._world.is_main and 0 < self._settings.minutes * 60 <= time.monotonic() - self._saved_at

    def save(self, step: int, wait: bool, healthy: bool) -> Path:
        """Holds up training only for a copy to host memory, unless told to `wait` until all ranks can read the result.

        Older checkpoints are pruned only for a `healthy` one, so that a run which diverges keeps those from before.
        Every rank must call this.
        """
        self.wait()
        began, copy = time.monotonic(), self._tuned.background_save and not wait
        values, tensors = {}, {storage.WEIGHTS: self._loaded.state_dict()}
        for name, part in self._parts.items():
            values[name], tensors[name] = pack(name, part.state_dict())
        path = checkpoints.path_of(self._folder.checkpoints, step)
        partial = aside(path)
        if self._shards:
            partial = self._world.broadcast(partial)
            self._write_shards(self._shards, partial, tensors, step, copy)
        if self._world.is_main:
            tensors = {name: _on_host(own, copy) for name, own in tensors.items()}
            self._writing = self._writer.submit(self._write, partial, step, values, tensors, healthy, began)
        elif self._shards:
            self._writing = self._writer.submit(self._shards.finish)
        if not copy:
            self.wait()
        if wait:
            self._world.barrier()
        self._saved_at = time.monotonic()
        logger.debug(f"The save of step {step} held up training for {self._saved_at - began:.2f} s.")
        return path

    def wait(self) -> None:
        writing, self._writing = self._writing, None
        if writing:
            writing.result()

    def close(self) -> None:
        self._writer.shutdown()

    def _write_shards(
        self, shards: ShardWriter, partial: Path, tensors: dict[str, Tensors], step: int, copy: bool
    ) -> None:
        """Takes the sharded parts out of `tensors`. Unless a `copy` fits, a rank holds one file's worth at a time."""
        sharded = {name: tensors.pop(name) for name in list(tensors) if any(map(is_sharded, tensors[name].values()))}
        for file in shards.own_files(sharded):
            written = self._writer.submit(shards.write, partial, file, step)
            if not copy:
                written.result()

    def _write(
        self, partial: Path, step: int, values: dict[str, Any], tensors: dict[str, Tensors], healthy: bool, began: float
    ) -> None:
        path = checkpoints.path_of(self._folder.checkpoints, step)
        storage.check_finite(self._loaded, tensors.get(storage.WEIGHTS, {}), step)

        def fill(folder: Path) -> dict[str, str]:
            checksums = self._shards.finish() if self._shards else {}
            marks = self._tokenizer.end_id, self._tokenizer.start_id
            storage.save(folder, self._loaded, tensors.pop(storage.WEIGHTS, {}), *marks)
            if not self._inherited:
                self._tokenizer.save(folder)
            for name, content in self._inherited.items():
                (folder / name).write_bytes(content)
            equip_for_chat(folder, self._tokenizer)
            for name, own in tensors.items():
                if own or name == checkpoints.OPTIMIZER:  # Its file marks a checkpoint as whole, even with no tensors.
                    write_tensors(folder, name, own)
            tensors.clear()
            return checksums

        decayed = step > (self._warmup if self._decay_start is None else self._decay_start)
        sync(self._folder.metrics)  # No checkpoint may be ahead of the metrics.
        about = self._about | {"plan": asdict(self._tuned.at(step).plan)}
        checkpoints.write(path, {"step": step, "decayed": decayed, **about, "parts": values}, fill, partial)
        if healthy:
            checkpoints.prune(path.parent, step, self._settings, self._decay_start)
        logger.info(f"Saved {path} in {time.monotonic() - began:.1f} s.")


def _on_host(tensors: Mapping[str, Tensor], copy: bool) -> Tensors:
    """safetensors refuses two tensors that share their memory, so the second is always copied."""
    moved, seen = {}, set()
    for name, tensor in tensors.items():
        address = tensor.untyped_storage().data_ptr()
        moved[name] = tensor.detach().to("cpu", copy=copy or address in seen).contiguous()
        seen.add(address)
    return moved
