# SHIM: use codsworth.data.store
from codsworth.data.store import MANIFEST, fingerprint, shard_name  # noqa: F401
