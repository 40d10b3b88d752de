"""How far a policy is from its team."""

import jax.numpy as jnp
from jax import Array


def diversity_reward(own: Array, pool: Array, left_out: Array | None = None) -> Array:
    """The mean squared gap [...] between outputs [..., n] and a pool's [K, ..., n] (DiCE).

    `left_out` is the position of one in the pool that does not count.
    """
    assert own.shape == pool.shape[1:]
    gaps = jnp.square(own[None] - pool).mean(axis=-1)
    if left_out is None:
        return gaps.mean(axis=0)
    counted = (jnp.arange(len(pool)) != left_out).astype(gaps.dtype)
    return jnp.tensordot(counted, gaps, 1, precision="highest") / (len(pool) - 1)
