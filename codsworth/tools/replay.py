"""`codsworth verify` and `codsworth rerun`: doing a run, or part of one, again."""

import os
import shutil
import subprocess
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path

import torch
from loguru import logger

from codsworth.checkpoint import checkpoints, provenance
from codsworth.checkpoint.run_dir import RunDir
from codsworth.config.keys import SECTIONS, changed
from codsworth.config.stages import corpus_names
from codsworth.config.yaml_files import CONF, PACKAGE, to_yaml
from codsworth.distributed.launch import detect
from codsworth.errors import CodsworthError, UserError, some
from codsworth.files import Json, write_text
from codsworth.model.storage import WEIGHTS
from codsworth.model.tensor_files import TensorFiles
from codsworth.tools.compare import first_differences

TRAIN = ("-m", "codsworth", "train", "--config")


def verify(run: Path, step: int | None) -> None:
    """With today's code, on as many local ranks and threads as took those steps."""
    if detect().world_size > 1:
        raise UserError("verify starts its own ranks. Run it as one process, without a launcher.")
    folder = RunDir.existing(run)
    saved = {one: checkpoints.path_of(folder.checkpoints, one) for one in checkpoints.steps_in(folder.checkpoints)}
    if (last := step or max(saved, default=0)) not in saved:
        raise UserError(f"{run} has no checkpoint at step {last} to replay up to. It has: {list(saved) or 'none'}.")
    resumable = [one for one in saved if one < last and any(saved[one].glob(f"{checkpoints.OPTIMIZER}*"))]
    first = max(resumable, default=folder.provenance()["after_step"])
    state = checkpoints.read_state(saved[last])
    stores = folder.corpus().train
    causes = [f"data: {store.path / name} fails its checksum" for store in stores for name in store.damaged_files()]
    logger.info(f"Replaying steps {first + 1} to {last} of {run}.")
    beside = run.resolve().parent  # A checkpoint may be too large for the system's temporary folder.
    with tempfile.TemporaryDirectory(prefix=".verify-", dir=beside if os.access(beside, os.W_OK) else None) as name:
        _replay(folder, scratch := RunDir(Path(name)), saved.get(first), state)
        again = checkpoints.path_of(scratch.checkpoints, last)
        differences = first_differences(scratch, folder)
        new_state = checkpoints.read_state(again)
        ours = TensorFiles(saved[last], WEIGHTS)
        theirs = TensorFiles(again, WEIGHTS)
        same_weights = ours.shapes == theirs.shapes and all(torch.equal(ours[name], theirs[name]) for name in ours)

    if differences:
        metric, at = next(iter(differences.items()))
        problem = f"The replay differs first at step {at}, in its {metric}"
    elif not same_weights:
        problem = f"The weights differ after step {last}"
    elif causes:
        problem = "These steps repeat, but the store has changed"
    else:
        print(f"identical: steps {first + 1} to {last} repeat bit for bit.")
        return
    causes += _changed_code(folder)
    for part in ("versions", "hardware"):
        causes += [f"{part}: {change}" for change in provenance.differences(state[part], new_state[part])]
    if any(first < launch["after_step"] < last for launch in folder.provenance()["launches"]):
        causes.append("the run was restarted between these checkpoints, perhaps on other hardware")
    if state["hardware"]["cuda"] and not folder.config().train.bitwise:
        causes.append("CUDA kernels are not deterministic without train.bitwise=true")
    raise CodsworthError("\n  ".join([f"{problem}. Likely cause:", *(causes or ["none that provenance shows"])]))


