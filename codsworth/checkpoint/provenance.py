"""Where a run came from: code, packages, hardware and data.

Secrets stay out because nothing here reads the environment or a git remote, and the snapshot takes source files only.
"""

import platform
import shutil
import subprocess
import uuid
from collections.abc import Mapping
from contextlib import suppress
from datetime import UTC, datetime
from functools import cache
from importlib import metadata
from pathlib import Path

import torch
from loguru import logger

from codsworth import __version__
from codsworth.checkpoint.run_dir import FORMAT, RunDir
from codsworth.config.schema import Config
from codsworth.config.yaml_files import CONF, PACKAGE, to_yaml
from codsworth.data.dataset import TrainData
from codsworth.distributed.world import World
from codsworth.errors import some
from codsworth.files import Json, read_json, write_json, write_text
from codsworth.tuning.hardware import ComputeMode, device_name

PACKAGES = ("torch", "triton", "numpy", "tokenizers", "safetensors", "transformers", "datasets", "hydra-core")
GIT_STATE = "git.json"


def source_files(package: Path = PACKAGE) -> dict[str, bytes]:
    return {f"codsworth/{path.relative_to(package)}": path.read_bytes() for path in sorted(package.rglob("*.py"))}


# Read at import, so that an edit made while data is being prepared doesn't pass for the code that runs.
_RUNNING = source_files()


def snapshot(destination: Path) -> None:
    """A copy of the source and configs that runs with `PYTHONPATH=destination python -P -m codsworth`."""
    own = [path for group in CONF.iterdir() for path in Path("conf", group.name).rglob("*.yaml")]
    files = _RUNNING | {str(path): path.read_bytes() for path in own}
    files |= {f"conf/{path.relative_to(CONF)}": path.read_bytes() for path in CONF.rglob("*.yaml")}
    shutil.rmtree(destination, ignore_errors=True)
    for name, content in files.items():
        (destination / name).parent.mkdir(parents=True, exist_ok=True)
        (destination / name).write_bytes(content)
    write_json(destination / GIT_STATE, git_state())


@cache
def git_state() -> Json | None:
    if (PACKAGE.parent / GIT_STATE).exists():  # This code is itself a snapshot.
        return read_json(PACKAGE.parent / GIT_STATE)

    def git(*arguments: str) -> str:
        return subprocess.run(
            ["git", *arguments], cwd=PACKAGE, capture_output=True, text=True, check=True
        ).stdout.strip()

    with suppress(OSError, subprocess.CalledProcessError):
        return {"commit": git("rev-parse", "HEAD"), "dirty": bool(git("--no-optional-locks", "status", "--porcelain"))}
    return None


def versions() -> dict[str, str]:
    found = {"python": platform.python_version(), "codsworth": __version__}
    for package in PACKAGES:
        with suppress(metadata.PackageNotFoundError):
            found[package] = metadata.version(package)
    return found


def describe_machine(mode: ComputeMode, world: World) -> Json:
    return {
        "device": device_name(world.device),
        "cuda": torch.version.cuda,
        "world_size": world.world_size,
        "nodes": len({member.node_rank for member in world.roster}),
        "threads": torch.get_num_threads(),
        "precision": mode.precision,
        "compiled": mode.compiled,
    }


def differences(before: Json, now: Json) -> list[str]:
    return [
        f"{key} {before.get(key)} -> {now.get(key)}" for key in {**before, **now} if before.get(key) != now.get(key)
    ]


def changed_source(folder: RunDir, other: Mapping[str, bytes] = _RUNNING) -> list[str]:
    saved = source_files(folder / "code/codsworth")
    return sorted(name for name in saved.keys() | other.keys() if saved.get(name) != other.get(name))


def warn_of_changed_source(folder: RunDir) -> None:
    if changed := changed_source(folder):
        logger.warning(
            f"The source changed since this run began: {some(changed, 8)}. For a fresh run, add run.tag=NAME."
        )


def record_launch(
    folder: RunDir, config: Config, train_data: TrainData, machine: Json, step: int, source: Path | None
) -> None:
    """The first launch describes the run. Every launch, that one too, is listed with what it ran on."""
    corpus = train_data.corpus
    first = train_data.first.to_dict()
    stores = [str(path.resolve()) for path in corpus.folders]
    data = {"fingerprint": corpus.fingerprint, "stores": stores, "weights": corpus.weights, "first_position": first}
    common = {"format": FORMAT, "data": data}
    launch: Json = {"time": datetime.now(UTC).isoformat(timespec="seconds"), "after_step": step}
    launch |= {"git": git_state(), "versions": versions(), "hardware": machine}
    record: Json = folder.provenance() if folder.has_steps() else {"id": uuid.uuid4().hex[:12]}
    if step > record.get("after_step", step):  # Otherwise nothing of an earlier launch is left, and this is the first.
        warn_of_changed_source(folder)
        last = record["launches"][-1]
        kept = ("device", "precision", "cuda")
        changes = differences(
            *({key: one["hardware"][key] for key in kept} | one["versions"] for one in (last, launch))
        )
        if changes:
            promise = "bitwise mode no longer holds" if config.train.bitwise else "results may differ by rounding"
            logger.warning(f"Changed since the last launch, so {promise}: {'; '.join(changes)}.")
        record["launches"].append(launch | {"changed_source": changed_source(folder)})
        write_json(folder / "provenance.json", record | common)  # The same tokens, though perhaps in another place.
        return
    parent = source and {"checkpoint": str(source.resolve()), "state": config.init.state}
    write_json(folder / "provenance.json", record | common | launch | {"parent": parent, "launches": [launch]})
    snapshot(folder / "code")
    write_text(folder / "config.yaml", to_yaml(config))
