"""Benchmarks. Each runs us and a peer in turn, in one run, and prints ratios. `python -m bench` runs them all."""
