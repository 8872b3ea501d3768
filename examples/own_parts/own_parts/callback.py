"""A callback with state, which resumes with the run."""

from typing import Any


class SmoothedLoss:
    """Adds a running mean of the loss to the metrics, and so to wandb, `report` and `compare`."""

    def __init__(self, memory: float = 0.9) -> None:
        self.memory = memory
        self.mean: float | None = None

    def on_step(self, run: object, record: dict[str, Any]) -> None:
        loss = record["loss"]  # of the global batch, and so the same on every rank
        self.mean = loss if self.mean is None else self.memory * self.mean + (1 - self.memory) * loss
        record["smoothed_loss"] = self.mean

    def state_dict(self) -> dict[str, Any]:
        return {"mean": self.mean}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.mean = state["mean"]
