"""`codsworth submit`: jobs through submitit, frozen as they are at this moment.

A job gets a snapshot of the source and a resolved config file. No value of the user's passes through a shell.
"""

import os
import shlex
import shutil
import sys
import time
import uuid
from contextlib import suppress
from pathlib import Path
from typing import Any

from codsworth import cli
from codsworth.commands.evaluate import model_to_score
from codsworth.config.compose import to_yaml
from codsworth.config.recipe import changed, run_path
from codsworth.config.schema import Config
from codsworth.data.corpus import prepared_folders
from codsworth.errors import CodsworthError, UserError, first_line, require
from codsworth.run.folder import RunFolder
from codsworth.run.parent import with_parent_located
from codsworth.run.provenance import snapshot
from codsworth.training.optimizers import check_optimizer

Stage = tuple[str, list[Config]]  # a command, and a config for each of its jobs


def submit(command: str, configs: list[Config]) -> None:
    submitit, cluster = require("submitit", "slurm", "codsworth submit"), configs[0].cluster
    if any(config.cluster != cluster for config in configs):
        raise UserError("The jobs of one array get the same resources. Sweep no cluster key.")
    if not (stages := _stages(command, configs)):
        return
    has_slurm = bool(shutil.which("sbatch"))
    if cluster.launcher == "slurm" and not has_slurm and not cluster.dry_run:
        raise UserError("There is no sbatch on this machine. Submit from a login node, or use cluster=local.")
    local = cluster.launcher == "local" or (cluster.launcher == "auto" and not has_slurm and not cluster.dry_run)
    stamp = f"{time.strftime('%Y%m%d-%H%M%S')}-{uuid.uuid4().hex[:6]}"
    frozen = Path(cluster.log_dir.split("%")[0], f"code-{stamp}").resolve()
    if cluster.dry_run:
        _show(submitit, stages, frozen, local)
        return
    snapshot(frozen)
    after = None
    for name, stage in stages:
        files = [frozen / f"{name}-{index}.yaml" for index in range(len(stage))]
        for file, config in zip(files, stage):
            file.write_text(to_yaml(config), encoding="utf-8")
        arguments = [[name, "--config", str(file)] for file in files]
        if local:
            _run_here(submitit.LocalExecutor(cluster.log_dir, python=_python(frozen, local)), name, stage, arguments)
            continue
        executor = submitit.SlurmExecutor(cluster.log_dir, python=_python(frozen, local))
        executor.update_parameters(**_slurm_parameters(name, stage[0], after))
        try:
            many = len(stage) > 1
            jobs = executor.map_array(cli.main, arguments) if many else [executor.submit(cli.main, arguments[0])]
        except submitit.core.utils.FailedJobError as error:
            if not after:  # Otherwise a queued job needs it.
                shutil.rmtree(frozen)
            raise UserError(f"Slurm refused the job: {first_line(error)}. Check the cluster keys.") from error
        for job, config in zip(jobs, stage):
            _announce(name, job, config)
        after = jobs[0].job_id.split("_")[0]


def _stages(command: str, configs: list[Config]) -> list[Stage]:
    """What has to run, in order. Whatever can be checked is checked here, and not after hours in the queue."""
    if command == "eval":
        for config in configs:
            model_to_score(config.eval)
        return [(command, configs)]
    unprepared = {repr((c.data, c.model.name)): c for c in configs if not prepared_folders(with_parent_located(c))}
    if command == "prepare":
        return [(command, configs)]
    unfinished = []
    for config in configs:
        check_optimizer(config.optim)
        (folder := RunFolder(run_path(config))).check_recipe(config)
        if folder.is_finished():
            print(folder.finished_notice())
        else:
            unfinished.append(config)
    preparations = [changed(config, cluster={"nodes": 1}) for config in unprepared.values()]
    return [stage for stage in (("prepare", preparations), (command, unfinished)) if stage[1] and unfinished]


