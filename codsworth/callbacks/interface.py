"""What a callback is given. It is any object with some of on_start, on_step, on_save and on_end."""

from dataclasses import dataclass
from pathlib import Path

from torch import nn

from codsworth.config.schema import Config
from codsworth.distributed.world import World


@dataclass
class Run:
    config: Config
    model: nn.Module
    step: int  # the last one finished
    world: World
    folder: Path
