"""Slurm: requeueing a job, and a torchrun that hands its warnings on."""
