"""The checkpoint folder: writing, checking, finding and pruning it.

It holds no pickle: each part's tensors are in safetensors files, and all else is in state.json.
"""

import base64
import errno
import json
import math
import os
import re
import shutil
from collections.abc import Callable, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any, Protocol

import numpy as np
import torch
from loguru import logger
from safetensors import SafetensorError
from torch import Tensor

from codsworth import bucket
from codsworth.checkpoint import migrate
from codsworth.config.schema import CheckpointConfig, Config
from codsworth.data.corpus import Corpus
from codsworth.data.sampler import Position
from codsworth.errors import UserError
from codsworth.files import Json, aside, check_format, digest, mkdir_shared, sha256, sync, write_json
from codsworth.model.tensor_files import LazyDict, StateDict, TensorFiles, Tensors

FORMAT = 3
STATE = "state.json"
LATEST = "latest"
MEAN_OF = "mean_of"  # in the state of an average: the paths of its checkpoints, with the latest step last
OPTIMIZER = "optimizer"  # the part, and the start of its files' names

NESTED = "#"  # starts the name of a tensor that lies inside a value, and is not a value itself


class Damaged(UserError):
    def __init__(self, path: Path, problem: str) -> None:
        super().__init__(f"The checkpoint {path} is damaged: {problem}. Use another one.")
        self.problem = problem


def path_of(root: Path, step: int) -> Path:
    return root / f"step_{step:08d}"


def steps_in(root: Path) -> list[int]:
    return sorted(int(path.name[5:]) for path in root.glob("step_*") if re.fullmatch(r"step_\d+", path.name))


def newest(root: Path) -> Path | None:
    return path_of(root, steps[-1]) if (steps := steps_in(root)) else None


def locate(name: str, checks: bool = True) -> str:
    """A run folder stands for its newest checkpoint. A checkpoint is checked; a hub name is left alone."""
    path = bucket.local(name)
    if path.name == LATEST and not path.is_dir():  # A copy may have lost the link.
        path = newest(path.parent) or path
    elif (path / "provenance.json").exists():
        if not (found := newest(path / "checkpoints")):
            raise UserError(f"The run {name} has no checkpoint. If it is still going, wait for its first save.")
        path = found
    if not (path / STATE).exists():
        return str(path) if bucket.is_url(name) else name
    read_state(path, verify=lambda file: checks and not file.startswith(OPTIMIZER))
    return str(path)


def read_state(path: Path, verify: Callable[[str], bool] = lambda file: True) -> Json:
    """The state in today's format, once it and the chosen files have passed their checksums."""
    state = _stored_state(path, verify)
    return migrate.upgrade_state(state) if state["format"] < FORMAT else state


def peek_state(name: str | Path) -> Json:
    """Without checking the other files. Empty for what is no checkpoint of ours."""
    path = bucket.local(name)
    return read_state(path, verify=lambda file: False) if (path / STATE).exists() else {}


def _stored_state(path: Path, verify: Callable[[str], bool]) -> Json:
    try:
        state = json.loads((path / STATE).read_bytes())
        version = int(state["format"])
        checksum = state.pop("checksum")
    except (FileNotFoundError, ValueError, KeyError, TypeError):
        raise Damaged(path, f"{STATE} is missing or unreadable") from None
    check_format(path, version, FORMAT)
    if checksum != digest(state):
        raise Damaged(path, f"{STATE} fails its checksum")
    names = list(filter(verify, state["files"]))
    bucket.fetch(path, "|".join(map(re.escape, names)))
    for name in names:
        if not (path / name).exists() or sha256(path / name) != state["files"][name]:
            raise Damaged(path, f"{name} is missing, cut short or fails its checksum")
    return state


def read_part(path: Path, state: Json, name: str, device: torch.device) -> StateDict:
    """What that part's state_dict() gave."""
    files = TensorFiles(path, name)
    stored = Unpacked(state["parts"][name], files, device)
    is_old = name == OPTIMIZER and state.get("conventions") == 1
    return migrate.optimizer_state(state, stored, files.shapes) if is_old else stored


