"""`codsworth submit`: jobs through submitit, frozen as they are at this moment.

A job gets a snapshot of the source and a resolved config file. No value of the user's passes through a shell.
"""

import os
import re
import shlex
import shutil
import sys
import time
import uuid
from contextlib import suppress
from pathlib import Path
from typing import Any

import torch

from codsworth import bucket
from codsworth.checkpoint.locate import run_path
from codsworth.checkpoint.provenance import snapshot
from codsworth.checkpoint.run_dir import RunDir
from codsworth.checkpoint.start import recorded_stores, with_parent_located
from codsworth.cli import main  # It imports nothing slow, so a job soon has its signal handlers.
from codsworth.config.keys import changed
from codsworth.config.schema import ClusterConfig, Config
from codsworth.config.stages import weights
from codsworth.config.yaml_files import to_yaml
from codsworth.data.corpus import Corpus
from codsworth.errors import CodsworthError, UserError, first_line, require
from codsworth.files import write_text
from codsworth.ladder.prediction import plan_ladder
from codsworth.prepare.build import prepared_folders
from codsworth.tools.evaluate import model_to_score
from codsworth.tools.ladder import claim, log_plan, waiting_rungs
from codsworth.training.setup import check_config

Jobs = dict[str, list[Config]]  # for each command, in the order in which they run, a config for each of its jobs
WITHOUT_GPUS = ("prepare", "ladder")  # A ladder's own job only fits the scaling law.


def submit(command: str, configs: list[Config]) -> None:
    submitit = require("submitit", "slurm", "codsworth submit")
    cluster = configs[0].cluster
    if any(config.cluster != cluster for config in configs):
        raise UserError("The jobs of one array get the same resources. Sweep no cluster key.")
    has_slurm = shutil.which("sbatch") or cluster.dry_run
    if cluster.launcher == "slurm" and not has_slurm:
        raise UserError("There is no sbatch on this machine. Submit from a login node, or use cluster=local.")
    local = cluster.launcher == "local" or not has_slurm
    user_flags = _user_flags(cluster)
    setup = _setup(cluster)
    ranks = 1 if local else cluster.nodes * _tasks(cluster, cluster.gpus)
    jobs = _ladder_jobs(configs, ranks) if command == "ladder" else _jobs(command, configs)
    if not jobs:
        return
    frozen = Path(cluster.log_dir.split("%")[0], f"code-{time.strftime('%Y%m%d-%H%M%S')}-{uuid.uuid4().hex[:6]}")
    frozen = frozen.resolve()
    # Words of shell that start Python on the snapshot. Until it has its handlers, it ignores Slurm's warnings.
    start = 'trap "" USR1 USR2; export PYTHONPATH=$0${PYTHONPATH:+:$PYTHONPATH}; exec "$@"'
    python = f'"${{container[@]}}" {shlex.join(["bash", "-c", start, str(frozen)])} "$python" -P'
    if not cluster.dry_run:
        for config in configs if command == "ladder" else ():
            claim(config)
        snapshot(frozen, {})

    after = None  # the id of the job to wait for
    for name, group in jobs.items():
        parameters = _slurm_parameters(name, group[0], user_flags, setup, after)
        if cluster.dry_run:
            print(f"# Would run {len(group)} x {name} {'on this machine' if local else 'with this script'}.")
            if not local:  # Its executor cannot be made where there is no Slurm.
                line = f"{python} -u -m submitit.core._submit {shlex.quote(cluster.log_dir)}"
                count = len(group) if len(group) > 1 else None
                print(submitit.slurm.slurm._make_sbatch_string(line, cluster.log_dir, map_count=count, **parameters))
            after = f"{name.upper()}_JOB"
            continue
        argvs = [_freeze(name, config, frozen / f"{name}-{index}.yaml") for index, config in enumerate(group)]
        if local:
            for config, argv in zip(group, argvs):
                failure = _run_locally(argv, config, [*setup, f'exec {python} "$@"'])
                if failure and (command, name) != ("ladder", "train"):  # A ladder goes on without that rung.
                    raise CodsworthError(failure)
                print(failure or "The job has ended.")
            continue
        executor = submitit.SlurmExecutor(cluster.log_dir, python=python)
        executor.update_parameters(**parameters)
        try:
            queued = executor.map_array(main, argvs) if argvs[1:] else [executor.submit(main, argvs[0])]
        except submitit.core.utils.FailedJobError as error:
            if not after:  # Otherwise a queued job needs it.
                shutil.rmtree(frozen)
            raise UserError(f"Slurm refused the job: {first_line(error)}. Check the cluster keys.") from error
        for job, config in zip(queued, group):
            _announce(name, job, config)
        after = queued[0].job_id.split("_")[0]


