"""Hyperparameters as typed, validated fields."""
