"""The loop, one step, optimizers, schedules and data parallelism. Start reading at loop.py."""
