# SHIM: use codsworth.distributed.launch
from codsworth.distributed.launch import cpu_quota, memory_room  # noqa: F401
