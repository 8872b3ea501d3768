# SHIM: use config.stages.{corpus_names,weights}
from codsworth.config.stages import corpus_names as names  # noqa: F401
from codsworth.config.stages import weights  # noqa: F401
