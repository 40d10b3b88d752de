"""Two tasks in the units that a business would use, and the contenders on them."""

from functools import partial
from typing import Any

import gymnasium as gym
import numpy as np
from gymnasium import spaces
from gymnasium.wrappers import RescaleAction, TransformObservation, TransformReward
from timing import baselines

STEPS = 200_000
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


def upslope_raw_units(task: str, library: str, seed: int) -> dict[str, float]:
    """The defaults on the bare task, or the control with both kinds of scaling off."""
    import upslope as up

    scaled = library == "upslope"
    agent = up.PPO(normalize_observations=scaled, scale_rewards=scaled)
    run = up.train(agent, TASKS[task], steps=STEPS, seed=seed, progress=False)
    return {"value": up.evaluate(run.policy, TASKS[task], episodes=200).mean}


def expert_raw_units(task: str, seed: int) -> dict[str, float]:
    """Stable-Baselines3 on the hand-rescaled task, under `VecNormalize`."""
    from stable_baselines3.common.env_util import make_vec_env
    from stable_baselines3.common.evaluation import evaluate_policy
    from stable_baselines3.common.vec_env import VecNormalize

    env = VecNormalize(make_vec_env(lambda: rescaled(TASKS[task]), 8, seed=seed))
    model = baselines("sb3-1").PPO("MlpPolicy", env, n_steps=256, seed=seed, device="cpu")
    model.learn(STEPS)
    env.training = False
    return {"value": float(evaluate_policy(model, env, 200)[0]) * TASKS[task].typical_reward}


def trained(task: str, library: str, seed: int) -> dict[str, float]:
    """A contender's return on a task."""
    is_ours = library.startswith("upslope")
    return upslope_raw_units(task, library, seed) if is_ours else expert_raw_units(task, seed)


JOBS = {task: partial(trained, task) for task in TASKS}
