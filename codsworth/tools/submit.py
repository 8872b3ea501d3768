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
from typing import TYPE_CHECKING, Any

import torch

from codsworth.checkpoint.parent import with_parent_located
from codsworth.checkpoint.provenance import snapshot
from codsworth.checkpoint.run_dir import RunDir
from codsworth.cluster.submitted import run_command
from codsworth.config.compose import to_yaml
from codsworth.config.recipe import changed, run_path
from codsworth.config.schema import ClusterConfig, Config
from codsworth.config.validation import corpora
from codsworth.data.corpus import Corpus, prepared_folders
from codsworth.errors import CodsworthError, UserError, first_line, require
from codsworth.tools.evaluate import model_to_score
from codsworth.tools.ladder.climb import check_folder, check_ranks, checked_plan, claim, introduce, waiting_rungs
from codsworth.training.optim import check_optimizer

if TYPE_CHECKING:
    from submitit import Job

Stage = tuple[str, list[Config]]  # a command, and a config for each of its jobs
Flags = dict[str, object]  # sbatch's, by their long names. True is a flag with no value; False and None leave it out.
WITHOUT_GPUS = ("prepare", "ladder")  # A ladder's own job only fits the law.


def submit(command: str, configs: list[Config]) -> None:
    require("submitit", "slurm", "codsworth submit")
    cluster = configs[0].cluster
    if any(config.cluster != cluster for config in configs):
        raise UserError("The jobs of one array get the same resources. Sweep no cluster key.")
    local = _runs_here(cluster)
    _user_flags(cluster)
    _site_settings(cluster)  # Both are checked before anything is made.
    if not (stages := _stages(command, configs)):
        return
    stamp = f"{time.strftime('%Y%m%d-%H%M%S')}-{uuid.uuid4().hex[:6]}"
    frozen = Path(cluster.log_dir.split("%")[0], f"code-{stamp}").resolve()
    if cluster.dry_run:
        _show(stages, frozen, local)
        return
    for config in configs if command == "ladder" else ():
        claim(config)
    snapshot(frozen)
    after = None
    for name, stage in stages:
        command_lines = [_freeze(name, config, frozen / f"{name}-{index}.yaml") for index, config in enumerate(stage)]
        if local:
            _run_here(name, stage, command_lines, frozen, may_fail=(command, name) == ("ladder", "train"))
        else:
            after = _send_to_slurm(name, stage, command_lines, frozen, after)


def _runs_here(cluster: ClusterConfig) -> bool:
    can_submit = bool(shutil.which("sbatch")) or cluster.dry_run
    if cluster.launcher == "slurm" and not can_submit:
        raise UserError("There is no sbatch on this machine. Submit from a login node, or use cluster=local.")
    return cluster.launcher == "local" or not can_submit


def _stages(command: str, configs: list[Config]) -> list[Stage]:
    """What has to run, in order. Whatever can be checked is checked here, and not after hours in the queue."""
    if command == "eval":
        for config in configs:
            model_to_score(config.eval)
        return [(command, configs)]
    if command == "ladder":
        return _ladder_stages(configs)
    unprepared = {repr((c.data, c.model.name)): c for c in configs if not prepared_folders(with_parent_located(c))}
    if command == "prepare":
        return [(command, configs)]
    unfinished = []
    for config in configs:
        check_optimizer(config.optim)
        (folder := RunDir(run_path(config))).check_recipe(config)
        if folder.is_finished():
            print(folder.finished_notice(config))
        else:
            unfinished.append(config)
    preparations = [changed(config, cluster={"nodes": 1}) for config in unprepared.values()]
    return [stage for stage in (("prepare", preparations), (command, unfinished)) if stage[1] and unfinished]


def _ladder_stages(ladders: list[Config]) -> list[Stage]:
    """The rungs are an array of ordinary runs, and a small job without GPUs fits each law when they have ended."""
    for ladder in ladders:
        check_folder(ladder)
    waiting = {run_path(rung): rung for ladder in ladders for rung in waiting_rungs(ladder).values()}
    if not _runs_here(cluster := ladders[0].cluster):
        check_ranks(waiting.values(), cluster.nodes * _tasks(cluster))
    fits = [changed(one, ladder={"fit_only": True}) for one in ladders]
    before = _stages("train", list(waiting.values()))
    for ladder in ladders:
        if stores := prepared_folders(ladder):
            introduce(ladder, checked_plan(ladder, Corpus.open(stores, [weight for _, weight in corpora(ladder.data)])))
    return [*before, ("ladder", fits)]


