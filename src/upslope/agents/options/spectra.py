"""Directions in a space of features, and the rewards for moving along them."""

from types import ModuleType
from typing import Any

import jax.numpy as jnp
import optax
from jax import Array
from jax.typing import ArrayLike

from upslope.agent import q_lambda

_TINY = 1e-8


def leading_vectors(rows: Any, count: int, xp: ModuleType = jnp) -> Any:
    """The right singular vectors [count, n] after the first, which all rows have in common.

    Each has its largest entry positive, so that the solver's choice of sign does not show.
    """
    rows = xp.pad(rows, [(0, max(0, count + 1 - len(rows))), (0, 0)])
    vectors = xp.linalg.svd(rows, full_matrices=False)[2][1 : count + 1]
    return vectors * xp.sign(xp.take_along_axis(vectors, abs(vectors).argmax(1)[:, None], 1))


def in_slots(vectors: Any, previous: Any, xp: ModuleType = jnp) -> Any:
    """Vectors [k, n] as directions [2k, n]: each, then its negative.

    Order and signs are those that best keep the cosines with the `previous` directions. Slots that
    held zeros are filled in the order given.
    """
    assert previous.shape == (2 * len(vectors), vectors.shape[1])
    cosines = previous[::2] @ vectors.T
    costs = jnp.asarray(-abs(cosines) - 1e-6 * xp.eye(len(vectors)), jnp.float32)
    slots, picks = optax.assignment.hungarian_algorithm(costs)
    picks = xp.asarray(picks[slots.argsort()])
    signs = xp.where(cosines[xp.arange(len(vectors)), picks] < 0, -1, 1).astype(vectors.dtype)
    kept = signs[:, None] * vectors[picks]
    return xp.stack([kept, -kept], axis=1).reshape(previous.shape)


def cosine_reward(change: Array, direction: Array) -> Array:
    """The cosine [...] between a change of features and a direction, or 0 for no change."""
    norms = [jnp.linalg.norm(x, axis=-1) + _TINY for x in (change, direction)]
    return jnp.divide(difference_reward(change, direction), norms[0] * norms[1])


def difference_reward(change: Array, direction: Array) -> Array:
    """How far [...] a change of features goes along a direction. Round a loop it sums to 0."""
    assert change.shape == direction.shape
    return (change * direction).sum(axis=-1)


def successor_targets(
    features: Array, next_successors: Array, ended: Array, gamma: ArrayLike
) -> Array:
    """Y = features + γY' [T, B, n], bootstrapping from `next_successors` where the sum stops."""
    assert features.shape == next_successors.shape
    ended = jnp.broadcast_to(ended[..., None], features.shape)
    return q_lambda(features, jnp.full_like(features, gamma), next_successors, ended, 1.0)
