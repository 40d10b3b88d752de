"""Environments: adapters, worker processes and compiled twins."""
