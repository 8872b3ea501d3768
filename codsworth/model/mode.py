from codsworth.tuning.mode import DTYPES, ComputeMode  # noqa: F401  # SHIM
