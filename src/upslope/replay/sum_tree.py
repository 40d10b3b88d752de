"""A sum tree for proportional sampling (Schaul et al. 2016), with 16 children to a node.

A million leaves then need five levels, and the children of a node share a cache line.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

_FAN_OUT = 16
NOWHERE = np.iinfo(np.int32).max
"""An index at which nothing is written."""


class SumTree(NamedTuple):
    """Each level is [nodes, 16], leaves first. A leaf of mass 0 is never sampled."""

    sums: list[Array]
    rarities: list[Array]
    """For each level above the leaves: 1 / the least nonzero mass below a node, or else 0."""
    top: Array
    """The largest mass there has been, which new items get."""

    @classmethod
    def empty(cls, size: int) -> "SumTree":
        """A tree of `size` leaves of mass 0, in two levels or more."""
        nodes = [-(-size // _FAN_OUT)]
        while len(nodes) < 2 or nodes[-1] > 1:
            nodes.append(-(-nodes[-1] // _FAN_OUT))
        levels = [jnp.zeros((count, _FAN_OUT), jnp.float32) for count in nodes]
        return cls(levels, levels[1:], jnp.float32(1))

    def set(self, indices: Array, masses: Array) -> "SumTree":
        """Change some leaves [n]. Parents are summed afresh, so rounding never builds up."""
        sums, rarities = [_put(self.sums[0], indices, masses)], list[Array]()
        for level_sums, level_rarities in zip(self.sums[1:], self.rarities, strict=True):
            indices = jnp.where(indices == NOWHERE, NOWHERE, indices // _FAN_OUT)
            children = _rows(sums[-1], indices)
            rarity = (
                _rows(rarities[-1], indices)
                if rarities
                else jnp.where(children > 0, 1 / children, 0)
            )
            sums.append(_put(level_sums, indices, children.sum(axis=-1)))
            rarities.append(_put(level_rarities, indices, rarity.max(axis=-1)))
        return SumTree(sums, rarities, jnp.maximum(self.top, masses.max()))

    def draw(self, key: Array, count: int, beta: Array) -> tuple[Array, Array]:
        """Sample leaves in proportion to their mass, with importance-sampling weights.

        The weights are (N P)^-beta over the largest such value in the whole tree. Each level has
        its own random number, since one float32 cannot tell a million leaves apart.
        """
        running = np.triu(np.ones((_FAN_OUT, _FAN_OUT), np.float32))
        nodes = jnp.zeros(count, jnp.int32)
        shares = jax.random.uniform(key, (len(self.sums), count, 1), jnp.float32)
        for level, share in zip(self.sums[::-1], shares, strict=True):
            children = _rows(level, nodes)
            totals = jnp.matmul(children, running, precision="highest")
            # The first child past the target; should rounding leave none, the first with any mass.
            rank = jnp.where(children > 0, 1 + (totals > share * totals[:, -1:]), 0)
            nodes = nodes * _FAN_OUT + rank.argmax(axis=-1).astype(jnp.int32)
        masses = self.sums[0][nodes // _FAN_OUT, nodes % _FAN_OUT]
        return nodes, (masses * self.rarities[-1].max()) ** -beta


def _rows(level: Array, nodes: Array) -> Array:
    return jnp.take(level, nodes, axis=0, mode="clip")


def _put(level: Array, indices: Array, values: Array) -> Array:
    return level.at[indices // _FAN_OUT, indices % _FAN_OUT].set(values, mode="drop")
