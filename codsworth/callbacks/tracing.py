"""Chrome traces of the steps in log.profile."""

from collections.abc import Collection

import torch

from codsworth.callbacks.interface import Run
from codsworth.checkpoint.metrics import Record


class Tracing:
    def __init__(self, steps: Collection[int]) -> None:
        self._steps = steps
        self._profile: torch.profiler.profile | None = None

    def on_start(self, run: Run) -> None:
        self._begin_if_wanted(run.step + 1)

    def on_step(self, run: Run, record: Record) -> None:
        if profile := self._profile:
            self.close()
            (run.folder / "traces").mkdir(exist_ok=True)
            profile.export_chrome_trace(str(run.folder / f"traces/step{run.step}-rank{run.world.rank}.json"))
        self._begin_if_wanted(run.step + 1)

    def close(self) -> None:
        if self._profile:
            self._profile.stop()
            self._profile = None

    def _begin_if_wanted(self, step: int) -> None:
        if step in self._steps:
            self._profile = torch.profiler.profile(record_shapes=True)
            self._profile.start()
