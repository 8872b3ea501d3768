"""What a step remembers about earlier ones in order to stay stable: the usual gradient norm, and fp16's loss scale."""

from dataclasses import dataclass

FIRST_SCALE, LARGEST_SCALE = 2.0**16, 2.0**32
GROWTH_STEPS = 200


@dataclass
class SpikeFilter:
    usual_norm: float = 0.0
    norms_seen: int = 0

    def is_spike(self, norm: float, factor: float | None) -> bool:
        """Whether this gradient norm is `factor` times the usual one, which it then joins."""
        spike = factor is not None and self.norms_seen >= 10 and norm > factor * self.usual_norm
        # A spike counts only up to the threshold, so a lasting rise is soon accepted and a single one is forgotten.
        counted = factor * self.usual_norm if spike and factor else norm
        self.norms_seen += 1
        self.usual_norm += (counted - self.usual_norm) * max(0.1, 1 / self.norms_seen)
        return spike


@dataclass
class LossScale:
    """fp16 rounds anything below 6e-8 to zero, so the loss is multiplied by as much as the gradients can bear.

    torch's GradScaler drops a batch that overflows. Whether one does depends on the micro-batch, so that would make
    the data depend on the cluster. Here the same batch is taken again at a smaller scale.
    """

    value: float = FIRST_SCALE
    steps_without_overflow: int = 0

    def attempts(self) -> list[float]:
        """The scales to try in turn. A gradient that overflows at the last of them is bad in its own right."""
        scales = [self.value]
        while scales[-1] > 1:
            scales.append(max(1.0, scales[-1] / 4))
        return scales

    def worked(self, scale: float) -> None:
        self.steps_without_overflow = self.steps_without_overflow + 1 if scale == self.value else 0
        self.value = scale
        if self.steps_without_overflow == GROWTH_STEPS:
            self.value, self.steps_without_overflow = min(2 * scale, LARGEST_SCALE), 0
