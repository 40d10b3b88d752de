"""Saved files: policies, checkpoints, configs and run folders."""
