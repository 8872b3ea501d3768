from codsworth.checkpoint.branch import with_parent_located  # noqa: F401  # SHIM
