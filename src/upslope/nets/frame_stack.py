"""Frame stacking. Frames are listed newest first, and an episode's first fills those before it."""

from functools import partial

import jax
import jax.numpy as jnp
from jax import Array

from upslope.core.leaf import Tree
from upslope.core.transitions import where_rows

Frames = tuple[Tree, ...]


def frames_at(kept: Frames, obs: Tree, first: Array) -> Frames:
    """The observations before `obs`, given those that were kept from the step before."""
    padded = partial(where_rows, first, xp=jnp)
    return tuple(jax.tree.map(padded, obs, frame) for frame in kept)


def frames_after(earlier: Frames, obs: Tree) -> Frames:
    """The earlier frames of the next step: `obs` joins, and the oldest is dropped."""
    return (obs, *earlier)[:-1]


def frames_along(kept: Frames, obs: Tree, first: Array) -> Frames:
    """`frames_at` for every row of a sequence [T, B], given what was kept before row 0."""
    frames, newer = [], obs
    for start in kept:
        shifted = jax.tree.map(lambda a, x: jnp.concatenate([a[None], x[:-1]]), start, newer)
        (newer,) = frames_at((shifted,), obs, first)
        frames.append(newer)
    return tuple(frames)
