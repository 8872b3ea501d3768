"""Chrome traces of the steps in log.profile."""

import torch

from codsworth.callbacks.interface import Run
from codsworth.checkpoint.metrics import Record


class Tracing:
    _profile: torch.profiler.profile | None = None

    def on_start(self, run: Run) -> None:
        if run.step + 1 in run.config.log.profile:
            self._profile = torch.profiler.profile(record_shapes=True)
            self._profile.start()

    def on_step(self, run: Run, record: Record) -> None:
        if profile := self._profile:
            self.close()
            (run.folder / "traces").mkdir(exist_ok=True)
            profile.export_chrome_trace(f"{run.folder}/traces/step{run.step}-rank{run.world.rank}.json")
        self.on_start(run)

    def close(self) -> None:
        if self._profile:
            self._profile.stop()
            self._profile = None
