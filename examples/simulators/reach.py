"""Two tasks with goals, in Gymnasium-Robotics' interface: a two-link arm, and a row of bits."""

import gymnasium as gym
import numpy as np
from gymnasium import spaces


def _tip(angles):
    directions = np.cumsum(angles)
    return 0.5 * np.array([np.cos(directions).sum(), np.sin(directions).sum()], np.float32)


class Reach(gym.Env):
    """The reward is 0 within 6 cm of the goal, and -1 elsewhere.

    `difficulty`, from 0 to 1, is how far off goals lie. `privileged` shows the motors' gains.
    """

    action_space = spaces.Box(-1, 1, (2,))

    def __init__(self, difficulty=1.0, privileged=False):
        self.difficulty = difficulty
        sizes = {"observation": 4, "achieved_goal": 2, "desired_goal": 2}
        sizes |= {"gains": 2} if privileged else {}
        self.observation_space = spaces.Dict({x: spaces.Box(-2, 2, (n,)) for x, n in sizes.items()})

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.angles, self.time = self.np_random.normal([0, 1.5], 0.1), 0
        offset = self.difficulty * self.np_random.uniform(-1, 1, 2) * [2.0, 1.2]
        self.goal, self.gains = _tip(self.angles + offset), self.np_random.uniform(0.6, 1.4, 2)
        return self._observe(), {}

    def step(self, action):
        self.angles = self.angles + 0.15 * self.gains * np.clip(action, -1, 1)
        self.angles[1], self.time = np.clip(self.angles[1], 0.1, 3.0), self.time + 1
        reward = float(self.compute_reward(_tip(self.angles), self.goal, {}))
        info = {"is_success": reward == 0, "difficulty": self.difficulty}
        return self._observe(), reward, False, self.time == 40, info

    def compute_reward(self, achieved_goal, desired_goal, _info):
        return -np.float32(np.linalg.norm(achieved_goal - desired_goal, axis=-1) > 0.06)

    def _observe(self):
        parts = {
            "observation": np.concatenate([np.cos(self.angles), np.sin(self.angles)]),
            "achieved_goal": _tip(self.angles),
            "desired_goal": self.goal,
            "gains": self.gains,
        }
        return {name: np.array(parts[name], np.float32) for name in self.observation_space}


def inverse_kinematics(obs):
    """A proportional step towards the angles that put the tip on the goal."""
    angles, (x, y) = np.arctan2(obs["observation"][2:], obs["observation"][:2]), obs["desired_goal"]
    elbow = np.arccos(np.clip(2 * (x * x + y * y) - 1, -1, 1))
    gap = np.array([np.arctan2(y, x) - elbow / 2, elbow]) - angles
    return np.clip(((gap + np.pi) % (2 * np.pi) - np.pi) / 0.2, -1, 1)


class BitFlipping(gym.Env):
    """Flip one bit a step to match a target, in as many steps as there are bits."""

    def __init__(self, bits=15):
        goal = spaces.MultiBinary(bits)
        self.observation_space = spaces.Dict(achieved_goal=goal, desired_goal=goal)
        self.action_space = spaces.Discrete(bits)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.state, self.goal = self.np_random.integers(2, size=(2, self.action_space.n), dtype="b")
        self.time = 0
        return self._observe(), {}

    def step(self, action):
        self.state[action] ^= 1
        self.time += 1
        reward = float(self.compute_reward(self.state, self.goal, {}))
        is_late = self.time == len(self.state)
        return self._observe(), reward, reward == 0, is_late, {"is_success": reward == 0}

    def compute_reward(self, achieved_goal, desired_goal, _info):
        return -np.float32((achieved_goal != desired_goal).any(axis=-1))

    def _observe(self):
        return {"achieved_goal": self.state.copy(), "desired_goal": self.goal.copy()}
