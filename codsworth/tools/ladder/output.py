from codsworth.tools.ladder.summary import format_results as as_text  # noqa: F401  # SHIM: use summary.format_results
