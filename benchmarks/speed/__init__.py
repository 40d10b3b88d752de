"""Transitions per second and time to a trained policy."""
