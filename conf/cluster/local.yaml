# No Slurm: jobs run on this machine, one after another.
launcher: local
gpus: 0
