"""The transformer, its loss, and models from transformers."""
