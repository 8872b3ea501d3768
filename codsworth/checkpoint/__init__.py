"""What a run leaves, and starts again from: its folder, checkpoints, provenance and metrics."""
