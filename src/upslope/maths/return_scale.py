"""Return scaling (Lee et al. 2025): the size of the discounted sums of past rewards."""

from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import Array

from upslope.maths.running_stats import RunningMeanStd

LARGEST_RETURN = 5.0
"""What the largest return so far is scaled to, at most."""


def discounted_step(gamma: Any, returns: Array, row: tuple[Array, Array]) -> tuple[Array, Array]:
    """One step of G = gamma G + r, from a reward and a termination: the next carry, and G.

    It runs on through a time limit, as the values that a critic bootstraps do.
    """
    reward, terminated = row
    returns = gamma * returns + reward
    return jnp.where(terminated, 0, returns), returns


class ReturnScale(NamedTuple):
    """The moments and the largest size of all returns so far."""

    moments: RunningMeanStd
    largest: Array

    @classmethod
    def empty(cls) -> "ReturnScale":
        return cls(RunningMeanStd.empty(), jnp.float32(0))

    def including(self, returns: Array) -> "ReturnScale":
        return ReturnScale(
            self.moments.including(returns), jnp.maximum(self.largest, abs(returns).max())
        )

    def times(self, factor: Array) -> "ReturnScale":
        return ReturnScale(self.moments.times(factor), factor * self.largest)

    @property
    def size(self) -> Array:
        """What rewards are divided by. It is 1 until a reward arrives."""
        size = jnp.maximum(jnp.sqrt(self.moments.variance), self.largest / LARGEST_RETURN)
        return jnp.where(self.largest > 0, size, 1)
