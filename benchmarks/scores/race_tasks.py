"""The tasks on which the defaults of SAC and DQN are chosen. No reported score uses them."""

import tempfile
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import gymnasium as gym
import numpy as np
from gymnasium import spaces

from benchmarks.tasks import Step

_ROBOT = """<mujoco>
  <option timestep="0.004" integrator="implicitfast"/>
  <default>
    <joint axis="0 -1 0" armature="{armature}" damping="{damping}" stiffness="{stiffness}"/>
    <geom type="capsule" conaffinity="0" friction="1.2"/>
    <motor gear="{gear}" ctrlrange="-1 1"/>
  </default>
  <worldbody>
    <geom type="plane" size="50 5 1" conaffinity="1"/>
    <body pos="0 0 {height}">
      <joint type="slide" axis="1 0 0" armature="0" damping="0" stiffness="0"/>
      <joint type="slide" axis="0 0 1" armature="0" damping="0" stiffness="0" ref="{height}"/>
      <joint axis="0 1 0" armature="0" damping="0" stiffness="0"/>
      <geom fromto="{torso}" size="0.06"/>
      {legs}
    </body>
  </worldbody>
  <actuator>{motors}</actuator>
</mujoco>"""

_LEG = """<body pos="{hip}">
  <joint name="hip{i}" range="{hip_range}"/><geom fromto="0 0 0 0 0 -{bone}" size="0.05"/>
  <body pos="0 0 -{bone}">
    <joint name="knee{i}" range="{knee_range}"/><geom fromto="0 0 0 0 0 -{bone}" size="0.04"/>
    <body pos="0 0 -{bone}">
      <joint name="ankle{i}" range="-40 40"/><geom fromto="{foot}" size="0.05"/>
    </body>
  </body>
</body>"""

_UPRIGHT = {"torso": "0 0 -0.2 0 0 0.2", "height": 1.07, "bone": 0.4, "stiffness": 0}
_UPRIGHT |= {"hip_range": "-100 20", "knee_range": "-130 0"}
_MONOPOD = _UPRIGHT | {"foot": "-0.12 0 0 0.22 0 0", "armature": 0.7, "damping": 1, "gear": 150}
_BIPED = _UPRIGHT | {"foot": "-0.04 0 0 0.18 0 0", "armature": 0.03, "damping": 0.2, "gear": 70}
_DOG = {"torso": "-0.45 0 0 0.45 0 0", "height": 0.6, "bone": 0.25, "foot": "0 0 0 0.12 0 -0.04"}
_DOG |= {"hip_range": "-50 50", "knee_range": "-60 40"}
_DOG |= {"armature": 0.1, "damping": 4, "stiffness": 140, "gear": 80}


def robot(shape: dict[str, Any], hips: list[str], **task: Any) -> gym.Env[Any, Any]:
    """A planar robot with a leg at each hip, paid for its forward speed as Walker2d is."""
    legs = "".join(_LEG.format(i=i, hip=hip, **shape) for i, hip in enumerate(hips))
    joints = (f"{name}{i}" for i in range(len(hips)) for name in ("hip", "knee", "ankle"))
    motors = "".join(f'<motor joint="{joint}"/>' for joint in joints)
    with tempfile.TemporaryDirectory() as folder:
        (file := Path(folder, "robot.xml")).write_text(
            _ROBOT.format(legs=legs, motors=motors, **shape)
        )
        return gym.make("Walker2d-v5", xml_file=str(file), **task)


class SparseSwingUp(gym.Wrapper[Any, Any, Any, Any]):
    """Gymnasium's pendulum, which pays 1 for each step within 15 degrees of upright."""

    def __init__(self) -> None:
        super().__init__(gym.make("Pendulum-v1"))

    def step(self, action: Any) -> Step:
        obs, _, *rest = self.env.step(action)
        return obs, float(obs[0] > np.cos(np.radians(15))), *rest