def data_position(state: Json, corpus: Corpus, cfg: Config, its_run: object) -> Position | None:
    saved = state["parts"]["data"]
    return Position.from_dict(saved) if "turn" in saved else migrate.position(state, corpus, cfg, its_run)


def has_optimizer(state: Json) -> bool:
    """Retention may have kept only the weights."""
    return any(name.startswith(OPTIMIZER) for name in state["files"])


def latest_valid(root: Path) -> Json | None:
    """The state of the latest checkpoint that can be resumed. Damaged ones are set aside, and never deleted."""
    for leftover in root.glob(".*.tmp"):
        _remove(leftover)
    for step in reversed(steps_in(root)):
        path = path_of(root, step)
        try:
            if has_optimizer(state := read_state(path)):
                link_latest(path)
                return state
        except Damaged as damage:
            moved = path.rename(damaged_path(path))
            _remove(root / LATEST)
            logger.error(
                f"The checkpoint {path} is damaged: {damage.problem}. Moved it to {moved.name}; going back further."
            )
    return None


def damaged_path(path: Path) -> Path:
    return path.with_name(f"damaged_{aside(path).stem[1:]}")


def write(
    path: Path, state: Json, fill: Callable[[Path], Mapping[str, str] | None], partial: Path | None = None
) -> None:
    """Written aside, in `partial`, synced, then renamed: a checkpoint exists whole or not at all.

    `fill` may return the checksums of files that other ranks have written there, and synced.
    """
    partial = partial or aside(path)
    try:
        mkdir_shared(partial)
        checksums = dict(fill(partial) or {})
        for file in partial.iterdir():
            checksums[file.name] = checksums.get(file.name) or seal(file)
        _write_state(partial, state | {"files": dict(sorted(checksums.items()))})
        sync(partial)
        _remove(path)
        partial.rename(path)
        link_latest(path)
        sync(path.parent)
    except (OSError, SafetensorError) as error:
        shutil.rmtree(partial, ignore_errors=True)
        found = re.search(r"os error (\d+)", str(error))
        number = getattr(error, "errno", None) or (int(found[1]) if found else errno.EIO)
        raise OSError(number, os.strerror(number), str(path)) from error


def seal(file: Path) -> str:
    """Make a file of a checkpoint last. Returns its checksum."""
    file.chmod(file.parent.stat().st_mode & 0o666)  # safetensors leaves its files private
    sync(file)
    return sha256(file)


def retention(steps: list[int], settings: CheckpointConfig, decay_start: int | None) -> tuple[set[int], set[int]]:
    """Which steps stay whole, and which stay as weights only."""
    whole = set(steps[-settings.keep :])
    if decay_start is not None:  # A run can be extended, or cooled down differently, only from before its decay.
        whole |= set([step for step in steps if step <= decay_start][-1:])
    lasting = {step for step in steps if settings.keep_every and step % settings.keep_every == 0}
    return (whole, lasting - whole) if settings.keep_weights_only else (whole | lasting, set())


def prune(root: Path, newest: int, settings: CheckpointConfig, decay_start: int | None) -> tuple[set[int], set[int]]:
    """Returns the `retention` that it applied."""
    steps = [step for step in steps_in(root) if step <= newest]
    whole, weights_only = retention(steps, settings, decay_start)
    for step in set(steps) - whole:
        path = path_of(root, step)
        if step not in weights_only:
            _remove(path)
        else:
            with suppress(Damaged):
                if has_optimizer(state := _stored_state(path, verify=lambda file: False)):
                    files = {name: value for name, value in state["files"].items() if not name.startswith(OPTIMIZER)}
                    _write_state(path, state | {"files": files})
                for file in path.glob(f"{OPTIMIZER}*"):
                    file.unlink()
    return whole, weights_only


