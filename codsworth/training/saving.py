"""What goes into a checkpoint and comes out of one, and writing it while training goes on."""

import time
from collections.abc import Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path
from typing import Any

import torch
from loguru import logger
from safetensors import safe_open
from safetensors.torch import save_file
from torch import Tensor

from codsworth.cluster.world import World
from codsworth.config.schema import Config
from codsworth.data.tokenizer import Tokenizer, tokenizer_files
from codsworth.errors import CodsworthError, UserError
from codsworth.files import sync
from codsworth.model import storage
from codsworth.run import checkpoints
from codsworth.run.folder import RunFolder
from codsworth.training.schedule import decay_start


class Saver:
    def __init__(
        self,
        folder: RunFolder,
        loaded: storage.Loaded,
        optimizers: list[Any],
        tokenizer: Tokenizer,
        config: Config,
        world: World,
        background: bool,
    ) -> None:
        self._folder, self._loaded, self._optimizers = folder, loaded, optimizers
        self._tokenizer, self._inherited = tokenizer, tokenizer_files(config.model.name) if config.model.name else {}
        self._config, self._world, self._background = config, world, background
        self._writer = ThreadPoolExecutor(1, "checkpoint")
        self._writing: Future[None] | None = None
        self._saved_at = time.monotonic()

    def due(self, step: int) -> bool:
        return any(
            every and step % every == 0 for every in (self._config.checkpoint.every, self._config.checkpoint.keep_every)
        )

    def overdue(self) -> bool:
        """By rank 0's clock. Also the moment to hear of a write that failed."""
        if self._writing and self._writing.done():
            self.wait()
        return self._world.is_main and 0 < self._config.checkpoint.minutes * 60 <= time.monotonic() - self._saved_at

    def save(self, state: dict[str, Any], last: bool) -> None:
        """Holds up training only for a copy to host memory, which the `last` save can spare. All ranks call this."""
        self.wait()
        began, self._background = time.monotonic(), self._background and not last
        optimizer_state = {
            name: self._on_host(tensor) for name, tensor in self._optimizer_tensors() if self._world.is_main
        }
        if self._world.is_main:
            weights = {name: self._on_host(tensor) for name, tensor in storage.weights(self._loaded.model).items()}
            self._writing = self._writer.submit(self._write, state, weights, optimizer_state)
            if not self._background:
                self.wait()
        self._saved_at = time.monotonic()
        logger.debug(f"The save of step {state['step']} held up training for {self._saved_at - began:.2f} s.")

    def wait(self) -> None:
        writing, self._writing = self._writing, None
        if writing:
            with self._world.idle():
                writing.result()

    def close(self) -> None:
        self._writer.shutdown()

    def _on_host(self, tensor: Tensor) -> Tensor:
        return tensor.detach().to("cpu", copy=self._background).contiguous()

    def _optimizer_tensors(self) -> Iterator[tuple[str, Tensor]]:
        names = {parameter: name for name, parameter in self._loaded.model.named_parameters()}
        for optimizer in self._optimizers:
            for parameter, state in (
                optimizer.whole_state() if hasattr(optimizer, "whole_state") else optimizer.state.items()
            ):
                for key, value in state.items():
                    if isinstance(value, int | float):
                        yield f"{names[parameter]}/{key}/number", torch.tensor(value, dtype=type(value))  # type: ignore[arg-type]
                    elif value is not None:
                        yield f"{names[parameter]}/{key}", value

    def _write(self, state: dict[str, Any], weights: dict[str, Tensor], optimizer_state: dict[str, Tensor]) -> None:
        began, step, root = time.monotonic(), state["step"], self._folder / "checkpoints"
        # numpy, because torch would start a second pool of threads from this one.
        if any(
            tensor.is_floating_point() and not abs(tensor.numpy().sum(dtype="f8")) < torch.inf
            for tensor in weights.values()
        ):
            raise CodsworthError(
                f"The weights are not finite after step {step}, so they were not saved. Lower optim.lr."
            )

        def fill(folder: Path) -> None:
            storage.save(folder, self._loaded, weights, self._tokenizer.end_id)
            for name, content in self._inherited.items():
                (folder / name).write_bytes(content)
            if not self._inherited:
                self._tokenizer.save(folder)
            save_file(optimizer_state, folder / checkpoints.OPTIMIZER)

        sync(self._folder / "metrics.jsonl")  # No checkpoint may be ahead of the metrics.
        checkpoints.write(checkpoints.path_of(root, step), state, fill)
        weights.clear()
        optimizer_state.clear()
        checkpoints.prune(
            root, step, self._config.checkpoint, decay_start(self._config.schedule, self._config.train.steps)
        )
        logger.info(f"Saved {checkpoints.path_of(root, step)} in {time.monotonic() - began:.1f} s.")


def restore_optimizers(path: Path, model: torch.nn.Module, optimizers: list[Any]) -> None:
    """Each rank takes the state of what it owns now, whoever owned it before."""
    parameters = dict(model.named_parameters())
    in_charge = {p: optimizer for optimizer in optimizers for group in optimizer.param_groups for p in group["params"]}
    if not (path / checkpoints.OPTIMIZER).exists():
        raise UserError(f"{path} was kept without its optimizer state. Use init.state=weights, or another checkpoint.")
    with safe_open(path / checkpoints.OPTIMIZER, "pt", backend="pread") as file:
        for entry in file.keys():  # noqa: SIM118
            name, key, *is_number = entry.split("/")
            parameter = parameters[name]
            optimizer = in_charge[parameter]
            if not hasattr(optimizer, "owns") or optimizer.owns(parameter):
                value = file.get_tensor(entry)
                # Always a copy, for torch's own alignment: kernels may round differently on another.
                optimizer.state[parameter][key] = value.item() if is_number else value.to(parameter.device, copy=True)
