"""Metrics and the progress bar."""
