# SHIM: use codsworth.distributed.devices
from codsworth.distributed.devices import neighbours_on_a_node  # noqa: F401
