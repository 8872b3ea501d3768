"""One dial for the model's size: `model.size=N` stands for a shape with N parameters outside the embedding and head.

The shapes form one smooth family, so that a scaling law can be fitted to it. Depth follows a power of N, the width is
the one that leaves a feed-forward layer about three times as wide, and that layer's size makes up the rest.
"""

import math
from bisect import bisect_left
from typing import NamedTuple

from codsworth.config.schema import ModelConfig
from codsworth.errors import UserError

TOLERANCE = 0.03
FFN_RATIO = 3
MAX_LAYERS = 1024
UNTIED_FROM = 200_000_000
WIDTHS = (
    *range(8, 128, 4),
    *range(128, 256, 8),
    *range(256, 512, 32),
    *range(512, 1024, 64),
    *range(1024, 2048, 128),
    *range(2048, 2**16, 256),
)


class Shape(NamedTuple):
    """These are keys of the config's model section."""

    layers: int
    width: int
    heads: int
    kv_heads: int
    head_dim: int
    ffn: int
    tied: bool


SHAPE_KEYS = tuple(f"model.{name}" for name in Shape._fields)


def size_of(shape: Shape | ModelConfig) -> int:
    """Parameters outside the embedding and the head."""
    attention = 2 * shape.width * shape.head_dim * (shape.heads + shape.kv_heads)
    feed_forward = 3 * shape.width * shape.ffn
    gains = 2 * shape.width + 2 * shape.head_dim
    return shape.layers * (attention + feed_forward + gains) + shape.width


def shape_for(size: int, **fixed: int) -> Shape:
    """A shape within TOLERANCE of `size`. `fixed` holds fields of Shape that are given, to which the others adapt."""
    best = 4 * (size / 850_000) ** 0.24  # layers: through tiny's 4, 124m's 12 and 3b's 28
    if "width" in fixed:
        best = size / size_of(_usual(size, 1, fixed["width"], fixed))
    depths = sorted(range(2, MAX_LAYERS + 1), key=lambda layers: abs(layers - best))
    for layers in [fixed["layers"]] if "layers" in fixed else depths:
        shape = _nearest(size, layers, fixed)
        if abs(size_of(shape) / size - 1) <= TOLERANCE:
            return shape
    given = "".join(f" model.{name}={value}" for name, value in fixed.items())
    raise UserError(f"No shape has about model.size={size}{given}. Change the size, or fix fewer keys of the shape.")


def _nearest(size: int, layers: int, fixed: dict[str, int]) -> Shape:
    above = bisect_left(WIDTHS, size, key=lambda width: size_of(_usual(size, layers, width, fixed)))
    widths = [fixed["width"]] if "width" in fixed else WIDTHS[max(above - 1, 0) : above + 1]
    shapes = [_usual(size, layers, width, fixed) for width in widths]
    shape = min(shapes, key=lambda one: abs(size_of(one) - size))
    if "ffn" in fixed:
        return shape
    ffn = max(1, shape.ffn + (size - size_of(shape)) / (3 * layers * shape.width))
    multiple = 2 ** min(max(int(math.log2(ffn)) - 5, 0), 8)  # as round a number as keeps the size within about 1%
    return shape._replace(ffn=multiple * round(ffn / multiple))


def _usual(size: int, layers: int, width: int, fixed: dict[str, int]) -> Shape:
    """Four heads grow with the width up to size 64. From width 1024 they are 128, and share key-value heads."""
    if "heads" in fixed:
        usual_head_dim = max(2, 2 * round(width / fixed["heads"] / 2))
    else:
        usual_head_dim = 128 if width >= 1024 else min(max(4, 2 * round(width / 8)), 64)
    head_dim = fixed.get("head_dim", usual_head_dim)
    heads = fixed.get("heads", max(1, round(width / head_dim)))
    kv_heads = fixed.get("kv_heads", heads if width < 1024 else min(max(1, heads // 2), 8))
    if "heads" not in fixed:
        heads = kv_heads * max(1, round(heads / kv_heads))
    elif "kv_heads" not in fixed:
        kv_heads = max(count for count in range(1, kv_heads + 1) if heads % count == 0)
    ffn = fixed.get("ffn", FFN_RATIO * width)
    tied = bool(fixed.get("tied", size < UNTIED_FROM))
    return Shape(layers, width, heads, kv_heads, head_dim, ffn, tied)
