"""The fork server imports this last. What a process pays for on first use is then paid once, and not in every test."""

import gc

from harness import compose

compose(["model=tiny", "train.steps=1"])
gc.collect()
gc.freeze()  # A collection would otherwise touch, and so copy, every page that the server has.
