"""Validation loss, benchmark tasks and sampling."""
