"""The loop, one step, optimizers, schedules, the memory plan and replay. Start reading at loop.py."""
