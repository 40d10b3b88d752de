"""Stored transitions: a ring of observations, and ways to draw windows from it."""
