import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from harness import ROOT, assert_same_run, command, run

NEW_DATA = f"data.source={ROOT}/LICENSE"


def scripts(*arguments):
    return run(["submit", *arguments, "cluster.dry_run=true"]).ok().output.split("#!/bin/bash")[1:]


@pytest.mark.slow
def test_submit_runs_locally_and_has_a_dry_run(small, finished):
    run(["submit", *small, "cluster=local", "cluster.tasks=2", "run.dir=a b'$c"]).ok()
    assert_same_run("a b'$c", finished)
    assert not Path("runs/jobs/%j").exists()
    again = run(["submit", *small, "cluster=local", "run.dir=a b'$c"]).ok().output
    assert "already finished" in again and "Submitted" not in again
    run(["submit", "eval", "eval.model=./nowhere", "cluster=local"]).refused("no folder ./nowhere")
    prepare, train = scripts(
        "-m", NEW_DATA, "cluster.nodes=3", "cluster.account=lab", "cluster.parallel=2", "seed=1,2,3"
    )
    assert "--gpus" not in prepare and "--array" not in prepare and "--nodes=1" in prepare
    assert all(
        flag in train for flag in ("--nodes=3", "--account=lab", "--array=0-2%2", "--signal=USR1@120", "afterok")
    )


def test_any_sbatch_flag_is_passed_on_and_wins():
    flags = "{exclude:[n3,n4],exclusive:true,mail_type:END,job-name:mine,gres:'gpu:a100:4',requeue:false}"
    prepare, train = scripts(NEW_DATA, f"cluster.sbatch={flags}")
    for flag in ("--exclude=n3,n4", "--exclusive", "--mail-type=END", "--job-name=mine"):
        assert f"#SBATCH {flag}\n" in prepare and f"#SBATCH {flag}\n" in train
    assert "--gres=gpu:a100:4" in train and "--gpus" not in train and "--gres" not in prepare
    assert "wckey" not in train and "#SBATCH --wckey=lab\n" in scripts(NEW_DATA, "+cluster.sbatch.wckey=lab")[1]
    assert train.count("--job-name") == 1 and "--requeue" not in train
    run(["submit", NEW_DATA, "cluster.sbatch={x:n3}", "cluster.dry_run=true"]).refused("cluster.sbatch.x", "long name")


@pytest.mark.parametrize("container", ["", "container=(env INSIDE=yes)"])
def test_a_slurm_job_starts_with_old_tools_and_in_the_sites_container(stand_in, old_env, small, container):
    Path("site.sh").write_text(container)
    stand_in("srun", 'while [[ $1 == -* ]]; do [[ $1 != --output ]] || shift; shift; done\nexec "$@"')
    stand_in("python", 'echo "inside: $INSIDE, with $PYTHONPATH"')
    (script,) = scripts(*small, "cluster.setup=site.sh")
    done = subprocess.run(["bash", "-c", script], capture_output=True, text=True, timeout=60)
    if container:
        assert done.stdout.startswith(f"inside: yes, with {Path('runs/jobs/code-').resolve()}"), done
    else:  # The submitter's own Python got as far as submitit, which misses the job that a dry run did not make.
        assert str(Path(sys.prefix)) in done.stderr and "submitit" in done.stderr and not done.stdout, done


@pytest.mark.parametrize(
    ("visible", "keys", "expected"),
    [
        ("GPU-b,GPU-d", [], ["GPU-b,GPU-d"] * 2),
        (None, [], ["all"] * 2),
        ("5,7", ["cluster.gpus=1"], ["5,7"]),
        ("5,7", ["cluster.gpus=0"], [""]),
    ],
)
def test_a_local_job_has_a_rank_for_each_gpu_that_the_user_sees(small, visible, keys, expected):
    Path("sitecustomize.py").write_text(  # Each rank notes what it sees, and stops: there is no GPU to go on with.
        "import os\n"
        "if 'SUBMITIT_LOCAL_GLOBALID' in os.environ:\n"
        "    with open('ranks', 'a') as file: print(os.environ.get('CUDA_VISIBLE_DEVICES', 'all'), file=file)\n"
        "    os._exit(0)\n"
    )

    def with_two_gpus():
        torch.cuda.device_count = lambda: 2
        del os.environ["CUDA_VISIBLE_DEVICES"]
        os.environ.update({"CUDA_VISIBLE_DEVICES": visible} if visible else {})
        command(["submit", *small, "cluster=local", *keys])

    run(with_two_gpus, env={"PYTHONPATH": f"{Path.cwd()}:{os.environ['PYTHONPATH']}"})
    assert Path("ranks").read_text().splitlines() == expected


@pytest.mark.parametrize("trusted", [True, False])
def test_trust_in_remote_code_is_given_on_the_jobs_command_line(finished, trusted):
    from submitit.core.utils import DelayedSubmission

    Path("site.sh").write_text("exit")
    keys = [f"eval.model={finished}", f"model.trust_remote_code={trusted}", "cluster=local", "cluster.setup=site.sh"]
    run(["submit", "eval", *keys])
    (job,) = Path("runs/jobs").rglob("*submitted.pkl")
    assert ("model.trust_remote_code=true" in DelayedSubmission.load(job).args[0]) == trusted
