from codsworth.tools.export.export import export  # noqa: F401  # SHIM: use codsworth.tools.export.export
