"""Environments: adapters, worker processes and JAX ports."""
