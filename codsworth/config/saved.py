# SHIM: use checkpoint.saved_config.describe_foreign
from codsworth.checkpoint.saved_config import describe_foreign  # noqa: F401
