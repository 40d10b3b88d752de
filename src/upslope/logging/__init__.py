"""Metrics, the progress bar and TensorBoard."""
