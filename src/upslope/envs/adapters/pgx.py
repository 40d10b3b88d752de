"""pgx's board games as `JaxGame`s."""

import warnings
from typing import Any

import gymnasium as gym
import jax.numpy as jnp
import numpy as np
from jax import Array

from upslope.core.errors import unknown_name
from upslope.envs.adapters.packages import derives_from, imported
from upslope.envs.games.jax_game import ByAgent, JaxGame


def accepts(env: Any) -> bool:
    return derives_from(env, "pgx", "Env")


def make(name: str) -> Any:
    pgx = imported("pgx", "pgx")
    if name not in pgx.available_envs():
        raise unknown_name("pgx game", name, pgx.available_envs())
    return pgx.make(name)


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
        return state, *self._observe(*state)

    def step(
        self, key: Array, state: Any, actions: ByAgent
    ) -> tuple[Any, ByAgent, ByAgent, ByAgent, ByAgent, ByAgent]:
        board, ids = state
        moves = jnp.stack([actions[agent] for agent in self.possible_agents])
        board = self._env.step(board, moves[jnp.argmax(ids == board.current_player)], key)
        observations, infos = self._observe(board, ids)
        rewards = dict(zip(self.possible_agents, board.rewards[ids], strict=True))
        ends = [dict.fromkeys(self.possible_agents, x) for x in (board.terminated, board.truncated)]
        return (board, ids), observations, rewards, ends[0], ends[1], infos

    def to_act(self, state: Any) -> ByAgent:
        board, ids = state
        return dict(zip(self.possible_agents, ids == board.current_player, strict=True))

    def _observe(self, board: Any, ids: Array) -> tuple[ByAgent, ByAgent]:
        with warnings.catch_warnings(action="ignore", category=DeprecationWarning):
            views = [self._env.observe(board, player) for player in ids]
        infos = {agent: {"action_mask": board.legal_action_mask} for agent in self.possible_agents}
        return dict(zip(self.possible_agents, views, strict=True)), infos
