"""Running on Ray. Only `session` and `crew` import it, and only once a run needs it."""
