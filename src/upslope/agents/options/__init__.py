"""Agents with options, and the successor features that eigenoptions come from."""
