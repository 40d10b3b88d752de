"""One machine and a queue of jobs. The action picks the next job, and lateness costs."""

import gymnasium as gym
import numpy as np
from gymnasium import spaces

SLOTS = 20


class Jobs(gym.Env):
    """A row holds a job's duration, weight and slack, and the work left in the whole queue."""

    observation_space = spaces.Dict(
        jobs=spaces.Box(-20, 20, (SLOTS, 4)), action_mask=spaces.MultiBinary(SLOTS)
    )
    action_space = spaces.Discrete(SLOTS)

    def __init__(self, jobs=(5, 10)):
        self.jobs = jobs

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        count = self.np_random.integers(self.jobs[0], self.jobs[1] + 1)
        self.duration, self.weight = self.np_random.uniform(0.1, 1, (2, SLOTS))
        self.due = self.np_random.uniform(0.1, 0.7, SLOTS) * self.duration[:count].sum()
        self.open, self.now = np.arange(SLOTS) < count, 0.0
        return self._observe(), {}

    def step(self, action):
        before, self.now = self.now, self.now + self.duration[action]
        late = np.maximum(self.now - self.due, 0) - np.maximum(before - self.due, 0)
        reward = -float((self.weight * late)[self.open].sum())
        self.open[action] = False
        return self._observe(), reward, not self.open.any(), False, {}

    def _observe(self):
        left = np.full(SLOTS, self.duration[self.open].sum() / 5)
        slack = (self.due - self.now - self.duration) / 2
        rows = np.stack([self.duration, self.weight, slack, left], 1) * self.open[:, None]
        return {"jobs": rows.astype(np.float32), "action_mask": self.open.astype(np.int8)}


def dispatching_rule(obs):
    """Apparent tardiness cost (Vepsalainen and Morton 1987)."""
    duration, weight, slack, _ = obs["jobs"].T
    index = weight / np.maximum(duration, 1e-6) * np.exp(-2 * np.maximum(slack, 0) / 0.825)
    return int(np.argmax(np.where(obs["action_mask"], index, -1)))
