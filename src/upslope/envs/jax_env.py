"""The protocol for an environment written in JAX."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import Any

import gymnasium as gym
from jax import Array


class JaxEnv(ABC):
    """A single environment, as two pure functions of a key and a state.

    The methods mirror Gymnasium's, with the state in front. The library batches, compiles and
    resets them. A mask may come in `info["action_mask"]`, under the observation's "action_mask"
    key, or from a method `action_masks(state)`.
    """

    observation_space: gym.Space[Any]
    action_space: gym.Space[Any]
    critic_only: Sequence[str] = ()
    """Keys of the observation that exist only in simulation. They join the agent's own."""

    @abstractmethod
    def reset(self, key: Array) -> tuple[Any, Any, dict[str, Any]]:
        """Start an episode: state, observation, info."""

    def restart(self, key: Array, state: Any) -> tuple[Any, Any, dict[str, Any]]:
        """Start the episode after the one that ended in `state`. Override it to keep something."""
        return self.reset(key)

    @abstractmethod
    def step(
        self, key: Array, state: Any, action: Any
    ) -> tuple[Any, Any, Any, Any, Any, dict[str, Any]]:
        """Take a step: state, observation, reward, terminated, truncated, info."""
