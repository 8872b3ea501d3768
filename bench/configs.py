"""Configs for the benchmarks, from overrides."""

from codsworth.api import ConfigLike, Request
from codsworth.config.schema import Config


def compose(config: ConfigLike) -> Config:
    """The checked config that `codsworth.train` would start from."""
    return Request().from_python(config).config
