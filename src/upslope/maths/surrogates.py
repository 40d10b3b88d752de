"""Per-transition objectives of policy-gradient methods."""

import jax.numpy as jnp
from jax import Array
from jax.typing import ArrayLike


def clipped_surrogate(ratios: Array, advantages: Array, clip: ArrayLike) -> Array:
    """The clipped surrogate objective that PPO maximizes (Schulman et al. 2017)."""
    assert ratios.shape == advantages.shape
    return jnp.minimum(ratios * advantages, jnp.clip(ratios, 1 - clip, 1 + clip) * advantages)


def two_side_surrogate(ratios: Array, advantages: Array, clip: ArrayLike) -> Array:
    """DiCE's objective, whose ratio has a ceiling for either sign of advantage, and no floor."""
    assert ratios.shape == advantages.shape
    return advantages * jnp.minimum(ratios, 1 + clip)


def value_error(values: Array, targets: Array, old_values: Array, clip: Array | None) -> Array:
    """Squared error; with `clip`, the larger of it and that of the clipped value, as in PPO."""
    assert values.shape == targets.shape == old_values.shape
    error = jnp.square(values - targets)
    if clip is None:
        return error
    clipped = old_values + jnp.clip(values - old_values, -clip, clip)
    return jnp.maximum(error, jnp.square(clipped - targets))
