"""What a run has seen: finding text in its stores, the steps that read it, and the task items among it."""
