"""The config: its schema, how values are checked, how Hydra composes it, and which part is the recipe."""
