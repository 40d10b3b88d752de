"""The protocol for a multi-agent game written in JAX."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import Any

import gymnasium as gym
from jax import Array

ByAgent = dict[Any, Any]


class JaxGame(ABC):
    """A multi-agent environment, as pure functions of a key and a state.

    The methods mirror PettingZoo's parallel ones, with the state in front. Every dict has all the
    agents, and what it holds for one that ended at an earlier step is not read. The episode is over
    once all have ended. A mask comes under "action_mask", in an agent's observation or info. For a
    central critic, add `state_space` and a method `global_state(state)`.
    """

    possible_agents: Sequence[str]

    @abstractmethod
    def observation_space(self, agent: str) -> gym.Space[Any]:
        """An agent's observation space."""

    @abstractmethod
    def action_space(self, agent: str) -> gym.Space[Any]:
        """An agent's action space."""

    @abstractmethod
    def reset(self, key: Array) -> tuple[Any, ByAgent, ByAgent]:
        """Start an episode: state, observations, infos."""

    @abstractmethod
    def step(
        self, key: Array, state: Any, actions: ByAgent
    ) -> tuple[Any, ByAgent, ByAgent, ByAgent, ByAgent, ByAgent]:
        """Take a step: state, observations, rewards, terminations, truncations, infos."""

    def to_act(self, state: Any) -> ByAgent:
        """Whose actions the next step reads. Override it for turns, or for agents who join late."""
        return dict.fromkeys(self.possible_agents, True)
