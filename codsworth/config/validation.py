# SHIM: use config.checks, config.keys.KEYS, and api.compose for build
from codsworth.config.checks import corpora, format_size, parse_size  # noqa: F401
from codsworth.config.compose import compose as build  # noqa: F401
from codsworth.config.keys import KEYS  # noqa: F401
