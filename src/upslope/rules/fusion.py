"""Gradient fusion: one update direction from two flat gradients, of which the task's is first."""

from collections.abc import Callable

import jax.numpy as jnp
from jax import Array

Fuse = Callable[[Array, Array], Array]

_OPPOSED = 1e-6  # Below this length, the sum of two unit vectors is rounding noise.


def bisector(task: Array, other: Array, *, elementwise: bool = False, cap: bool = True) -> Array:
    """Along the line that halves the angle between the two (DiCE, Peng et al. 2020).

    The length is the mean of their projections onto that line; with `cap`, the other's counts for
    no more than the task's. `elementwise` measures ‖g ⊙ line‖ instead, as DiCE's code does.

    With no other gradient the result is the task's. With no task gradient, or an exactly opposed
    pair, it is 0.
    """
    task_direction, task_norm = unit(task)
    other_direction, other_norm = unit(other)
    line, width = unit(task_direction + other_direction)
    if elementwise:
        task_length, other_length = jnp.linalg.norm(task * line), jnp.linalg.norm(other * line)
    else:  # width / 2 is the cosine of half the angle.
        task_length, other_length = task_norm * width / 2, other_norm * width / 2
    if cap:
        other_length = jnp.minimum(other_length, task_length)
    undefined = (task_norm == 0) | (width < _OPPOSED)
    length = jnp.where(undefined, 0, (task_length + other_length) / 2)
    return jnp.where(other_norm == 0, task, length * line)


def pcgrad(task: Array, other: Array) -> Array:
    """The sum, once each has lost any part that opposes the other (Yu et al. 2020)."""
    task_direction, other_direction = unit(task)[0], unit(other)[0]
    task_against = jnp.minimum(jnp.vdot(task, other_direction), 0) * other_direction
    other_against = jnp.minimum(jnp.vdot(other, task_direction), 0) * task_direction
    return task - task_against + other - other_against


def upgrad(task: Array, other: Array) -> Array:
    """The mean of the two, each projected onto the cone that harms neither (TorchJD's UPGrad).

    For two gradients and no regularization, that is half of `pcgrad`.
    """
    return pcgrad(task, other) / 2


FUSIONS: dict[str, Fuse] = {"bisector": bisector, "pcgrad": pcgrad, "upgrad": upgrad}
"""The built-in fusions, by their names in a config."""


def unit(vector: Array) -> tuple[Array, Array]:
    """A vector's direction and norm. The direction of 0 is 0."""
    vector = vector.astype(jnp.promote_types(vector.dtype, jnp.float32))  # Squares overflow in 16.
    norm = jnp.linalg.norm(vector)
    return vector / jnp.where(norm == 0, 1, norm), norm
