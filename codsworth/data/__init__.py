"""From a token store to the batch of a step. Start at dataset.py; prepare/ makes the stores."""
