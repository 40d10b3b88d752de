"""Networks. Each is a description with `init` and `__call__`; weights are plain dicts."""
