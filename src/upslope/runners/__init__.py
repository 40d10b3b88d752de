"""Where acting and learning execute. Runners own `jit` and the root keys."""
