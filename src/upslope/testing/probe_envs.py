"""Small environments with known answers, for discrete, Box or mixed actions."""

from typing import Any

import gymnasium as gym
import jax
import jax.numpy as jnp
import numpy as np
from gymnasium.spaces import Box, Dict, Discrete

from upslope.data.dataset import Dataset
from upslope.envs.jax_env import JaxEnv
from upslope.inference.collect import collect

CUE_ACTIONS = Discrete(2), Box(-1, 1, (1,))
CORRIDOR_ACTIONS = (
    Dict(move=Discrete(3, start=-1), push=Box(0, 4, (2,))),
    Dict(move=Discrete(3, start=-1), push=Discrete(2)),
    Dict(move=Box(-1, 1, ()), push=Box(0, 4, (2,))),
)


class Cue(JaxEnv):
    """One step, which pays 1 for the choice that `obs[0]` names, or in a Box for 3/4 of it.

    A Box action at the bound, where a tanh actor may saturate, still earns 0.94.

    If `obs[1]` is 0 the step terminates. If it is 1 the step is truncated, and another such would
    have followed, so with a discount of 0.5 the state is worth twice as much.
    """

    observation_space = Box(-1, 1, (2,))

    def __init__(self, action_space: gym.Space[Any], info_keys: tuple[str, ...] = ()) -> None:
        self.action_space, self._info = action_space, dict.fromkeys(info_keys, 0.0)

    def reset(self, key: Any) -> Any:
        cue, goes_on = jax.random.bernoulli(key, shape=(2,))
        obs = jnp.array([2.0 * cue - 1, goes_on], jnp.float32)
        return obs, obs, self._info

    def step(self, key: Any, state: Any, action: Any) -> Any:
        reward = action == (state[0] > 0)
        if isinstance(self.action_space, Box):
            reward = 1 - (action[0] / 0.75 - state[0]) ** 2 / 2
        obs = state.at[0].set(self.reset(key)[0][0])
        return obs, obs, reward, state[1] == 0, state[1] == 1, self._info

    def log(self) -> Dataset:
        """The episodes of an expert who errs in one choice of five, or by some noise."""
        generator = np.random.default_rng(0)

        def act(obs: Any) -> Any:
            if isinstance(self.action_space, Box):
                return np.clip(0.75 * obs[:1] + generator.normal(0, 0.1), -1, 1)
            return int((obs[0] > 0) ^ (generator.random() < 0.2))

        return collect(act, self, episodes=1_024, info=list(self._info))


class Corridor(gym.Env[Any, Any]):
    """A nested observation, a mask at the wall, and both kinds of episode end."""

    observation_space = Dict(place=Box(0, 3, (1,)), time=Discrete(8, start=1))

    def __init__(self, action_space: Dict, info_keys: tuple[str, ...] = ()) -> None:
        self.action_space, self._is_masked = (
            action_space,
            isinstance(action_space["move"], Discrete),
        )
        self._info = dict.fromkeys(info_keys, 0.0)

    def reset(self, *, seed: int | None = None, options: Any = None) -> Any:
        super().reset(seed=seed)
        self._place, self._time = 0, 0
        return self._observe()

    def step(self, action: Any) -> Any:
        move = int(np.round(action["move"]))
        if not self.action_space.contains(action):
            raise ValueError(f"The agent chose {action}, which is outside its action space.")
        if self._is_masked and self._place + move < 0:
            raise ValueError("The agent chose an action that the mask ruled out.")
        self._place, self._time = max(0, self._place + move), self._time + 1
        obs, info = self._observe()
        return obs, self._place - 1.0, self._place == 3, self._time == 7, info

    def log(self) -> Dataset:
        """The episodes of a random walk."""
        self.action_space.seed(0)

        def act(obs: Any) -> Any:
            action = self.action_space.sample()
            return action | {"move": abs(action["move"])} if obs["place"][0] == 0 else action

        return collect(act, self, episodes=20, info=list(self._info))

    def _observe(self) -> Any:
        obs = {"place": np.array([self._place], np.float32), "time": self._time + 1}
        mask = {"move": [self._place > 0, True, True], "push": None}
        return obs, self._info | ({"action_mask": mask} if self._is_masked else {})