def _write_state(path: Path, state: Json) -> None:
    state = {"format": FORMAT} | state
    write_json(path / STATE, state | {"checksum": digest(state)})


def link_latest(path: Path) -> None:
    latest = path.parent / LATEST
    if latest.is_symlink() and latest.readlink() == Path(path.name):
        return
    link = aside(latest)
    link.symlink_to(path.name)
    if not latest.is_symlink():  # Some ways of copying a run turn the link into a folder.
        _remove(latest)
    link.replace(latest)


def _remove(path: Path) -> None:
    """A folder is renamed first, so that a kill half-way leaves nothing that looks like a checkpoint."""
    if path.is_symlink() or not path.is_dir():
        path.unlink(missing_ok=True)
    else:
        shutil.rmtree(path.rename(aside(path.with_name("removed"))), ignore_errors=True)


class Stateful(Protocol):
    def state_dict(self) -> StateDict: ...

    def load_state_dict(self, state: StateDict) -> None: ...


def pack(part: str, state: StateDict) -> tuple[Json, Tensors]:
    """The state as JSON values and as tensors. What JSON would turn into something else is tagged with its type."""
    tensors = {key: value for key, value in state.items() if isinstance(value, Tensor)}

    def encode(value: Any) -> Any:
        if isinstance(value, Tensor | np.ndarray | np.generic):
            name = f"{NESTED}{len(tensors)}"
            tensors[name] = value if isinstance(value, Tensor) else torch.from_numpy(np.array(value))
            return {"$numpy" if not isinstance(value, Tensor) else "$tensor" if value.is_cpu else "$on_device": name}
        if isinstance(value, float) and not math.isfinite(value):
            return {"$float": repr(value)}
        if value is None or isinstance(value, str | int | float):
            return value
        if isinstance(value, list):
            return [encode(item) for item in value]
        if isinstance(value, tuple | set):
            return {"$tuple" if isinstance(value, tuple) else "$set": [encode(item) for item in value]}
        if isinstance(value, bytes):
            return {"$bytes": base64.b64encode(value).decode()}
        if isinstance(value, Mapping):
            if all(isinstance(key, str) and not key.startswith("$") for key in value):
                return {key: encode(item) for key, item in value.items()}
            return {"$dict": [[encode(key), encode(item)] for key, item in value.items()]}
        raise UserError(
            f"The state of the {part} holds a {type(value).__name__}, which a checkpoint cannot store. "
            "Make state_dict() return tensors, arrays, numbers and text, in lists, tuples and dicts."
        )

    return {key: encode(value) for key, value in state.items() if not isinstance(value, Tensor)}, tensors


class Unpacked(LazyDict):
    """The state that was packed."""

    def __init__(self, values: StateDict, tensors: Mapping[str, Tensor], device: torch.device | str = "cpu") -> None:
        """A tensor inside a value goes to `device` if it was on an accelerator."""
        self.tensors = tensors
        self._device = device
        keys = [*values, *(name for name in tensors if not name.startswith(NESTED))]
        super().__init__(keys, lambda key: self._decode(values[key]) if key in values else tensors[key])

    def _decode(self, value: Any) -> Any:
        match value:
            case list():
                return [self._decode(item) for item in value]
            case {"$tensor": name}:
                return self.tensors[name]
            case {"$on_device": name}:
                return self.tensors[name].to(self._device)
            case {"$numpy": name}:
                return self.tensors[name].numpy()[()]
            case {"$float": text}:
                return float(text)
            case {"$tuple": items}:
                return tuple(self._decode(items))
            case {"$set": items}:
                return set(self._decode(items))
            case {"$bytes": text}:
                return base64.b64decode(text)
            case {"$dict": pairs}:
                return dict(self._decode(pairs))
            case dict():
                return {key: self._decode(item) for key, item in value.items()}
        return value
