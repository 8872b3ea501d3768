"""One file for each command, or for a pair that belongs together. cli.py dispatches to them."""
