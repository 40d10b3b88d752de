"""Two tasks in the units that a business would use."""

from typing import Any

import gymnasium as gym
import numpy as np
from gymnasium import spaces
from gymnasium.wrappers import RescaleAction, TransformObservation, TransformReward

Step = tuple[Any, float, bool, bool, dict[str, Any]]


class Warehouse(gym.Env[Any, Any]):
    """Order stock for a season of 52 weeks. Orders take a week; demand drifts around 400 units."""

    centre, spread, typical_reward = np.array([500, 400, 400]), np.array([300, 200, 100]), 5_000

    def __init__(self) -> None:
        self.observation_space = spaces.Box(0, np.inf, (3,))
        self.action_space = spaces.Box(0, 1_500, (1,))

    def reset(self, *, seed: int | None = None, options: Any = None) -> tuple[Any, dict[str, Any]]:
        """Start with some stock and nothing on its way."""
        del options
        super().reset(seed=seed)
        self.stock, self.arriving, self.trend, self.week = 600.0, 0.0, 400.0, 0
        return self._observe(), {}

    def step(self, action: Any) -> Step:
        """Sell at 25, buy at 15, and pay for storage and for customers turned away."""
        demand = self.np_random.poisson(self.trend)
        sold = min(self.stock, demand)
        order = float(action[0])
        profit = 25 * sold - 15 * order - 2 * (self.stock - sold) - 5 * (demand - sold) - 4_000
        self.stock, self.arriving = min(self.stock - sold + self.arriving, 4_000), order
        self.trend = max(50, 400 + 0.9 * (self.trend - 400) + self.np_random.normal(0, 45))
        self.week += 1
        return self._observe(), profit, False, self.week == 52, {}

    def _observe(self) -> Any:
        return np.array([self.stock, self.arriving, self.trend], np.float32)


class ColdStore(gym.Env[Any, Any]):
    """Hold a store near 253 kelvin for two days, with up to 800 kW bought at an hourly price."""

    centre, spread, typical_reward = np.array([253, 12, 150]), np.array([3, 7, 70]), 3_000

    def __init__(self) -> None:
        self.observation_space = spaces.Box(0, np.inf, (3,))
        self.action_space = spaces.Box(0, 800, (1,))

    def reset(self, *, seed: int | None = None, options: Any = None) -> tuple[Any, dict[str, Any]]:
        """Start at midnight."""
        del options
        super().reset(seed=seed)
        self.kelvin, self.hour = self.np_random.uniform(251, 255), 0
        return self._observe(), {}

    def step(self, action: Any) -> Step:
        """Pay for the power, and for goods that get too warm or too cold."""
        kilowatts = float(action[0])
        self.kelvin += 0.03 * (290 - self.kelvin) - kilowatts / 250 + self.np_random.normal(0, 0.1)
        cost = kilowatts * self.price / 20 + 1_500 * max(0, abs(self.kelvin - 253) - 3)
        self.hour += 1
        return self._observe(), -cost, False, self.hour == 48, {}

    def _observe(self) -> Any:
        self.price = 150 - 100 * np.cos(self.hour * np.pi / 12) + self.np_random.normal(0, 10)
        return np.array([self.kelvin, self.hour % 24, self.price], np.float32)


TASKS: dict[str, Any] = {"Warehouse": Warehouse, "ColdStore": ColdStore}


def rescaled(task: Any) -> gym.Env[Any, Any]:
    """The task as someone who knew its scales would wrap it: everything near 1."""
    env = TransformObservation(
        task(),
        lambda obs: ((obs - task.centre) / task.spread).astype(np.float32),
        spaces.Box(-np.inf, np.inf, (3,)),
    )
    env = RescaleAction(env, np.float32(-1), np.float32(1))
    return TransformReward(env, lambda reward: float(reward) / task.typical_reward)
