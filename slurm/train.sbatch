#!/bin/bash
# From the checkout:  sbatch --nodes=2 --partition=YOURS slurm/train.sbatch +experiment=350m
# One torchrun on each node starts one rank for each of its GPUs.
#SBATCH --job-name=train
#SBATCH --nodes=1
#SBATCH --ntasks-per-node=1
#SBATCH --gpus-per-node=8
#SBATCH --cpus-per-task=32
#SBATCH --mem=200G
#SBATCH --time=4:00:00
# Two minutes before the limit the ranks save and requeue. The log goes on in the same file.
#SBATCH --signal=USR1@120
#SBATCH --requeue
#SBATCH --open-mode=append
source slurm/job.sh

# This shell runs on the first node, so a port that is free here is free for torchrun.
head=$(scontrol show hostnames "$SLURM_JOB_NODELIST" | head -n 1)
port=$((30000 + SLURM_JOB_ID % 2000)) # Jobs that start together try different ones.
while grep -qs ":$(printf %04X "$port") " /proc/net/tcp /proc/net/tcp6; do port=$((port + 1)); done

# This is torchrun, made to hand Slurm's warning on to its ranks. Each node's own shell fills in its number.
torchrun='trap "" USR1 USR2; exec python -m codsworth.cluster.torchrun --node-rank="$SLURM_NODEID" "$@"'

job "${srun[@]}" --ntasks="$SLURM_JOB_NUM_NODES" --ntasks-per-node=1 "${container[@]}" bash -c "$torchrun" - \
  --nnodes="$SLURM_JOB_NUM_NODES" --nproc-per-node="${RANKS_PER_NODE:-${SLURM_GPUS_ON_NODE:-1}}" \
  --master-addr="$head" --master-port="$port" -m codsworth train "$@"
