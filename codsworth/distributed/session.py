# SHIM: use codsworth.distributed.world (World.current)
from codsworth.distributed.world import World, connect, init_distributed  # noqa: F401


def __getattr__(name: str) -> World | None:
    if name != "current":
        raise AttributeError(name)
    return World.current
