#!/bin/bash
# From the checkout:  sbatch --nodes=2 --partition=YOURS slurm/train-mpi.sbatch +experiment=350m
# Open MPI starts one rank for each task. Keep tasks and GPUs equal.
#SBATCH --job-name=train
#SBATCH --nodes=1
#SBATCH --ntasks-per-node=8
#SBATCH --gpus-per-node=8
#SBATCH --cpus-per-task=4
#SBATCH --mem=200G
#SBATCH --time=4:00:00
# mpirun is no job step, so the warning goes to the batch shell (B:), which passes it on.
#SBATCH --signal=B:USR1@120
#SBATCH --requeue
#SBATCH --open-mode=append
source slurm/job.sh

launch() {
  local status
  # Left to itself, mpirun would pin each rank to a single core.
  mpirun --bind-to none -x PYTHONPATH -x PYTHONSAFEPATH "${python[@]}" -m codsworth train "$@" &
  trap "kill -USR1 $!" USR1 USR2
  # A signal ends the wait, not mpirun.
  until wait $!; status=$?; ! kill -0 $! 2>/dev/null; do :; done
  return "$status"
}
job launch "$@"
