"""The protocol for a multi-agent game written in JAX, and pgx's games in that form."""

import warnings
from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import Any

import gymnasium as gym
import jax.numpy as jnp
import numpy as np
from jax import Array

from upslope.core.errors import UpslopeError, unknown_name

PGX = "pgx/"

ByAgent = dict[Any, Any]


class JaxGame(ABC):
    """A multi-agent environment, as pure functions of a key and a state.

    The methods mirror PettingZoo's parallel ones, with the state in front. Every dict has all the
    agents, and what it holds for one that has ended is not read. The episode is over once all have
    ended. A mask comes under "action_mask", in an agent's observation or info. For a central
    critic, add `state_space` and a method `global_state(state)`.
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


class Pgx(JaxGame):
    """pgx draws who moves first. Players are numbered from that one, so that seats are fixed."""

    def __init__(self, env: Any) -> None:
        self._env, self._count = env, env.num_players
        self.possible_agents = [f"player_{i}" for i in range(self._count)]
        self._spaces = (
            gym.spaces.Box(-np.inf, np.inf, env.observation_shape),
            gym.spaces.Discrete(env.num_actions),
        )

    def observation_space(self, agent: str) -> gym.Space[Any]:
        return self._spaces[0]

    def action_space(self, agent: str) -> gym.Space[Any]:
        return self._spaces[1]

    def reset(self, key: Array) -> tuple[Any, ByAgent, ByAgent]:
        board = self._env.init(key)
        state = board, (board.current_player + jnp.arange(self._count)) % self._count
        return state, *self._shown(*state)

    def step(
        self, key: Array, state: Any, actions: ByAgent
    ) -> tuple[Any, ByAgent, ByAgent, ByAgent, ByAgent, ByAgent]:
        board, ids = state
        moves = jnp.stack([actions[agent] for agent in self.possible_agents])
        board = self._env.step(board, moves[jnp.argmax(ids == board.current_player)], key)
        observations, infos = self._shown(board, ids)
        rewards = dict(zip(self.possible_agents, board.rewards[ids], strict=True))
        ends = [dict.fromkeys(self.possible_agents, x) for x in (board.terminated, board.truncated)]
        return (board, ids), observations, rewards, ends[0], ends[1], infos

    def to_act(self, state: Any) -> ByAgent:
        board, ids = state
        return dict(zip(self.possible_agents, ids == board.current_player, strict=True))

    def _shown(self, board: Any, ids: Array) -> tuple[ByAgent, ByAgent]:
        with warnings.catch_warnings(action="ignore", category=DeprecationWarning):
            views = [self._env.observe(board, player) for player in ids]
        infos = {agent: {"action_mask": board.legal_action_mask} for agent in self.possible_agents}
        return dict(zip(self.possible_agents, views, strict=True)), infos


def is_pgx(env: Any) -> bool:
    return not isinstance(env, type) and any(x.__module__ == "pgx.core" for x in type(env).__mro__)


def make_pgx(name: str) -> Pgx:
    """The game of a name such as "pgx/connect_four"."""
    try:
        import pgx
    except ImportError:
        raise UpslopeError(f"{name} needs pgx. Install it: pip install pgx") from None
    if (game := name.removeprefix(PGX)) not in pgx.available_envs():
        raise unknown_name("pgx game", game, pgx.available_envs())
    return Pgx(pgx.make(game))
