"""Telling a reward that is an outlier from one that is large and recurs."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

RECURRENCES = 4
_OUTLIER_FACTOR = 100.0


class RewardRange(NamedTuple):
    """A reward is clipped at 100 times the fourth largest, until its like has come four times."""

    largest: Array
    """The greatest absolute rewards so far, in falling order."""

    @classmethod
    def empty(cls) -> "RewardRange":
        """Before any reward."""
        return cls(jnp.zeros(RECURRENCES, jnp.float32))

    def including(self, rewards: Array) -> "RewardRange":
        """With more rewards [T, ...]. A step counts once, as copies may all read one bad row."""
        steps = abs(rewards).reshape(len(rewards), -1).max(axis=1)
        sizes = jnp.concatenate([self.largest, steps.astype(jnp.float32)])
        return RewardRange(jax.lax.top_k(sizes, RECURRENCES)[0])

    @property
    def recurring(self) -> Array:
        """The size that rewards have reached four times, or 0."""
        return self.largest[-1]

    @property
    def limit(self) -> Array:
        """Where rewards are clipped. While few have been other than 0, the least decides."""
        return _OUTLIER_FACTOR * jnp.where(self.largest > 0, self.largest, jnp.inf).min()

    def clipped(self, rewards: Array) -> Array:
        """Rewards within the limit."""
        return jnp.clip(rewards, -self.limit, self.limit)

    def shrinkage(self, earlier: "RewardRange") -> Array:
        """The factor that statistics need if the first rewards have turned out to be outliers."""
        counted = jnp.minimum(earlier.largest[0], earlier.limit)
        return jnp.where(counted > self.limit, self.limit / counted, 1)
