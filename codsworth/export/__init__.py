"""Models for use elsewhere: the mean of checkpoints, a folder to share, and GGUF."""
