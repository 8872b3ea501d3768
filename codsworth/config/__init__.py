"""The config: its schema, how Hydra composes it, and how it is checked."""
