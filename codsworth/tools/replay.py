"""`codsworth verify` and `codsworth rerun`: doing a run, or part of one, again."""

import os
import shutil
import subprocess
import sys
import tempfile
from contextlib import suppress
from pathlib import Path
from typing import Any

import torch
from loguru import logger

from codsworth.checkpoint import checkpoints, provenance
from codsworth.checkpoint.metrics import iter_metrics
from codsworth.checkpoint.run_dir import RunDir
from codsworth.config.compose import PACKAGE, to_yaml
from codsworth.config.mixture import names
from codsworth.config.recipe import changed
from codsworth.config.schema import Config
from codsworth.distributed.launch import detect
from codsworth.errors import CodsworthError, UserError
from codsworth.model.storage import WEIGHTS
from codsworth.model.tensor_files import TensorFiles
from codsworth.tools.compare import first_difference


def verify(run: Path, step: int | None) -> None:
    """With today's code, on as many local ranks and threads as took those steps."""
    if detect().world_size > 1:
        raise UserError("verify starts its own ranks. Run it as one process, without a launcher.")
    folder = RunDir.existing(run)
    root = folder.checkpoints
    steps = checkpoints.steps_in(root)
    if (last := step or max(steps, default=0)) not in steps:
        raise UserError(f"{run} has no checkpoint at step {last} to replay up to. It has: {steps or 'none'}.")
    resumable = [
        one for one in steps if one < last and any(checkpoints.path_of(root, one).glob(f"{checkpoints.OPTIMIZER}*"))
    ]
    first = max(resumable, default=folder.provenance()["after_step"])
    target = checkpoints.path_of(root, last)
    state, corpus = checkpoints.read_state(target), folder.corpus()
    causes = [
        f"data: {store.path / name} fails its checksum" for store in corpus.train for name in store.damaged_files()
    ]
    data_changed = bool(causes)
    logger.info(f"Replaying steps {first + 1} to {last} of {run}.")
    with tempfile.TemporaryDirectory(
        prefix=".verify-", dir=run.resolve().parent if os.access(run.resolve().parent, os.W_OK) else None
    ) as name:
        scratch = RunDir(Path(name))
        _replay(folder, scratch, checkpoints.path_of(root, first), state)
        parted = {
            name: at
            for name in ("batch_hash", "loss", "grad_norm")
            if (at := first_difference(iter_metrics(scratch.metrics), iter_metrics(folder.metrics), name))
        }
        again = checkpoints.path_of(scratch.checkpoints, last)
        same_weights = _same_weights(target, again)
        now = checkpoints.read_state(again)
    if same_weights and not parted and not data_changed:
        print(f"identical: steps {first + 1} to {last} repeat bit for bit.")
        return
    causes += [f"code: {name} changed" for name in provenance.changed_source(folder)]
    causes += [
        f"{part}: {change}"
        for part in ("versions", "hardware")
        for change in provenance.differences(state[part], now[part])
    ]
    if any(first < launch["after_step"] < last for launch in folder.provenance()["launches"]):
        causes.append("the run was restarted between these checkpoints, perhaps on other hardware")
    if state["hardware"]["cuda"] and not folder.config().train.bitwise:
        causes.append("CUDA kernels are not deterministic without train.bitwise=true")
    if parted:
        what = min(parted, key=parted.__getitem__)
        finding = f"The replay differs first at step {parted[what]}, in its {what}"
    else:
        finding = (
            "These steps repeat, but the store has changed" if same_weights else f"The weights differ after step {last}"
        )
    raise CodsworthError(f"{finding}. Likely cause:\n  " + "\n  ".join(causes or ["none that provenance shows"]))


