"""Checkpoint folders: checking, finding, writing and pruning them. What goes into one is the trainer's business."""

import errno
import json
import os
import re
import shutil
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import torch
from loguru import logger
from safetensors import SafetensorError

from codsworth.checkpoint import migrate
from codsworth.checkpoint.parts import Unpacked
from codsworth.config.schema import CheckpointConfig, Config
from codsworth.data.corpus import Corpus
from codsworth.data.sampler import Position
from codsworth.errors import UserError
from codsworth.files import aside, check_format, digest, sha256, sync, write_json
from codsworth.model.tensor_files import TensorFiles

FORMAT = 3
STATE, LATEST = "state.json", "latest"
OPTIMIZER = "optimizer"  # the part, and the start of its files' names


class Damaged(UserError):
    def __init__(self, path: Path, problem: str) -> None:
        super().__init__(f"The checkpoint {path} is damaged: {problem}. Use another one.")
        self.problem = problem


def path_of(root: Path, step: int) -> Path:
    return root / f"step_{step:08d}"


def steps_in(root: Path) -> list[int]:
    return sorted(int(path.name[5:]) for path in root.glob("step_*") if re.fullmatch(r"step_\d+", path.name))


def locate(name: str) -> str:
    """A run folder stands for its newest checkpoint. A checkpoint is checked; a hub name is left alone."""
    path = Path(name).expanduser()
    if path.name == LATEST and not path.is_dir() and steps_in(path.parent):  # A copy may have lost the link.
        path = path_of(path.parent, steps_in(path.parent)[-1])
    elif (path / "provenance.json").exists():
        if not (steps := steps_in(path / "checkpoints")):
            raise UserError(f"The run {name} has no checkpoint. If it is still going, wait for its first save.")
        path = path_of(path / "checkpoints", steps[-1])
    if not (path / STATE).exists():
        return name
    read_state(path, verify=lambda file: not file.startswith(OPTIMIZER))
    return str(path)


def read_state(path: Path, verify: Callable[[str], bool] = lambda file: True) -> dict[str, Any]:
    """The state in today's format, once it and the chosen files have passed their checksums."""
    state = _stored_state(path, verify)
    return migrate.upgrade_state(state) if state["format"] < FORMAT else state


def _stored_state(path: Path, verify: Callable[[str], bool]) -> dict[str, Any]:
    try:
        state = json.loads((path / STATE).read_bytes())
        version, checksum = int(state["format"]), state.pop("checksum")
    except (FileNotFoundError, ValueError, KeyError, TypeError):
        raise Damaged(path, f"{STATE} is missing or unreadable") from None
    check_format(path, version, FORMAT)
    if checksum != digest(state):
        raise Damaged(path, f"{STATE} fails its checksum")
    for name in filter(verify, state["files"]):
        if not (path / name).exists() or sha256(path / name) != state["files"][name]:
            raise Damaged(path, f"{name} is missing, cut short or fails its checksum")
    return state


def read_part(path: Path, state: dict[str, Any], name: str, device: torch.device) -> Mapping[str, Any]:
    """What that part's state_dict() gave."""
    tensors = TensorFiles(path, name)
    stored = Unpacked(state["parts"][name], tensors, device)
    return (
        migrate.OptimizerState(state, stored, tensors)
        if name == OPTIMIZER and state.get("conventions") == 1
        else stored
    )


def data_position(state: dict[str, Any], corpus: Corpus, cfg: Config, its_run: object) -> Position | None:
    saved = state["parts"]["data"]
    return Position.from_dict(saved) if "turn" in saved else migrate.position(state, corpus, cfg, its_run)


def has_optimizer(state: dict[str, Any]) -> bool:
    """Retention may have kept only the weights."""
    return any(name.startswith(OPTIMIZER) for name in state["files"])


def latest_valid(root: Path) -> dict[str, Any] | None:
    """The state of the latest checkpoint that can be resumed. Damaged ones are set aside, and never deleted."""
    for leftover in root.glob(".*.tmp"):
        _delete(leftover)
    for step in reversed(steps_in(root)):
        path = path_of(root, step)
        try:
            if has_optimizer(state := read_state(path)):
                link_latest(path)
                return state
        except Damaged as damage:
            moved = path.rename(root / f"damaged_{aside(path).stem[1:]}")
            _delete(root / LATEST)
            logger.error(
                f"The checkpoint {path} is damaged: {damage.problem}. Moved it to {moved.name}; going back further."
            )
    return None


def write(
    path: Path, state: dict[str, Any], fill: Callable[[Path], Mapping[str, str] | None], partial: Path | None = None
) -> None:
    """Written aside, in `partial`, synced, then renamed: a checkpoint exists whole or not at all.

    `fill` may return the checksums of files that other ranks have written there, and synced.
    """
    partial = partial or aside(path)
    try:
        partial.mkdir(parents=True, exist_ok=True)
        checksums = dict(fill(partial) or {})
        for file in partial.iterdir():
            checksums[file.name] = checksums.get(file.name) or seal(file)
        _write_state(partial, state | {"files": dict(sorted(checksums.items()))})
        sync(partial)
        if path.exists():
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


def prune(root: Path, newest: int, settings: CheckpointConfig, decay_start: int | None) -> None:
    steps = [step for step in steps_in(root) if step <= newest]
    whole, weights_only = retention(steps, settings, decay_start)
    for step in set(steps) - whole:
        path = path_of(root, step)
        if step not in weights_only:
            _remove(path)
        elif dropped := list(path.glob(f"{OPTIMIZER}*")):
            try:
                state = _stored_state(path, verify=lambda file: False)
            except Damaged:
                continue
            state["files"] = {name: value for name, value in state["files"].items() if not name.startswith(OPTIMIZER)}
            _write_state(path, state)
            for file in dropped:
                file.unlink()


def _write_state(path: Path, state: dict[str, Any]) -> None:
    state = {"format": FORMAT} | state
    write_json(path / STATE, state | {"checksum": digest(state)})


def link_latest(path: Path) -> None:
    latest = path.parent / LATEST
    if latest.is_symlink() and latest.readlink() == Path(path.name):
        return
    link = aside(latest)
    link.symlink_to(path.name)
    if latest.is_dir() and not latest.is_symlink():  # Some ways of copying a run turn the link into a folder.
        _remove(latest)
    link.replace(latest)


def _remove(path: Path) -> None:
    """Renamed first, so that a kill half-way leaves nothing that looks like a checkpoint."""
    _delete(path.rename(aside(path)))


def _delete(path: Path) -> None:
    if path.is_symlink() or path.is_file():
        path.unlink()
    else:
        shutil.rmtree(path, ignore_errors=True)
