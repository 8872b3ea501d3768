"""The job around the model: who the ranks are, how they talk, what they run on, and how they stop."""