def rerun(run: Path, overrides: list[str]) -> None:
    """Replaces this process, so that it works under any launcher."""
    folder = RunDir.existing(run)
    changes = provenance.differences(folder.provenance()["versions"], provenance.versions())
    logger.info(f"Packages that differ from the original's: {'; '.join(changes) or 'none'}.")
    arguments = ["--config", str(folder / "config.yaml"), f"run.dir={run.resolve()}-rerun", "train.stop_at=null"]
    if parent := folder.provenance()["parent"]:
        arguments.append(f"init.checkpoint={folder.parent_checkpoint() or parent['checkpoint']}")
    if not folder.config().data.mixture and not any(override.startswith("data.") for override in overrides):
        with suppress(UserError):  # A store that is gone is prepared again.
            arguments.append(f"data.dir={folder.corpus().folders[0]}")
    os.execve(
        sys.executable,
        [sys.executable, "-P", "-m", "codsworth", "train", *arguments, *overrides],
        _environment(folder / "code"),
    )


def _replay(folder: RunDir, scratch: RunDir, start: Path, state: dict[str, Any]) -> None:
    for name in ("config.yaml", "provenance.json", folder.metrics.name):
        shutil.copyfile(folder / name, scratch / name)
    if start.exists():
        checkpoints.read_state(start)
        scratch.checkpoints.mkdir()
        (scratch.checkpoints / start.name).symlink_to(start.resolve())
    config = _replay_config(folder, scratch, state)
    if config.train.stages and folder.plan.exists():  # Each stage has its own plan, which no key can say.
        shutil.copyfile(folder.plan, scratch.plan)
    (scratch / "replay.yaml").write_text(to_yaml(config), encoding="utf-8")
    ranks = 1 if config.train.bitwise else state["hardware"]["world_size"]
    ranks = min(ranks, torch.cuda.device_count() or ranks)
    launcher = ["-m", "torch.distributed.run", "--standalone", f"--nproc-per-node={ranks}"] if ranks > 1 else []
    command = [sys.executable, *launcher, "-m", "codsworth", "train", "--config", str(scratch / "replay.yaml")]
    done = subprocess.run(command, env=_environment(PACKAGE.parent), capture_output=True, text=True)
    if done.returncode:
        errors = [line for line in done.stderr.splitlines() if "error: " in line] or done.stderr.splitlines()[-20:]
        edited = ", ".join(provenance.changed_source(folder)) or "none"
        raise CodsworthError("\n  ".join([f"The replay could not run (changed code: {edited}):", *errors]))


def _replay_config(folder: RunDir, scratch: RunDir, state: dict[str, Any]) -> Config:
    config, machine, corpus = folder.config(), state["hardware"], folder.corpus()
    train, plan = {"stop_at": state["step"]}, state["plan"]
    if not config.train.stages:
        train |= {"activation_checkpointing": plan["activation_checkpointing"], "memory_limit": None}
    if not config.train.stages and not config.train.bitwise:
        train |= {"micro_batch": plan["micro_batch"], "loss_chunk": plan["loss_chunk"], "shard": plan["shard"]}
    if not config.train.bitwise:
        train |= {"threads": machine["threads"], "compile": machine["compiled"]}
    entries = zip(corpus.folders, corpus.weights, names(config.data))
    mixture = tuple({"dir": str(store), "weight": weight, "name": name} for store, weight, name in entries)
    return changed(
        config,
        run={"dir": str(scratch.path)},
        train=train,
        data={"mixture": mixture, "tokenizer": "auto", "stage_dir": None, "checksums": False},
        eval={"every": 0, "tasks": (), "max_tokens": 1},
        checkpoint={"every": 0, "minutes": 0, "keep_every": 0},
        wandb={"mode": "disabled"},
        dist={"file": None, "rendezvous": "auto"},
    )


def _same_weights(one: Path, other: Path) -> bool:
    ours, theirs = TensorFiles(one, WEIGHTS), TensorFiles(other, WEIGHTS)
    return ours.keys() == theirs.keys() and all(torch.equal(ours[name], theirs[name]) for name in ours)


def _environment(code: Path) -> dict[str, str]:
    """Makes a child import `code`, even when the working directory is another checkout."""
    paths = filter(None, [str(code.resolve()), os.environ.get("PYTHONPATH")])
    return os.environ | {"PYTHONPATH": os.pathsep.join(paths), "PYTHONSAFEPATH": "1", "PYTHONDONTWRITEBYTECODE": "1"}
