"""Logged episodes: reading, checking and saving them."""
