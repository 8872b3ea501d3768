"""What a job from `codsworth submit` calls. It imports nothing slow, so that the job soon has its signal handlers."""

import runpy
import sys


def run_command(arguments: list[str]) -> None:
    """`python -m codsworth ARGUMENTS`, in the task's own process: that is the one that Slurm signals."""
    sys.argv[1:] = arguments
    runpy.run_module("codsworth", run_name="__main__")
