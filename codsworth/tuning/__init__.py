"""The batch-size tuner: what a step needs, and the fastest plan that fits."""
