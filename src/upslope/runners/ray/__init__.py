"""Running on Ray. Only `session` and `actor_pool` import it, and only once a run needs it."""
