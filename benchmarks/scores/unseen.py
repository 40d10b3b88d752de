"""Environments that had no part in choosing the defaults, and both libraries' defaults on them."""

import time
from collections.abc import Callable
from functools import partial
from typing import Any

import gymnasium as gym
import numpy as np
from gymnasium import spaces
from gymnasium.wrappers import FlattenObservation

from benchmarks.harness.timing import baselines
from benchmarks.tasks import Step

STEPS = {"ppo": 49_152, "dqn": 50_000, "sac": 10_000}
"""PPO's are whole iterations in both libraries."""
EPISODES = 100


class Seats(gym.Env[Any, Any]):
    """Price 150 seats over the 30 days before a flight. Late buyers will pay more."""

    def __init__(self) -> None:
        self.observation_space = spaces.Box(0, 150, (2,))
        self.action_space = spaces.Discrete(8)

    def reset(self, *, seed: int | None = None, options: Any = None) -> tuple[Any, dict[str, Any]]:
        """Start with an empty plane."""
        del options
        super().reset(seed=seed)
        self.left = np.array([150, 30], np.float32)
        return self.left, {}

    def step(self, action: Any) -> Step:
        """Ask for a fare from 60 to 480."""
        fare, (seats, days) = 60 * (1 + int(action)), self.left
        sold = min(seats, self.np_random.poisson(20 * np.exp(-fare / (320 - 8 * days))))
        self.left = np.array([seats - sold, days - 1], np.float32)
        return self.left, float(fare * sold), not self.left.all(), False, {}


class Reservoir(gym.Env[Any, Any]):
    """Sell a dam's water as power for three days, at a price that follows the hour."""

    def __init__(self) -> None:
        self.observation_space = spaces.Box(0, np.inf, (3,))
        self.action_space = spaces.Box(0, 90_000, (1,))

    def reset(self, *, seed: int | None = None, options: Any = None) -> tuple[Any, dict[str, Any]]:
        """Start at midnight, about half full."""
        del options
        super().reset(seed=seed)
        self.cubic_metres, self.hour = self.np_random.uniform(200_000, 400_000), 0
        return self._observe(), {}

    def step(self, action: Any) -> Step:
        """Release water. A fuller dam gives more power for it, and a full one spills."""
        released = min(float(action[0]), self.cubic_metres)
        income = released * self.price * (0.5 + self.cubic_metres / 600_000) / 4_000
        inflow = self.np_random.gamma(4, 5_000)
        self.cubic_metres = min(self.cubic_metres - released + inflow, 600_000)
        self.hour += 1
        return self._observe(), income, False, self.hour == 72, {}

    def _observe(self) -> Any:
        self.price = max(0, 90 - 60 * np.cos(self.hour * np.pi / 12) + self.np_random.normal(0, 8))
        return np.array([self.cubic_metres, self.hour % 24, self.price], np.float32)


def minigrid(name: str) -> gym.Env[Any, Any]:
    """The agent's view of the grid, without the mission's text."""
    from minigrid.wrappers import ImgObsWrapper

    return ImgObsWrapper(gym.make(f"MiniGrid-{name}-v0"))


FOR_SAC: dict[str, Callable[[], gym.Env[Any, Any]]] = {
    "POPGym PositionOnlyPendulum": lambda: gym.make("popgym:popgym-PositionOnlyPendulumEasy-v0"),
    "InvertedDoublePendulum": lambda: gym.make("InvertedDoublePendulum-v5"),
    "Pusher": lambda: gym.make("Pusher-v5"),
    "Swimmer": lambda: gym.make("Swimmer-v5"),
    "Walker2d": lambda: gym.make("Walker2d-v5"),
    "Ant": lambda: gym.make("Ant-v5"),
    "BipedalWalker": lambda: gym.make("BipedalWalker-v3"),
}
"""Few of the other tasks have continuous actions."""
TASKS: dict[str, Callable[[], gym.Env[Any, Any]]] = {
    "FrozenLake": lambda: gym.make("FrozenLake-v1"),
    "Blackjack": lambda: gym.make("Blackjack-v1"),
    "Taxi": lambda: gym.make("Taxi-v4"),
    "MiniGrid Empty-Random-6x6": lambda: minigrid("Empty-Random-6x6"),
    "MiniGrid LavaGapS5": lambda: minigrid("LavaGapS5"),
    "POPGym HigherLower": lambda: gym.make("popgym:popgym-HigherLowerEasy-v0"),
    "POPGym PositionOnlyCartPole": lambda: gym.make("popgym:popgym-PositionOnlyCartPoleEasy-v0"),
    "Seats": Seats,
    "Reservoir": Reservoir,
    "InvertedPendulum": lambda: gym.make("InvertedPendulum-v5"),
    "Reacher": lambda: gym.make("Reacher-v5"),
    **FOR_SAC,
}


def agents_for(task: str) -> list[str]:
    """Those that are compared on it."""
    if task in FOR_SAC:
        return ["sac"]
    return ["ppo", "dqn" if isinstance(TASKS[task]().action_space, spaces.Discrete) else "sac"]


def mean_return(env: gym.Env[Any, Any], act: Callable[[Any, dict[str, Any]], Any]) -> float:
    """Every policy plays the same episodes. `act` takes the observation and the info."""
    total = 0.0
    for episode in range(EPISODES):
        (obs, info), is_over = env.reset(seed=10_000 + episode), False
        while not is_over:
            action = np.asarray(act(obs, info))
            obs, reward, *ends, info = env.step(action if action.ndim else action.item())
            total, is_over = total + float(reward), any(ends)
    return total / EPISODES


def trained(agent: str, task: str, library: str, seed: int) -> dict[str, float]:
    """The greedy return, and the seconds that it took to import and train.

    Against SB3's DQN and SAC, upslope runs "auto".
    """
    started = time.perf_counter()
    env = TASKS[task]()
    if library == "upslope":
        import upslope as up

        settings = up.PPO() if agent == "ppo" else "auto"
        policy = up.train(
            settings, TASKS[task], steps=STEPS[agent], seed=seed, progress=False
        ).policy
    else:
        env = FlattenObservation(env)  # It refuses tuples, and would divide a grid's codes by 255.
        kind = getattr(baselines(library), agent.upper())
        policy = kind("MlpPolicy", env, seed=seed, device="cpu").learn(STEPS[agent])
    seconds = time.perf_counter() - started

    def act(obs: Any, info: dict[str, Any]) -> Any:
        """By default upslope trains under an environment's masks, so it must play under them."""
        masks = {"action_masks": info.get("action_mask")} if library == "upslope" else {}
        return policy.predict(obs, deterministic=True, **masks)[0]

    return {"value": mean_return(env, act), "seconds": seconds}


JOBS = {f"{agent} on {task}": partial(trained, agent, task) for agent in STEPS for task in TASKS}
