# What the scripts in this folder share. Site settings go in env.sh, not here.
source slurm/env.sh
set -o pipefail

# A requeued job runs the code that it started with, whatever has happened to the checkout since.
code=$PWD/runs/jobs/$SLURM_JOB_ID/code
if [[ -z ${SLURM_RESTART_COUNT:-} || ! -d $code ]]; then
  rm -rf "$code" "$code.tmp" && mkdir -p "$code.tmp" && cp -r codsworth conf "$code.tmp" && mv "$code.tmp" "$code" || exit 1
fi
export PYTHONPATH=$code PYTHONSAFEPATH=1
export SRUN_CPUS_PER_TASK=${SLURM_CPUS_PER_TASK:-1} # srun no longer inherits --cpus-per-task

# Only the ranks act on Slurm's warning. It would kill torchrun, and any process that is still starting.
python=(env --ignore-signal=USR1,USR2 "${container[@]}" python)

# Runs a command, and outlives the signals that are meant for it.
job() {
  local status
  trap : TERM USR1 USR2
  "$@"
  status=$?
  # Ranks requeue their job once they have saved. This is for a preemption that killed them before they could.
  if ((status)) && [[ " $* " != *" cluster.requeue=false "* ]] &&
    scontrol -o show job "$SLURM_JOB_ID" | grep -q 'JobState=RUNNING.* PreemptTime=[0-9]'; then
    scontrol requeue "$SLURM_JOB_ID"
  fi
  return "$status"
}
