#!/bin/bash
# From the checkout:  sbatch --nodes=4 --partition=YOUR_CPU_NODES slurm/prepare.sbatch +experiment=350m
# No GPUs. Each task uses all of its CPUs, and a requeued job redoes only unfinished parts.
#SBATCH --job-name=prepare
#SBATCH --nodes=1
#SBATCH --ntasks-per-node=1
#SBATCH --cpus-per-task=32
#SBATCH --mem=64G
#SBATCH --time=4:00:00
#SBATCH --signal=USR1@120
#SBATCH --requeue
#SBATCH --open-mode=append
source slurm/job.sh

job "${srun[@]}" "${python[@]}" -m codsworth prepare "$@"
