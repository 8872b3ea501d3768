"""What a run leaves on disk, and what it shows on the way."""
