"""The fork server imports this last. What a process pays for on first use is then paid once, and not in every test."""

import gc
import io

from matplotlib.figure import Figure

from codsworth.api import compose

compose(["model=tiny", "train.steps=1"])
figure = Figure(layout="constrained")
figure.add_subplot().plot([0, 1])
figure.savefig(io.BytesIO(), format="png")
gc.collect()
gc.freeze()  # A collection would otherwise touch, and so copy, every page that the server has.
