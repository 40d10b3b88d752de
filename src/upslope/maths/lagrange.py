"""A Lagrange multiplier under PID control (Stooke et al. 2020), in logarithms."""

import math
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array

MEMORIES = np.array([0.02, 0.05], np.float32)
"""The shares of the run over which the recent mean cost and the slower one forget an episode."""
LOG_RANGE = math.log(1e-2), math.log(1e3)


class Multiplier(NamedTuple):
    """The state of the PID controller.

    Time is the share of the run and errors are relative, so the gains have no units.
    """

    costs: Array
    """Two sums of episodes' costs, which decay by the `MEMORIES`."""
    episodes: Array
    """Their counts, which decay alike."""
    integral: Array
    log_value: Array

    @classmethod
    def start(cls) -> "Multiplier":
        pair, zero = jnp.zeros(2, jnp.float32), jnp.float32(0)
        return cls(pair, pair, zero, zero)

    def updated(
        self, cost: Array, episodes: Array, limit: Any, elapsed: Array, gains: tuple[Any, Any, Any]
    ) -> "Multiplier":
        """After `elapsed` of the run, in which some `episodes` ended with this total `cost`.

        `gains` are the proportional, the integral and the derivative one.
        """
        decay = jnp.exp(-elapsed / MEMORIES)
        costs, counts = decay * self.costs + cost, decay * self.episodes + episodes
        recent, slow = jnp.where(counts > 0, costs / jnp.maximum(counts, 1e-30), limit)
        scale = jnp.maximum(jnp.maximum(abs(slow), abs(limit)) + abs(limit), 1e-30)
        error, rise = ((recent - limit) / scale).clip(-2, 2), ((recent - slow) / scale).clip(0, 2)
        integral = (self.integral + gains[1] * elapsed * error).clip(*LOG_RANGE)
        log_value = (gains[0] * error + integral + gains[2] * rise).clip(*LOG_RANGE)
        return Multiplier(costs, counts, integral, log_value)
