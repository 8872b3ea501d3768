# SHIM: use codsworth.data.{shuffle.Cursor, packing.DocumentShuffle, sampler.open_shuffle}
from codsworth.data.packing import DocumentShuffle as DocumentWalk  # noqa: F401
from codsworth.data.sampler import open_shuffle as open_walk  # noqa: F401
from codsworth.data.shuffle import Cursor  # noqa: F401
