"""Where a run came from: code, packages, hardware and data.

Secrets stay out because nothing here reads the environment or a git remote, and the snapshot takes only what ran.
"""

import platform
import shutil
import subprocess
import sys
import uuid
from collections.abc import Mapping
from contextlib import suppress
from datetime import UTC, datetime
from functools import cache
from importlib import metadata
from pathlib import Path

import torch
from loguru import logger

from codsworth import __version__, bucket
from codsworth.checkpoint.run_dir import FORMAT, RunDir, run_of
from codsworth.config.keys import scalars
from codsworth.config.schema import Config
from codsworth.config.yaml_files import CONF, PACKAGE, CheckedFiles, read_yaml, to_yaml
from codsworth.data.dataset import TrainData
from codsworth.distributed.world import World
from codsworth.errors import some
from codsworth.files import Json, digest, read_json, write_json, write_text
from codsworth.tuning.hardware import ComputeMode, device_name

PACKAGES = ("torch", "triton", "numpy", "tokenizers", "safetensors", "transformers", "datasets", "hydra-core")
GIT_STATE = "git.json"


def source_files(root: Path, package: str = "") -> dict[str, bytes]:
    bucket.fetch(root, r".*\.py")
    return {str(path.relative_to(root)): path.read_bytes() for path in sorted((root / package).rglob("*.py"))}


# Read at import, so that an edit made while data is being prepared doesn't pass for the code that runs.
_RUNNING = source_files(PACKAGE.parent, PACKAGE.name)


def snapshot(destination: Path, modules: Mapping[str, Path]) -> None:
    """A copy of the source and configs that runs with `PYTHONPATH=destination python -P -m codsworth`."""
    defaults = (entry for entry in read_yaml(CONF / "config.yaml", "")[0]["defaults"] if isinstance(entry, dict))
    names = ["config", *(f"{group}/{name}" for entry in defaults for group, name in entry.items())]
    configs = {name: CONF / f"{name}.yaml" for name in names} | {name: x[0] for name, x in CheckedFiles.history.items()}
    copied = {f"conf/{name}.yaml": path for name, path in configs.items() if path.exists()} | dict(modules)
    shutil.rmtree(destination, ignore_errors=True)
    for name in _RUNNING | copied:
        (destination / name).parent.mkdir(parents=True, exist_ok=True)
        if name in copied:
            shutil.copy(copied[name], destination / name)  # with its permissions
        else:
            (destination / name).write_bytes(_RUNNING[name])
    write_json(destination / GIT_STATE, git_state())


def own_modules(config: Config) -> dict[str, Path]:
    """The user's that have been imported: those of a _target_, and those beside it. A published package is not."""
    nodes = scalars([config.model.factory, config.optim.factory, config.callbacks], "The config")
    targets = {str(target).partition(".")[0] for path, target in nodes if path[-1] == "_target_"}
    files = {}
    for name, module in list(sys.modules.items()) if targets else ():
        if (file := str(getattr(module, "__dict__", {}).get("__file__"))).endswith(".py") and Path(file).is_file():
            files[name] = Path(file), Path(file).parents[name.count(".") + file.endswith("__init__.py")]
    own = {}
    for target in targets - sys.stdlib_module_names - {PACKAGE.name}:
        roots = {root for name, (_, root) in files.items() if name.partition(".")[0] == target}
        is_installed = any(root.name.endswith("-packages") for root in roots)
        if is_installed and not any(
            metadata.distribution(name).read_text("direct_url.json")  # which pip writes for a folder or a git URL
            for name in metadata.packages_distributions().get(target, ())
        ):
            continue
        for name, (path, root) in files.items():
            package = name.partition(".")[0]
            if root in roots and (
                package == target or not (is_installed or package in ("__main__", "__mp_main__", PACKAGE.name))
            ):
                own[str(path.relative_to(root))] = path
    return dict(sorted(own.items()))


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
    """In the packages that both have. The user's are imported, and so known, only in training."""
    saved = source_files(folder / "code")
    packages = {Path(name).parts[0] for name in saved} & {Path(name).parts[0] for name in other}
    names = (name for name in saved.keys() | other.keys() if Path(name).parts[0] in packages)
    return sorted(name for name in names if saved.get(name) != other.get(name))


def warn_of_changed_source(folder: RunDir, running: Mapping[str, bytes] = _RUNNING) -> None:
    if changed := changed_source(folder, running):
        logger.warning(
            f"The source changed since this run began: {some(changed, 8)}. For a fresh run, add run.tag=NAME."
        )


def record_launch(
    folder: RunDir, config: Config, train_data: TrainData, machine: Json, step: int, source: Path | None
) -> None:
    """The first launch describes the run. Every launch, that one too, is listed with what it ran on."""
    corpus = train_data.corpus
    first = train_data.first.to_dict()
    stores = list(map(bucket.resolve, corpus.folders))
    data = {"fingerprint": corpus.fingerprint, "stores": stores, "weights": corpus.weights, "first_position": first}
    common = {"format": FORMAT, "data": data}
    launch: Json = {"time": datetime.now(UTC).isoformat(timespec="seconds"), "after_step": step}
    launch |= {"git": git_state(), "versions": versions(), "hardware": machine}
    record: Json = folder.provenance() if folder.has_steps() else {"id": uuid.uuid4().hex[:12]}
    if step > record.get("after_step", step):  # Otherwise nothing of an earlier launch is left, and this is the first.
        running = _RUNNING | {name: path.read_bytes() for name, path in own_modules(config).items()}
        warn_of_changed_source(folder, running)
        last = record["launches"][-1]
        kept = ("device", "precision", "cuda")
        changes = differences(
            *({key: one["hardware"][key] for key in kept} | one["versions"] for one in (last, launch))
        )
        if changes:
            promise = "bitwise mode no longer holds" if config.train.bitwise else "results may differ by rounding"
            logger.warning(f"Changed since the last launch, so {promise}: {'; '.join(changes)}.")
        record["launches"].append(
            launch | {"changed_source": changed_source(folder, running), "code": digest(repr(running))}
        )
        write_json(folder / "provenance.json", record | common)  # The same tokens, though perhaps in another place.
        return
    parent = None
    if source:
        its_id = run.provenance().get("id") if (run := run_of(source)) else None
        parent = {"checkpoint": bucket.resolve(source), "state": config.init.state, "id": its_id}
    write_json(folder / "provenance.json", record | common | launch | {"parent": parent, "launches": [launch]})
    snapshot(folder / "code", own_modules(config))
    write_text(folder / "config.yaml", to_yaml(config))