def _python(frozen: Path, local: bool) -> str:
    if local:
        search = os.pathsep.join(filter(None, [str(frozen), os.environ.get("PYTHONPATH")]))
        return shlex.join(["env", f"PYTHONPATH={search}", sys.executable, "-P"])
    search = shlex.quote(str(frozen)) + '"${PYTHONPATH:+:$PYTHONPATH}"'
    # Until its handlers are in place, a job ignores warnings instead of dying of them.
    return f"env --ignore-signal=USR1,USR2 PYTHONPATH={search} {shlex.quote(sys.executable)} -P"


def _show(submitit: Any, stages: list[Stage], frozen: Path, local: bool) -> None:
    for index, (name, configs) in enumerate(stages):
        print(f"# Would run {len(configs)} x {name} {'on this machine' if local else 'with this script'}.")
        if not local:
            script = _slurm_parameters(name, configs[0], "PREPARE_JOB" if index else None)
            log_dir, count = configs[0].cluster.log_dir, len(configs) if len(configs) > 1 else None
            line = f"{_python(frozen, local)} -u -m submitit.core._submit {shlex.quote(log_dir)}"
            print(submitit.slurm.slurm._make_sbatch_string(line, log_dir, map_count=count, **script))


def _slurm_parameters(command: str, config: Config, after: str | None) -> dict[str, Any]:
    cluster, on_cpus = config.cluster, command == "prepare"
    setup = Path(cluster.setup or "slurm/env.sh")
    if cluster.setup and not setup.is_file():
        raise UserError(f"cluster.setup={setup} is not a file. Name a shell script for jobs to source.")
    flags: dict[str, Any] = {"time": cluster.time, "signal": f"{cluster.signal}@{cluster.signal_delay}"}
    flags |= {"requeue" if cluster.requeue else "no-requeue": True}
    if after:
        flags |= {"dependency": f"afterok:{after}", "kill-on-invalid-dep": "yes"}
    return {
        "job_name": cluster.job_name or f"{config.run.name}-{command}",
        "nodes": cluster.nodes,
        "ntasks_per_node": max(cluster.gpus, 1) if cluster.tasks == "auto" else cluster.tasks,
        "gpus_per_node": None if on_cpus else cluster.gpus or None,  # Per task, they could lose NCCL its peer access.
        "cpus_per_task": cluster.cpus,
        "mem": cluster.memory,
        "partition": (on_cpus and cluster.cpu_partition) or cluster.partition,
        "account": cluster.account,
        "qos": cluster.qos,
        "nodelist": None if on_cpus and cluster.cpu_partition else cluster.nodelist,
        "constraint": None if on_cpus and cluster.cpu_partition else cluster.constraint,
        "array_parallelism": cluster.parallel,
        "stderr_to_stdout": True,
        "setup": ["trap : TERM", *([f"source {shlex.quote(str(setup.resolve()))}"] if setup.is_file() else [])],
        "srun_args": [f"--cpus-per-task={cluster.cpus}", "--open-mode=append"],
        "additional_parameters": flags,
    }


def _run_here(executor: Any, command: str, configs: list[Config], arguments: list[list[str]]) -> None:
    import torch

    cluster = configs[0].cluster
    gpus = 0 if command == "prepare" else min(cluster.gpus, torch.cuda.device_count())
    tasks = max(gpus, 1) if cluster.tasks == "auto" else cluster.tasks
    executor.update_parameters(tasks_per_node=tasks, gpus_per_node=gpus, timeout_min=10**7, stderr_to_stdout=True)
    for config, argv in zip(configs, arguments):
        job = executor.submit(cli.main, argv)
        _announce(command, job, config)
        print("It runs on this machine. Waiting for it to end.", flush=True)
        job._process.wait()
        with suppress(OSError):  # submitit makes a folder that is literally called %j.
            Path(cluster.log_dir).rmdir()
        if not job.task(0).paths.result_pickle.exists():
            log = job.task(0).paths.stdout
            raise CodsworthError(
                f"Job {job.job_id} failed. The end of {log}:\n" + "\n".join(log.read_text().splitlines()[-5:])
            )
        print(f"Job {job.job_id} has ended.", flush=True)


def _announce(command: str, job: Any, config: Config) -> None:
    where = f", run folder {run_path(config)}" if command == "train" else ""
    print(f"Submitted job {job.job_id} ({command}): log {job.task(0).paths.stdout}{where}", flush=True)
