"""JAX and XLA: compiler options, caching, and faster forms of a few operations."""
