"""The learning rate at a step, as a share of its peak."""

import math

from codsworth.config.schema import ScheduleConfig


def decay_start(schedule: ScheduleConfig, steps: int) -> int | None:
    """The last step at the full rate; None for a schedule that has no stable phase."""
    if schedule.name != "wsd":
        return None
    return steps - round(schedule.decay * steps) if schedule.decay_start is None else schedule.decay_start


def rate_share(schedule: ScheduleConfig, steps: int, step: int, warm: bool = False) -> float:
    """Steps count from 1, and neither the first nor the last has a rate of zero. A `warm` branch skips the warmup."""
    start = decay_start(schedule, steps)
    if start is None:
        share = (1 + math.cos(math.pi * max(step - schedule.warmup, 0) / max(steps + 1 - schedule.warmup, 1))) / 2
    else:
        share = 1 - max(step - start, 0) / max(steps + 1 - start, 1)
    decayed = 1.0 if share == 1 else schedule.floor + (1 - schedule.floor) * share
    return decayed if warm or step >= schedule.warmup else min(decayed, step / schedule.warmup)