class Battery(gym.Env[Any, Any]):
    """Trade 4,000 kWh of storage for two days, at up to 1,000 kW. The cells wear with power."""

    def __init__(self, levels: int | None = None) -> None:
        self.observation_space, self.levels = spaces.Box(0, np.inf, (3,)), levels
        self.action_space = spaces.Discrete(levels) if levels else spaces.Box(-1_000, 1_000, (1,))

    def reset(self, *, seed: int | None = None, options: Any = None) -> tuple[Any, dict[str, Any]]:
        del options
        super().reset(seed=seed)
        self.charge, self.hour, self.market = self.np_random.uniform(0, 4_000), 0, 0.0
        return self._observe(), {}

    def step(self, action: Any) -> Step:
        wanted = 2_000 * action / (self.levels - 1) - 1_000 if self.levels else action[0]
        bought = float(np.clip(wanted, -self.charge, 4_000 - self.charge))
        profit = -bought * self.price / 100 - abs(bought) / 10 - float(wanted) ** 2 / 5_000 - 900
        self.charge, self.hour = self.charge + bought, self.hour + 1
        self.market = 0.8 * self.market + self.np_random.normal(0, 15)
        return self._observe(), profit, False, self.hour == 48, {}

    def _observe(self) -> Any:
        self.price = max(0, 200 + 70 * np.sin(self.hour * np.pi / 6) + self.market)
        return np.array([self.charge, self.hour % 24, self.price], np.float32)


class Auction(gym.Env[Any, Any]):
    """Spread a budget over five second-price auctions for lots of known worth."""

    def __init__(self, levels: int | None = None) -> None:
        self.observation_space, self.levels = spaces.Box(0, 1_000, (3,)), levels
        self.action_space = spaces.Discrete(levels) if levels else spaces.Box(0, 400, (1,))

    def reset(self, *, seed: int | None = None, options: Any = None) -> tuple[Any, dict[str, Any]]:
        del options
        super().reset(seed=seed)
        self.budget, self.lots = 400.0, 5
        return self._observe(), {}

    def step(self, action: Any) -> Step:
        bid = min(400 * action / (self.levels - 1) if self.levels else action[0], self.budget)
        rival = self.np_random.gamma(4, 35)
        gain = (self.worth - rival) * (bid > rival)
        self.budget, self.lots = self.budget - rival * (bid > rival), self.lots - 1
        return self._observe(), float(gain), self.lots == 0, False, {}

    def _observe(self) -> Any:
        self.worth = self.np_random.uniform(0, 400)
        return np.array([self.budget, self.lots, self.worth], np.float32)


class Knapsack(gym.Env[Any, Any]):
    """Pack some of eight items. Those that are taken or no longer fit are masked."""

    def __init__(self) -> None:
        self.observation_space, self.action_space = spaces.Box(0, 100, (17,)), spaces.Discrete(8)

    def reset(self, *, seed: int | None = None, options: Any = None) -> tuple[Any, dict[str, Any]]:
        del options
        super().reset(seed=seed)
        self.weights, self.values = self.np_random.uniform(5, 45, (2, 8))
        self.room = 90.0
        return self._observe()

    def step(self, action: Any) -> Step:
        value, self.room = self.values[action], self.room - self.weights[action]
        self.weights[action], self.values[action] = 100, 0
        obs, info = self._observe()
        return obs, float(value), not info["action_mask"].any(), False, info

    def _observe(self) -> tuple[Any, dict[str, Any]]:
        obs = np.array([*self.weights, *self.values, self.room], np.float32)
        return obs, {"action_mask": self.weights <= self.room}


TASKS: dict[str, Callable[[], gym.Env[Any, Any]]] = {
    "Monopod": partial(
        robot,
        _MONOPOD,
        ["0 0 -0.2"],
        frame_skip=2,
        healthy_z_range=(0.6, 9),
        healthy_angle_range=(-0.25, 0.25),
    ),
    "Biped": partial(robot, _BIPED, ["0 0 -0.2"] * 2, frame_skip=2, healthy_z_range=(0.65, 2)),
    "Dog": partial(
        robot,
        _DOG,
        ["-0.45 0 0", "0.45 0 0"],
        frame_skip=10,
        healthy_reward=0,
        ctrl_cost_weight=0.1,
        terminate_when_unhealthy=False,
    ),
    "SparseSwingUp": SparseSwingUp,
    "Battery": Battery,
    "Auction": Auction,
    "Knapsack": Knapsack,
    "DiscreteBattery": partial(Battery, levels=9),
    "DiscreteAuction": partial(Auction, levels=9),
    "Acrobot": lambda: gym.make("Acrobot-v1"),
    "LunarLander": lambda: gym.make("LunarLander-v3"),
}
