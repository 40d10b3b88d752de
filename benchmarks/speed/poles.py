"""A PettingZoo game that costs little to step, so that a library's own speed shows."""

from typing import Any

import gymnasium as gym
from pettingzoo import ParallelEnv


class Poles(ParallelEnv):
    """Three agents have a CartPole each, until the first pole falls."""

    def __init__(self) -> None:
        self.poles = {f"pole_{i}": gym.make("CartPole-v1") for i in range(3)}
        self.possible_agents, self.metadata = list(self.poles), {}

    def observation_space(self, agent: str) -> Any:
        return self.poles[agent].observation_space

    def action_space(self, agent: str) -> Any:
        return self.poles[agent].action_space

    def reset(self, seed: int | None = None, options: Any = None) -> Any:
        self.agents = list(self.poles)
        seeds = [None if seed is None else 3 * seed + i for i in range(3)]
        starts = {x: self.poles[x].reset(seed=y) for x, y in zip(self.agents, seeds, strict=True)}
        return tuple({x: y[i] for x, y in starts.items()} for i in range(2))

    def step(self, actions: Any) -> Any:
        results = {agent: self.poles[agent].step(action) for agent, action in actions.items()}
        obs, rewards, *ends, infos = ({x: y[i] for x, y in results.items()} for i in range(5))
        terminated, truncated = (any(flags.values()) for flags in ends)
        self.agents = [] if terminated or truncated else self.agents
        return obs, rewards, dict.fromkeys(obs, terminated), dict.fromkeys(obs, truncated), infos
