# No Slurm: jobs run on this machine, one after another, with a rank for each GPU that you can see.
launcher: local