def _tasks(cluster: ClusterConfig) -> int:
    """On each node."""
    return max(cluster.gpus, 1) if cluster.tasks == "auto" else cluster.tasks


def _freeze(command: str, config: Config, file: Path) -> list[str]:
    """Write the config to `file`, and return the job's command line."""
    file.write_text(to_yaml(config), encoding="utf-8")
    # A file cannot grant this: only a command line can.
    trust = ["model.trust_remote_code=true"] if config.model.trust_remote_code else []
    return [command, "--config", str(file), *trust]


def _site_settings(cluster: ClusterConfig) -> list[str]:
    """The line of shell that sources them, if there are any."""
    setup = Path(cluster.setup or "slurm/env.sh")
    if cluster.setup and not setup.is_file():
        raise UserError(f"cluster.setup={setup} is not a file. Name a shell script for jobs to source.")
    return [f"source {shlex.quote(str(setup.resolve()))}"] if setup.is_file() else []


def _preamble(cluster: ClusterConfig) -> list[str]:
    """Lines of shell that come before `_python`'s. A container has its own interpreter."""
    choose = f"if [[ ${{container[*]:-}} ]]; then python=python; else python={shlex.quote(sys.executable)}; fi"
    return [*_site_settings(cluster), choose]


def _python(frozen: Path) -> str:
    """Words of shell that start Python on the frozen source, in the site's container if it has one."""
    # Until its handlers are in place, a job ignores warnings instead of dying of them.
    start = 'trap "" USR1 USR2; export PYTHONPATH=$0${PYTHONPATH:+:$PYTHONPATH}; exec "$@"'
    return f'"${{container[@]}}" bash -c {shlex.quote(start)} {shlex.quote(str(frozen))} "$python" -P'


def _send_to_slurm(
    command: str, configs: list[Config], command_lines: list[list[str]], frozen: Path, after: str | None
) -> str:
    """One job or one array, which waits for the job `after`. Returns its id."""
    import submitit

    executor = submitit.SlurmExecutor(configs[0].cluster.log_dir, python=_python(frozen))
    executor.update_parameters(**_slurm_parameters(command, configs[0], after))
    try:
        if len(configs) > 1:
            jobs = executor.map_array(run_command, command_lines)
        else:
            jobs = [executor.submit(run_command, command_lines[0])]
    except submitit.core.utils.FailedJobError as error:
        if not after:  # Otherwise a queued job needs it.
            shutil.rmtree(frozen)
        raise UserError(f"Slurm refused the job: {first_line(error)}. Check the cluster keys.") from error
    for job, config in zip(jobs, configs):
        _announce(command, job, config)
    return jobs[0].job_id.split("_")[0]


def _show(stages: list[Stage], frozen: Path, local: bool) -> None:
    from submitit.slurm.slurm import _make_sbatch_string  # Its executor cannot be made where there is no Slurm.

    for index, (name, configs) in enumerate(stages):
        print(f"# Would run {len(configs)} x {name} {'on this machine' if local else 'with this script'}.")
        if not local:
            parameters = _slurm_parameters(name, configs[0], f"{stages[index - 1][0].upper()}_JOB" if index else None)
            log_dir, count = configs[0].cluster.log_dir, len(configs) if len(configs) > 1 else None
            line = f"{_python(frozen)} -u -m submitit.core._submit {shlex.quote(log_dir)}"
            print(_make_sbatch_string(line, log_dir, map_count=count, **parameters))


def _slurm_parameters(command: str, config: Config, after: str | None) -> dict[str, Any]:
    """The keyword arguments of submitit's script."""
    cluster, flags = config.cluster, _sbatch_flags(command, config, after)
    cpus = [f"--cpus-per-task={flags['cpus-per-task']}"] if "cpus-per-task" in flags else []  # srun doesn't inherit it.
    return {
        "job_name": flags.pop("job-name", None),
        "array_parallelism": cluster.parallel,
        "stderr_to_stdout": True,
        "setup": ["trap : TERM", *_preamble(cluster)],
        "srun_args": [*cpus, "--open-mode=append"],
        "additional_parameters": flags,
    }


