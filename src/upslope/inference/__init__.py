"""Using a trained policy: `load`, `Policy` and `evaluate`."""
