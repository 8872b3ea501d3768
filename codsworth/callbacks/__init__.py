"""What watches a run without being part of its step. Each built-in callback is one file, as yours would be."""
