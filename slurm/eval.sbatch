#!/bin/bash
# From the checkout:  sbatch slurm/eval.sbatch eval.model=runs/my-run eval.tasks=[hellaswag,piqa]
# Add eval.watch=true to follow a live run. For more GPUs, raise tasks and GPUs together.
#SBATCH --job-name=eval
#SBATCH --nodes=1
#SBATCH --ntasks-per-node=1
#SBATCH --gpus-per-node=1
#SBATCH --cpus-per-task=4
#SBATCH --mem=32G
#SBATCH --time=4:00:00
#SBATCH --signal=USR1@120
#SBATCH --requeue
#SBATCH --open-mode=append
source slurm/job.sh

job "${srun[@]}" "${python[@]}" -m codsworth eval "$@"
