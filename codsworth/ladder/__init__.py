"""A few small runs that predict a large one: their folder, the scaling law, and its summary."""