def rerun(run: Path, overrides: list[str]) -> None:
    """The run's own code reads its own config.yaml. It replaces this process, so it works under any launcher."""
    folder = RunDir.existing(run)
    changes = provenance.differences(folder.provenance()["versions"], provenance.versions())
    logger.info(f"Packages that differ from the original's: {'; '.join(changes) or 'none'}.")
    arguments = [*TRAIN, str(folder / "config.yaml"), f"run.dir={run.resolve()}-rerun", "train.stop_at=null"]
    if parent := folder.provenance()["parent"]:
        arguments.append(f"init.checkpoint={folder.parent_checkpoint() or parent['checkpoint']}")
    if any(word.lstrip("+").partition("=")[0] in SECTIONS for word in overrides):  # It kept only the groups that ran.
        overrides = [*overrides, f"--config-dir={CONF}"]
    if not folder.config().data.mixture and not any(override.startswith("data.") for override in overrides):
        with suppress(UserError):  # A store that is gone is prepared again.
            arguments.append(f"data.dir={folder.corpus().folders[0]}")
    os.execve(sys.executable, [sys.executable, *arguments, *overrides], _environment(folder / "code"))


def _replay(folder: RunDir, scratch: RunDir, start: Path | None, state: Json) -> None:
    """Resume a copy of the run from `start`, as it ran when it saved `state`."""
    config = folder.config()
    hardware = state["hardware"]
    corpus = folder.corpus()
    for name in ("config.yaml", "provenance.json", folder.metrics.name):
        shutil.copyfile(folder / name, scratch / name)
    if start:
        checkpoints.read_state(start)
        scratch.checkpoints.mkdir()
        (scratch.checkpoints / start.name).symlink_to(start.resolve())

    train = {"stop_at": state["step"]}
    planned = ["activation_checkpointing"]
    ranks = 1
    if not config.train.bitwise:
        train |= {"threads": hardware["threads"], "compile": hardware["compiled"]}
        planned += ["micro_batch", "loss_chunk", "shard"]
        ranks = min(hardware["world_size"], torch.cuda.device_count() or hardware["world_size"])
    if not config.train.stages:
        train |= {name: state["plan"][name] for name in planned} | {"memory_limit": None}
    elif folder.plan.exists():  # Each stage has its own plan, which no key can say.
        shutil.copyfile(folder.plan, scratch.plan)
    entries = zip(corpus.folders, corpus.weights, corpus_names(config.data))
    mixture = tuple({"dir": str(store), "weight": weight, "name": name} for store, weight, name in entries)
    config = changed(
        config,
        run={"dir": str(scratch.path)},
        train=train,
        data={"mixture": mixture, "tokenizer": "auto", "stage_dir": None, "checksums": False},
        eval={"every": 0, "tasks": (), "max_tokens": 1},
        checkpoint={"every": 0, "minutes": 0, "keep_every": 0},
        wandb={"mode": "disabled"},
        dist={"file": None, "rendezvous": "file"},
    )
    write_text(file := scratch / "replay.yaml", to_yaml(config))

    def run_rank(rank: int) -> subprocess.CompletedProcess:
        """Not by torchrun, whose own store would listen on every interface."""
        variables = _environment(PACKAGE.parent)
        for scope in ("", "LOCAL_"):
            variables |= {f"{scope}RANK": str(rank), f"{scope}WORLD_SIZE": str(ranks)}
        return subprocess.run([sys.executable, *TRAIN, str(file)], env=variables, capture_output=True, text=True)

    with ThreadPoolExecutor(ranks) as pool:
        failed = [done.stderr for done in pool.map(run_rank, range(ranks)) if done.returncode]
    if failed:
        lines = "".join(failed).splitlines()
        errors = [line for line in lines if "error: " in line] or lines[-20:]
        raise CodsworthError("\n  ".join(["The replay could not run:", *errors, *_changed_code(folder)]))


def _changed_code(folder: RunDir) -> list[str]:
    changed = provenance.changed_source(folder)
    return [f"code: {some(changed, 8)} changed"] if changed else []


def _environment(code: Path) -> dict[str, str]:
    """Makes a child import `code`, even when the working directory is another checkout."""
    paths = filter(None, [str(code.resolve()), os.environ.get("PYTHONPATH")])
    return os.environ | {"PYTHONPATH": os.pathsep.join(paths), "PYTHONSAFEPATH": "1", "PYTHONDONTWRITEBYTECODE": "1"}
