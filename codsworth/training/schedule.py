"""The learning rate at each step, as a multiple of its peak. The peaks are in optim.py.

For another schedule, write a function like `cosine`, enter it in SCHEDULES, and choose it with schedule.name.
"""

import math
from collections.abc import Callable

from codsworth.config.schema import Config, ScheduleConfig


def wsd(schedule: ScheduleConfig, steps: int, step: int) -> float:
    """Warmup-stable-decay. Because the decay comes last, a run can be extended from any step before it."""
    start = decay_start(schedule, steps) or 0
    return 1 - max(step - start, 0) / max(steps + 1 - start, 1)


def cosine(schedule: ScheduleConfig, steps: int, step: int) -> float:
    return (1 + math.cos(math.pi * max(step - schedule.warmup, 0) / max(steps + 1 - schedule.warmup, 1))) / 2


# Each gives the decay at a step, from 1 down to 0. lr_multiplier adds the warmup and the floor.
SCHEDULES: dict[str, Callable[[ScheduleConfig, int, int], float]] = {"wsd": wsd, "cosine": cosine}


def lr_multiplier(cfg: Config, step: int) -> float:
    """Steps count from 1, and neither the first nor the last has a learning rate of zero."""
    schedule = cfg.schedule
    decay = SCHEDULES[schedule.name](schedule, cfg.train.steps, step)
    decayed = 1.0 if decay == 1 else schedule.floor + (1 - schedule.floor) * decay
    return decayed if step >= schedule.warmup else min(decayed, step / schedule.warmup)


def decay_start(schedule: ScheduleConfig, steps: int) -> int | None:
    """The last step at the peak; None for a schedule that has no stable phase."""
    if schedule.name != "wsd":
        return None
    return steps - round(schedule.decay * steps) if schedule.decay_start is None else schedule.decay_start
