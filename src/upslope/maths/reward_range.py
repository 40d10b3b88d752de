"""Clipping of reward outliers, which leaves large rewards alone if they recur."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

RECURRENCES = 4
_OUTLIER_FACTOR = 100.0


class RewardRange(NamedTuple):
    """Clips a reward at 100 times the fourth largest, until its size has occurred four times."""

    largest: Array
    """The greatest absolute rewards so far, in descending order."""

    @classmethod
    def empty(cls) -> "RewardRange":
        return cls(jnp.zeros(RECURRENCES, jnp.float32))

    def including(self, rewards: Array) -> "RewardRange":
        """Add rewards [T, ...]. A step counts once, as all environments may read one bad row."""
        steps = abs(rewards).reshape(len(rewards), -1).max(axis=1)
        sizes = jnp.concatenate([self.largest, steps.astype(jnp.float32)])
        return RewardRange(jax.lax.top_k(sizes, RECURRENCES)[0])

    @property
    def recurring(self) -> Array:
        """The size that rewards have reached four times, or 0."""
        return self.largest[-1]

    @property
    def least(self) -> Array:
        """The least of those sizes that is not 0; or 0 until there is a reward."""
        return jnp.where(self.largest > 0, self.largest, self.largest[0]).min()

    @property
    def limit(self) -> Array:
        """The clip on rewards. Until four have been nonzero, the smallest of those sets it."""
        return _OUTLIER_FACTOR * jnp.where(self.largest > 0, self.largest, jnp.inf).min()

    def clipped(self, rewards: Array) -> Array:
        return jnp.clip(rewards, -self.limit, self.limit)

    def shrinkage(self, earlier: "RewardRange") -> Array:
        """The factor that statistics need if the first rewards have turned out to be outliers."""
        counted = jnp.minimum(earlier.largest[0], earlier.limit)
        return jnp.where(counted > self.limit, self.limit / counted, 1)
