"""Three parts from outside Codsworth. docs/extending.md shows how to train with them."""

from own_parts.callback import SmoothedLoss
from own_parts.model import GatedConvNet
from own_parts.optimizer import Lion

__all__ = ["GatedConvNet", "Lion", "SmoothedLoss"]
