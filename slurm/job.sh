# What the scripts in this folder share. Site settings go in env.sh, not here.
source slurm/env.sh
set -o pipefail

# A requeued job runs the code that it started with, whatever has happened to the checkout since.
code=$PWD/runs/jobs/$SLURM_JOB_ID/code
if [[ -z ${SLURM_RESTART_COUNT:-} || ! -d $code ]]; then
  rm -rf "$code" "$code.tmp" && mkdir -p "$code.tmp" && cp -r codsworth conf "$code.tmp" && mv "$code.tmp" "$code" || exit 1
fi
export PYTHONPATH=$code${PYTHONPATH:+:$PYTHONPATH} PYTHONSAFEPATH=1
export TORCH_ELASTIC_SHUTDOWN_TIMEOUT=120 # seconds that torchrun gives its ranks to save; torch 2.11 always gives 30
# srun does not always inherit --cpus-per-task. As a variable, it would also confine the srun inside mpirun.
srun=(srun --kill-on-bad-exit --cpus-per-task="${SLURM_CPUS_PER_TASK:-1}")
# Slurm's warning would kill a process that has no handler yet, so Python starts with it ignored.
# The container comes first, straight after srun's own flags, because under pyxis it is more of them.
python=("${container[@]}" bash -c 'trap "" USR1 USR2; exec python "$@"' -)

# Runs a command, and outlives the signals that are meant for it.
job() {
  local status id=$SLURM_JOB_ID log=/proc/$$/fd/1 begun
  begun=$(stat -Lc %s "$log")
  [[ -z ${SLURM_ARRAY_TASK_ID:-} ]] || id=${SLURM_ARRAY_JOB_ID}_$SLURM_ARRAY_TASK_ID
  trap : TERM USR1 USR2
  "$@"
  status=$?
  # After TERM, torchrun ends with a traceback even if all went well, which buries what the ranks said.
  if ((status)) && [[ -f $log ]]; then
    echo "The launcher exited with $status. The ranks' last log line:" \
      "$(tail -c +$((begun + 1)) "$log" | grep -aE '^([0-9:]{8} |(\[rank [0-9]+\] )?error: )' | tail -n 1)"
  fi
  # Ranks requeue their job once they have saved. This is for a preemption that killed them before they could.
  if ((status)) && [[ " $* " != *" cluster.requeue=false "* ]] &&
    scontrol -o show job "$id" | grep -q -E 'JobState=(RUNNING|COMPLETING).* PreemptTime=[0-9]'; then
    scontrol requeue "$id"
  fi
  return "$status"
}