def _jobs(command: str, configs: list[Config], ranks: int = 1) -> Jobs:
    """Whatever can be checked is checked here, and not after hours in the queue."""
    if command == "eval":
        for config in configs:
            model_to_score(config.eval)
        return {command: configs}
    lacking = (one for one in configs if not (recorded_stores(one) or prepared_folders(with_parent_located(one))))
    unprepared = {repr((one.data, one.model.name)): one for one in lacking}
    if command == "prepare":
        return {command: configs}
    unfinished = []
    for config in configs:
        check_config(config, ranks)
        folder = RunDir(bucket.local(bucket.to_url(run_path(config))))
        folder.check_recipe(config)
        if folder.is_finished():
            print(bucket.to_url(folder.finished_notice(config)))
        else:
            unfinished.append(config)
    jobs = {"prepare": [changed(config, cluster={"nodes": 1}) for config in unprepared.values()], command: unfinished}
    return {name: group for name, group in jobs.items() if group and unfinished}


def _ladder_jobs(ladders: list[Config], ranks: int) -> Jobs:
    """The rungs are an array of ordinary runs, and a small job fits each law when they have ended."""
    waiting = {run_path(rung): rung for ladder in ladders for rung in waiting_rungs(ladder).values()}
    jobs = _jobs("train", list(waiting.values()), ranks)
    for ladder in ladders:
        if stores := recorded_stores(ladder) or prepared_folders(ladder):
            log_plan(ladder, plan_ladder(ladder, Corpus.open(stores, weights(ladder.data))))
    return jobs | {"ladder": [changed(ladder, ladder={"fit_only": True}) for ladder in ladders]}


def _tasks(cluster: ClusterConfig, gpus: int) -> int:
    """On each node."""
    return max(gpus, 1) if cluster.tasks == "auto" else cluster.tasks


def _freeze(command: str, config: Config, file: Path) -> list[str]:
    """Write the config to `file`, and return the job's command line."""
    write_text(file, to_yaml(config))
    argv = [command, "--config", str(file)]
    if config.model.trust_remote_code:  # A file cannot grant this: only a command line can.
        argv.append("model.trust_remote_code=true")
    return argv


def _setup(cluster: ClusterConfig) -> list[str]:
    """Lines of shell that source the site's settings, and choose $python. A container has its own."""
    lines = [f"if [[ ${{container[*]:-}} ]]; then python=python; else python={shlex.quote(sys.executable)}; fi"]
    site = Path(cluster.setup or "slurm/env.sh")
    if site.is_file():
        lines.insert(0, f"source {shlex.quote(str(site.resolve()))}")
    elif cluster.setup:
        raise UserError(f"cluster.setup={site} is not a file. Name a shell script for jobs to source.")
    return lines


def _user_flags(cluster: ClusterConfig) -> dict[str, object]:
    flags = {}
    for key, value in (cluster.sbatch or {}).items():
        if isinstance(value, list | tuple):
            value = ",".join(map(str, value))
        if not re.fullmatch(r"[a-z][a-z0-9_-]+", key) or isinstance(value, dict) or "\n" in str(value):
            raise UserError(
                f"cluster.sbatch.{key}={value!r} is no sbatch flag. "
                "Give its long name and a value on one line, as in +cluster.sbatch.exclude=n3."
            )
        flags[key.replace("_", "-")] = value
    return flags


