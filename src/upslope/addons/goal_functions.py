"""An environment's `compute_reward` and `compute_terminated`, for use in compiled code."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from upslope.core.errors import UpslopeError
from upslope.core.leaf import Leaf


@dataclass(frozen=True)
class GoalFunctions:
    """Functions of `(achieved_goal, desired_goal, info)`, which are given an empty `info`."""

    reward: Callable[..., Any]
    terminated: Callable[..., Any] | None = None
    is_traced: bool = False
    """Whether they are written in JAX, for one pair of goals. Otherwise Python is called back."""
    takes_batches: bool = True
    """Whether a Python `reward` takes batches. `terminated` is always called row by row."""

    def __call__(self, leaf: Leaf, achieved: Array, desired: Array) -> tuple[Array, Array]:
        """Rewards and terminations [...] for stored goals [..., *leaf.shape]."""
        lead = achieved.shape[: achieved.ndim - len(leaf.shape)]
        if self.is_traced:
            rows = (leaf.shifted(x.reshape(-1, *leaf.shape), 1) for x in (achieved, desired))
            reward, terminated = jax.vmap(self._traced)(*rows)
            return reward.reshape(lead), terminated.reshape(lead)
        shapes = jax.ShapeDtypeStruct(lead, np.float32), jax.ShapeDtypeStruct(lead, bool)
        results: tuple[Array, Array] = jax.pure_callback(
            lambda *goals: self.on_host(leaf, *goals),
            shapes,
            achieved,
            desired,
            vmap_method="broadcast_all",
        )
        return results

    def on_host(self, leaf: Leaf, achieved: Any, desired: Any) -> tuple[Any, Any]:
        """Rewards and terminations from a Python environment's functions, in NumPy."""
        lead = achieved.shape[: achieved.ndim - len(leaf.shape)]
        goals = [
            leaf.shifted(np.asarray(x), 1).reshape(-1, *leaf.shape).astype(leaf.dtype)
            for x in (achieved, desired)
        ]
        infos = np.full(count := len(goals[0]), {})
        reward = np.asarray(
            self.reward(*goals, infos) if self.takes_batches else [*map(self.reward, *goals, infos)]
        )
        if reward.size != count:
            raise UpslopeError(f"it gave {reward.size} rewards for {count} pairs of goals.")
        ends = [*map(self.terminated, *goals, infos)] if self.terminated else np.zeros(count)
        return reward.astype(np.float32).reshape(lead), np.asarray(ends, bool).reshape(lead)

    def _traced(self, achieved: Array, desired: Array) -> tuple[Array, Array]:
        ends = self.terminated(achieved, desired, {}) if self.terminated else False
        return jnp.asarray(self.reward(achieved, desired, {}), jnp.float32), jnp.asarray(ends, bool)
