"""How far a policy is from its team."""

import jax.numpy as jnp
from jax import Array


def diversity_reward(own: Array, team: Array, left_out: Array | None = None) -> Array:
    """The mean squared gap [...] between outputs [..., n] and a team's [K, ..., n] (DiCE).

    `left_out` is the index of a member that does not count.
    """
    assert own.shape == team.shape[1:]
    gaps = jnp.square(own[None] - team).mean(axis=-1)
    if left_out is None:
        return gaps.mean(axis=0)
    counted = (jnp.arange(len(team)) != left_out).astype(gaps.dtype)
    return jnp.tensordot(counted, gaps, 1, precision="highest") / (len(team) - 1)
