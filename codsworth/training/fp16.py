"""fp16 rounds anything below 6e-8 to zero, so the loss is multiplied by as much as the gradients can bear.

torch's GradScaler drops a batch that overflows. Whether one does depends on the micro-batch size, so that would make
the data depend on the cluster. Here the same batch is taken again at a smaller scale.
"""

from codsworth.data.dataset import Batch
from codsworth.model.tensor_files import StateDict
from codsworth.training.trainer import StepResult, Trainer

GROWTH_INTERVAL = 200
LARGEST_SCALE = 2.0**32


class Fp16Trainer(Trainer):
    loss_scale = 2.0**16
    steps_without_overflow = 0

    def train_step(self, step: int, batch: Batch, lr_multiplier: float) -> StepResult:
        scale = self.loss_scale
        while True:
            self.model.loss_scale = scale
            result = super().train_step(step, batch, lr_multiplier)
            result.record["loss_scale"] = scale
            if result.record.get("skipped") != "non-finite":
                break
            if scale <= 1:  # This gradient is bad in its own right.
                return result
            scale = max(1.0, scale / 4)
        self.steps_without_overflow = self.steps_without_overflow + 1 if scale == self.loss_scale else 0
        self.loss_scale = scale
        if self.steps_without_overflow == GROWTH_INTERVAL:
            self.loss_scale = min(2 * self.loss_scale, LARGEST_SCALE)
            self.steps_without_overflow = 0
        return result

    def state_dict(self) -> StateDict:
        scale = {"value": self.loss_scale, "steps_without_overflow": self.steps_without_overflow}
        return {**super().state_dict(), "loss_scale": scale}

    def load_state_dict(self, state: StateDict) -> None:
        super().load_state_dict(state)
        if scale := state.get("loss_scale"):  # A branch may change the precision.
            self.loss_scale = scale["value"]
            self.steps_without_overflow = scale["steps_without_overflow"]
