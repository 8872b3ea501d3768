"""A checkpoint is the model, the data position, and other parts' state_dicts. Training goes on as it is written."""

import shutil
import time
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import asdict
from pathlib import Path
from typing import Any

from loguru import logger

from codsworth import bucket
from codsworth.checkpoint import checkpoints
from codsworth.checkpoint.run_dir import RunDir
from codsworth.checkpoint.sharded import ShardWriter
from codsworth.checkpoint.start import Start
from codsworth.checkpoint.uploads import Uploads
from codsworth.config.checks import format_size
from codsworth.config.schema import Config
from codsworth.config.stages import stage_at
from codsworth.data.chat import equip_for_chat, turn_end_id
from codsworth.data.dataset import TrainData
from codsworth.data.tokenizer import inherited_files
from codsworth.files import Json, aside, sync
from codsworth.model import storage
from codsworth.model.shards import is_sharded
from codsworth.model.tensor_files import Tensors, with_new_ids, write_tensors
from codsworth.training.schedule import decay_start
from codsworth.training.trainer import Trainer


class Checkpointer:
    _writing: Future[Any] | None = None

    def __init__(
        self, cfg: Config, run_dir: RunDir, trainer: Trainer, data: TrainData, callbacks: checkpoints.Stateful
    ) -> None:
        self._cfg = cfg
        self._run_dir = run_dir
        self._data = data
        self._loaded = trainer.model.loaded
        self._plans = trainer.plans
        self._world = trainer.world
        # With the model and the data position, these make up a checkpoint.
        self._parts: dict[str, checkpoints.Stateful] = {
            "optimizer": trainer.optimizer,
            "trainer": trainer,
            "callbacks": callbacks,
        }
        if trainer.average:
            self._parts["average"] = trainer.average
        self._decay_start = decay_start(cfg.schedule, cfg.train.steps)
        self.about: Json = {}  # what each checkpoint says of this launch
        self.in_background = self._plans.fits_background_save()
        self._shards = ShardWriter(self._loaded, self._world) if self._plans.shard > 1 else None
        self._inherited_files = inherited_files(str(cfg.model.name)) if cfg.model.is_pretrained else {}
        self._turn_end_id = turn_end_id(data.corpus.tokenizer) if data.corpus.tokenizer.template else None
        self._writer = ThreadPoolExecutor(1, "checkpoint")
        self._uploads = Uploads.current  # if the run lies in a bucket
        self._saved_at = time.monotonic()
        if not self.in_background:
            logger.info("Training will wait for each save, since a copy of the state does not fit in host memory.")

    def load(self, start: Start) -> None:
        if not start.checkpoint:
            return
        with self._world.idle():  # Another node may not have it yet.
            bucket.fetch(start.checkpoint, ".*" if start.state else f"(?!{checkpoints.OPTIMIZER}).*")
        grown = storage.restore(start.checkpoint, self._loaded)
        for name, part in self._parts.items():
            if start.state and name in start.state["parts"]:  # A branch may have a part that its parent lacked.
                stored = checkpoints.read_part(start.checkpoint, start.state, name, self._world.device)
                part.load_state_dict(with_new_ids(stored, grown))
        if start.position:
            self._data.go_to(start.position)
        logger.info(f"{'Resuming' if start.resuming else 'Branching'} from {start.checkpoint}.")

    def check(self) -> None:
        """Before the first step, and not hours later: whether the callbacks' state can be saved, and there is room."""
        checkpoints.pack("callbacks", self._parts["callbacks"].state_dict())
        settings = self._cfg.checkpoint
        footprint = self._plans.at(0).footprint
        lasting = self._cfg.train.steps // settings.keep_every if settings.keep_every and not self._uploads else 0
        needed = (settings.keep + 2) * footprint.checkpoint  # with the one before the decay, and one being written
        needed += lasting * (footprint.weights if settings.keep_weights_only else footprint.checkpoint)
        free = shutil.disk_usage(self._run_dir.path).free
        message = f"Peak disk use: up to {format_size(needed)}, and {format_size(free)} is free."
        logger.log("WARNING" if needed > free else "INFO", message)

    def is_due(self, step: int) -> bool:
        settings = self._cfg.checkpoint
        is_regular = any(every and step % every == 0 for every in (settings.every, settings.keep_every))
        return is_regular or step == self._decay_start  # A run can be extended from there.

    def is_overdue(self) -> bool:
        """By rank 0's clock. This is also the moment to hear of a write that failed."""
        if self._writing and self._writing.done():
            self.wait()
        if self._uploads:
            self._uploads.poll()
        return self._world.is_main and 0 < self._cfg.checkpoint.minutes * 60 <= time.monotonic() - self._saved_at

    def save(self, step: int, wait: bool, prune: bool) -> Path:
        """Holds up training only for a copy to host memory, unless told to `wait` until all ranks can read the result.

        A run that is diverging does not `prune`, and so keeps the checkpoints from before. Every rank must call this.
        """
        self.wait()
        copy = self.in_background and not wait
        values = {"data": self._data.position(step).to_dict() | {"seq_len": stage_at(self._cfg, step).seq_len}}
        tensors = {storage.WEIGHTS: self._loaded.state_dict()}
        for name, part in self._parts.items():
            values[name], tensors[name] = checkpoints.pack(name, part.state_dict())
        decayed = step > (self._cfg.schedule.warmup if self._decay_start is None else self._decay_start)
        state = self.about | {
            "step": step,
            "decayed": decayed,
            "plan": asdict(self._plans.at(step).plan),
            "parts": values,
        }
        path = checkpoints.path_of(self._run_dir.checkpoints, step)
        partial = aside(path)
        if self._shards:
            if not self._uploads:  # Each rank uploads from a folder of its own, so nodes need no shared disk.
                partial = self._world.broadcast(partial)
            sharded = {
                name: tensors.pop(name) for name in list(tensors) if any(map(is_sharded, tensors[name].values()))
            }
            for file in self._shards.own_files(sharded):
                self._writing = self._writer.submit(self._shards.write, partial, file, step)
                if not copy:  # A rank then holds one file's worth at a time.
                    self.wait()
        if self._world.is_main:
            tensors = {name: _snapshot(own, copy) for name, own in tensors.items()}
            self._writing = self._writer.submit(self._write, path, partial, state, tensors, prune)
        elif self._shards:
            self._writing = self._writer.submit(self._shards.finish, partial)
        if self._uploads:
            self._uploads.add(step, path if self._world.is_main else partial, self._writing, self._decay_start, prune)
        if not copy:
            self.wait()
        if wait:
            if self._uploads:
                self._uploads.poll(block=True)
            self._world.barrier()
        self._saved_at = time.monotonic()
        return path

    def wait(self) -> None:
        writing = self._writing
        self._writing = None
        if writing:
            with self._world.idle():
                writing.result()

    def close(self) -> None:
        self._writer.shutdown()

    def _write(self, path: Path, partial: Path, state: Json, tensors: dict[str, Tensors], prune: bool) -> None:
        tokenizer = self._data.corpus.tokenizer
        storage.check_finite(self._loaded, tensors.get(storage.WEIGHTS, {}), state["step"])

        def fill(folder: Path) -> dict[str, str]:
            checksums = self._shards.finish(folder) if self._shards else {}
            storage.save(folder, self._loaded, tensors.pop(storage.WEIGHTS, {}), tokenizer.end_id, tokenizer.start_id)
            if not self._inherited_files:
                tokenizer.save(folder)
            for name, content in self._inherited_files.items():
                (folder / name).write_bytes(content)
            if tokenizer.template:
                equip_for_chat(folder, tokenizer, self._turn_end_id)
            for name, own in tensors.items():
                if own or name == checkpoints.OPTIMIZER:  # Its file marks a checkpoint as whole, even with no tensors.
                    write_tensors(folder, name, own)
            tensors.clear()
            return checksums

        sync(self._run_dir.metrics)  # No checkpoint may be ahead of the metrics.
        checkpoints.write(path, state, fill, partial)
        if not self._uploads:
            if prune:
                checkpoints.prune(path.parent, state["step"], self._cfg.checkpoint, self._decay_start)
            logger.info(f"Saved {path}.")


def _snapshot(tensors: Tensors, copy: bool) -> Tensors:
    """Without a `copy` on the host they stay on their device, and reach the host a file at a time.

    safetensors refuses two tensors that share their memory, so the second is always copied.
    """
    moved = {}
    seen = set()
    for name, tensor in tensors.items():
        address = tensor.untyped_storage().data_ptr()
        moved[name] = tensor.detach().to("cpu" if copy else tensor.device, copy=copy or address in seen).contiguous()
        seen.add(address)
    return moved
