"""Fitting a run to its hardware: precision, compilation, and the fastest memory plan that fits."""
