# One Slurm node without GPUs.
gpus: 0