def _slurm_parameters(
    command: str, config: Config, user_flags: dict[str, object], setup: list[str], after: str | None
) -> dict[str, Any]:
    """The keyword arguments of submitit's script. A flag that is True has no value; False and None leave it out."""
    cluster = config.cluster
    gpu_flags = {name for name, value in user_flags.items() if "gpu" in (str(value) if name == "gres" else name)}
    flags = {
        "job-name": cluster.job_name or f"{config.run.name}-{command}",
        "nodes": cluster.nodes,
        "ntasks-per-node": _tasks(cluster, cluster.gpus),
        # Per task, the GPUs could lose NCCL its peer access.
        "gpus-per-node": None if gpu_flags & {"gres", "gpus", "gpus-per-task"} else cluster.gpus or None,
        "cpus-per-task": cluster.cpus,
        "mem": cluster.memory,
        **{key: getattr(cluster, key) for key in ("time", "partition", "account", "qos", "nodelist", "constraint")},
        "signal": f"{cluster.signal}@{cluster.signal_delay}",
        "requeue" if cluster.requeue else "no-requeue": True,
        **user_flags,
    }
    if command == "ladder":  # Not in its config, which it hands on to the predicted run.
        flags |= {"nodes": 1, "ntasks-per-node": 1}
    if command in WITHOUT_GPUS:
        flags |= dict.fromkeys(["gpus-per-node", *gpu_flags])
        if cluster.cpu_partition:
            flags |= {"partition": cluster.cpu_partition, "nodelist": None, "constraint": None}
    if after:  # That job has waited for any dependency of the user's.
        ending = "afterany" if command == "ladder" else "afterok"  # A law is fitted without the rungs that diverged.
        flags |= {"dependency": f"{ending}:{after}", "kill-on-invalid-dep": "yes"}
    flags = {name: value for name, value in flags.items() if value is not None and value is not False}
    return {
        "job_name": flags.pop("job-name", None),
        "wckey": None,  # submitit's own is refused where a site lists the allowed ones.
        "array_parallelism": cluster.parallel,
        "stderr_to_stdout": True,
        "setup": ["trap : TERM", *setup],
        "srun_args": [f"--cpus-per-task={flags.get('cpus-per-task', 1)}", "--open-mode=append"],  # not inherited
        "additional_parameters": flags,
    }


def _run_locally(argv: list[str], config: Config, script: list[str]) -> str | None:
    """Waits for the job, and returns what went wrong, if anything did."""
    import submitit

    command = argv[0]
    cluster = config.cluster
    uses_gpus = command not in WITHOUT_GPUS and config.dist.device == "auto"
    gpus = min(cluster.gpus, torch.cuda.device_count()) if uses_gpus else 0
    # submitit overwrites this variable, and its visible_gpus takes no UUIDs.
    visible = os.environ.get("CUDA_VISIBLE_DEVICES") if cluster.gpus else ""
    restore = "unset CUDA_VISIBLE_DEVICES" if visible is None else f"export CUDA_VISIBLE_DEVICES={shlex.quote(visible)}"
    python = shlex.join(["bash", "-c", "\n".join([restore, *script]), "-"])
    executor = submitit.LocalExecutor(cluster.log_dir, python=python)
    tasks = 1 if command == "ladder" else _tasks(cluster, gpus)
    executor.update_parameters(tasks_per_node=tasks, timeout_min=10**7, stderr_to_stdout=True)
    job = executor.submit(main, argv)
    _announce(command, job, config)
    print("It runs on this machine. Waiting for it to end.")
    while not job.done():
        time.sleep(0.1)
    with suppress(OSError):  # submitit makes a folder that is literally called %j.
        Path(cluster.log_dir).rmdir()
    paths = job.task(0).paths
    if paths.result_pickle.exists():
        return None
    ending = "\n".join(paths.stdout.read_text().splitlines()[-5:])
    return f"Job {job.job_id} failed. The end of {paths.stdout}:\n{ending}"


def _announce(command: str, job: Any, config: Config) -> None:
    where = {"train": f", run folder {run_path(config)}", "ladder": f", results in {run_path(config)}"}.get(command, "")
    print(bucket.to_url(f"Submitted job {job.job_id} ({command}): log {job.task(0).paths.stdout}{where}"))
