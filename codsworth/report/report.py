from codsworth.report.plot import draw  # noqa: F401  # SHIM: use codsworth.report.plot
