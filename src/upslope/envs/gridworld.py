"""Gridworlds from text maps. Importing this module registers FourRooms-v0 with Gymnasium."""

from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from upslope.envs.grid import FOUR_ROOMS, Grid
from upslope.envs.grid_task import GridTask, GymGridWorld, Walker
from upslope.envs.jax_env import JaxEnv

__all__ = ["FOUR_ROOMS", "Grid", "GridWorld", "GymGridWorld"]


class GridWorld(GridTask, JaxEnv):
    """The compiled gridworld."""

    @property
    def has_history(self) -> bool:
        """Only goals that move make an episode depend on the one before."""
        return len(self._goals) > 1

    def reset(self, key: Array) -> tuple[Walker, Array, dict[str, Any]]:
        return self.restart(key, Walker(0, 0, 0, 0))

    def restart(self, key: Array, state: Walker) -> tuple[Walker, Array, dict[str, Any]]:
        """Start a later episode, for which the goal may have moved."""
        walker = self._begin(state, jax.random.uniform(key), jnp)
        return walker, self._observe(walker, jnp), {}

    def step(self, key: Array, state: Walker, action: Array) -> Any:
        return self._move(state, action, jax.random.uniform(key), jnp)