def _sbatch_flags(command: str, config: Config, after: str | None) -> Flags:
    cluster, on_cpu = config.cluster, command in WITHOUT_GPUS
    user = _user_flags(cluster)
    users_gpus = [name for name, value in user.items() if "gpu" in name or (name == "gres" and "gpu" in str(value))]
    flags: Flags = {
        "job-name": cluster.job_name or f"{config.run.name}-{command}",
        "nodes": cluster.nodes,
        "ntasks-per-node": _tasks(cluster),
        "cpus-per-task": cluster.cpus,
        "mem": cluster.memory,
        "time": cluster.time,
        "partition": cluster.partition,
        "account": cluster.account,
        "qos": cluster.qos,
        "nodelist": cluster.nodelist,
        "constraint": cluster.constraint,
        "signal": f"{cluster.signal}@{cluster.signal_delay}",
        "requeue" if cluster.requeue else "no-requeue": True,
    }
    if not {"gres", "gpus", "gpus-per-task"}.intersection(users_gpus):
        flags["gpus-per-node"] = cluster.gpus or None  # Per task, they could lose NCCL its peer access.
    flags |= user
    if command == "ladder":  # Not in its config, which it hands on to the predicted run.
        flags |= {"nodes": 1, "ntasks-per-node": 1}
    if on_cpu:
        flags |= dict.fromkeys(["gpus-per-node", *users_gpus])
    if on_cpu and cluster.cpu_partition:
        flags |= {"partition": cluster.cpu_partition, "nodelist": None, "constraint": None}
    if after:  # That job has waited for any dependency of the user's.
        ending = "afterany" if command == "ladder" else "afterok"  # A law is fitted without the rungs that diverged.
        flags |= {"dependency": f"{ending}:{after}", "kill-on-invalid-dep": "yes"}
    return {name: value for name, value in flags.items() if value is not None and value is not False}


def _user_flags(cluster: ClusterConfig) -> Flags:
    flags: Flags = {}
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


def _run_here(
    command: str, configs: list[Config], command_lines: list[list[str]], frozen: Path, may_fail: bool
) -> None:
    import submitit

    for config, command_line in zip(configs, command_lines):
        cluster = config.cluster
        uses_gpus = command not in WITHOUT_GPUS and config.dist.device == "auto"
        gpus = min(cluster.gpus, torch.cuda.device_count()) if uses_gpus else 0
        tasks = max(gpus, 1) if cluster.tasks == "auto" or command == "ladder" else cluster.tasks
        script = "\n".join([_users_gpus(cluster), *_preamble(cluster), f'exec {_python(frozen)} "$@"'])
        executor = submitit.LocalExecutor(cluster.log_dir, python=shlex.join(["bash", "-c", script, "-"]))
        executor.update_parameters(tasks_per_node=tasks, timeout_min=10**7, stderr_to_stdout=True)
        job = executor.submit(run_command, command_line)
        _announce(command, job, config)
        print("It runs on this machine. Waiting for it to end.", flush=True)
        while not job.done():
            time.sleep(0.1)
        with suppress(OSError):  # submitit makes a folder that is literally called %j.
            Path(cluster.log_dir).rmdir()
        if not job.task(0).paths.result_pickle.exists():
            log = job.task(0).paths.stdout
            ending = "\n".join(log.read_text().splitlines()[-5:])
            failure = f"Job {job.job_id} failed. The end of {log}:\n{ending}"
            if not may_fail:
                raise CodsworthError(failure)
            print(failure)
        print(f"Job {job.job_id} has ended.", flush=True)


def _users_gpus(cluster: ClusterConfig) -> str:
    """A line of shell that undoes submitit's rewriting of CUDA_VISIBLE_DEVICES. Its visible_gpus takes no UUIDs."""
    visible = os.environ.get("CUDA_VISIBLE_DEVICES") if cluster.gpus else ""
    return "unset CUDA_VISIBLE_DEVICES" if visible is None else f"export CUDA_VISIBLE_DEVICES={shlex.quote(visible)}"


def _announce(command: str, job: "Job[None]", config: Config) -> None:
    where = {"train": f", run folder {run_path(config)}", "ladder": f", results in {run_path(config)}"}.get(command, "")
    print(f"Submitted job {job.job_id} ({command}): log {job.task(0).paths.stdout}{where}", flush=True)
