"""How one member of a team reaches the others. Its methods run under a `vmap` over members."""

from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from upslope.learning.batch import Batch

AXIS = "upslope_member"


def member_index() -> Array:
    """Which member this is, from 0."""
    return jax.lax.axis_index(AXIS)


def team_size() -> int:
    """How many members there are."""
    return jax.lax.axis_size(AXIS)


def member_key(key: Array) -> Array:
    """This member's own key. The first has `key` itself, so that a team of one is its agent."""
    index = member_index()
    first, other = map(jax.random.key_data, (key, jax.random.fold_in(key, 2**29 + index)))
    words = jnp.where(index == 0, first, other)
    own: Array = jax.random.wrap_key_data(words, impl=jax.random.key_impl(key))
    return own


def all_members(tree: Any) -> Any:
    """Every member's value, on a new first axis."""
    return jax.lax.all_gather(tree, AXIS)


def own_columns(tree: Any, axis: int = 1) -> Any:
    """The part of an axis of environments in which this member acts."""
    if isinstance(tree, Batch):
        return tree.map_columns(own_columns)

    def part(x: Array) -> Array:
        width = x.shape[axis] // team_size()
        return jax.lax.dynamic_slice_in_dim(x, member_index() * width, width, axis)

    return jax.tree.map(part, tree)


def all_columns(tree: Any) -> Any:
    """The inverse of `own_columns`, for rows [T, B, ...]."""
    return jax.tree.map(lambda x: jax.lax.collapse(x.swapaxes(0, 1), 1, 3), all_members(tree))
