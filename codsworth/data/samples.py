# SHIM: use codsworth.data.dataset
from dataclasses import dataclass
from typing import Any

from codsworth.config.stages import stage_at
from codsworth.data.dataset import (  # noqa: F401
    HASH_BITS,
    StageDataset,
    TrainData,
    as_sample,
    count_targets,
    read_sample,
    read_tokens,
    read_trained,
)
from codsworth.data.sampler import Position, Sampler

Samples = TrainData
TrainData.at, StageDataset.rows, StageDataset.targets = (
    TrainData.dataset,
    StageDataset.locate,
    StageDataset.count_targets,
)
StageDataset.reader, Sampler.after = property(lambda self: self.sampler), Sampler.advance


@dataclass(frozen=True)
class DataPosition:
    samples: TrainData
    steps_done: Any

    def state_dict(self):
        step = self.steps_done()
        return self.samples.position(step).to_dict() | {"seq_len": stage_at(self.samples.cfg, step).seq_len}

    def load_state_dict(self, state):
        if "turn" in state and state["step"] > self.samples.first.step:
            self.samples.go_to(Position.from_dict(state))
