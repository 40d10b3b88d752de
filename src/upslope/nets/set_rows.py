"""A set of rows in an observation: which rows are real, and which action picks one."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from upslope.core.errors import UpslopeError
from upslope.core.leaf import Leaf, Tree
from upslope.core.masks import MASK_KEYS, MaskLayout
from upslope.core.observation_keys import Set, key_of, unknown_key
from upslope.core.spaces import Space, Spaces


class SetRows(NamedTuple):
    """A `Set`, with the leaves that its keys name."""

    settings: Set
    leaf: Leaf
    valid: Leaf | None
    action: Leaf | None

    def real(self, obs: Tree) -> Array:
        """Which rows are not padding, [..., rows]."""
        if self.valid:
            flags = jnp.asarray(self.valid.pick(obs))
            flags = flags.reshape(*flags.shape[: flags.ndim - len(self.valid.shape)], -1)
            return flags[..., : self.leaf.shape[0]] != 0
        rows = jnp.asarray(self.leaf.pick(obs))
        zeros = self.leaf.shifted(np.zeros(self.leaf.shape), -1).astype(self.leaf.stored)
        return (rows != jax.lax.broadcast_to_rank(zeros, rows.ndim)).any(axis=-1)

    def samples(self, obs: Tree) -> tuple[Array, Array]:
        """A batch's real rows, evenly repeated to fill [n, features], and whether there are any."""
        rows = jnp.asarray(self.leaf.pick(obs)).reshape(-1, self.leaf.shape[1])
        counts = self.real(obs).ravel().cumsum(dtype=jnp.int32)
        ranks = (np.arange(len(rows), dtype=np.float32) + 0.5) / len(rows) * counts[-1].astype("f")
        places = jnp.searchsorted(counts, ranks.astype(jnp.int32), side="right")
        return rows[jnp.minimum(places, len(rows) - 1)], counts[-1] > 0


def sets_in(spaces: Spaces, sets: Sequence[Set]) -> list[SetRows]:
    """Find each set's leaves, and check that they fit."""
    found = [_checked(spaces, x) for x in sets]
    for leaves in ([x.leaf for x in found], [x.action for x in found if x.action]):
        for leaf in (x for x in leaves if leaves.count(x) > 1):
            raise UpslopeError(f"Two sets name {leaf.name}. Keep one.")
    return found


def flag_leaves(space: Space, sets: Sequence[SetRows]) -> list[Leaf]:
    """The leaves that only flag rows. Read as a vector, they would give the rows an order."""
    masks = [x for x in space.leaves if x.path[:1] in [(key,) for key in MASK_KEYS]]
    return [x.valid for x in sets if x.valid] + masks * any(x.action for x in sets)


def without_padding(sets: Sequence[SetRows], space: Space, obs: Tree, mask: Any) -> Any:
    """An action mask that also rules out padding, unless that would leave nothing."""
    for rows in (x for x in sets if x.action):
        assert rows.action
        span, real = MaskLayout(space).slices[rows.action], rows.real(obs)
        own = mask[..., span]
        others = jnp.ones((*real.shape[:-1], own.shape[-1] - real.shape[-1]), bool)
        legal = own & jnp.concatenate([real, others], axis=-1)
        own = legal | (own & ~legal.any(axis=-1, keepdims=True))
        mask = jnp.concatenate([mask[..., : span.start], own, mask[..., span.stop :]], axis=-1)
    return mask


def _checked(spaces: Spaces, rows: Set) -> SetRows:
    leaf = _leaf_at(spaces.observation, rows.key)
    if leaf.kind != "box" or len(leaf.shape) != 2 or not leaf.size:
        raise UpslopeError(
            f"A set is a Box of shape [rows, features] or a Sequence, but {leaf.name} is "
            f"{leaf.kind} with shape {leaf.shape}."
        )
    if rows.most and not leaf.is_sequence:
        raise UpslopeError(f"most is for a Sequence, and {leaf.name} is a Box. Leave it out.")
    valid = None if rows.valid is None else _leaf_at(spaces.observation, rows.valid)
    action = _picking(spaces.action, rows.action, leaf) if rows.action else None
    if valid and valid.size not in (leaf.shape[0], action and action.counts):
        raise UpslopeError(
            f"{valid.name} has {valid.size} entries, and must flag each of the {leaf.shape[0]} "
            f"rows of {leaf.name}."
        )
    return SetRows(rows, leaf, valid, action)


def _picking(space: Space, key: bool | str, rows: Leaf) -> Leaf:
    leaves = space.leaves if key is True else [_leaf_at(space, str(key))]
    able = [x for x in leaves if x.kind == "discrete" and not x.shape and x.counts >= rows.shape[0]]
    if len(able) > 1:
        raise UpslopeError(
            f"Several actions could pick a row of {rows.name}. Name one, as in "
            f'action="{key_of(able[0].path)}".'
        )
    if not able:
        raise UpslopeError(
            f"To pick a row of {rows.name}, an action must be Discrete with at least "
            f"{rows.shape[0]} choices. The action space is {space.gym}."
        )
    return able[0]


def _leaf_at(space: Space, key: str) -> Leaf:
    leaves = {key_of(leaf.path): leaf for leaf in space.leaves}
    if key not in leaves:
        raise unknown_key(key, leaves, space.name)
    return leaves[key]
