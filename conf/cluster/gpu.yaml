# The defaults: one Slurm node with 8 GPUs. Copy this file to set your site's partition and account.
