"""gymnax 1.x environments as `JaxEnv`s. gymnax is not a dependency and is imported only by name."""

import importlib
from typing import Any

import gymnasium as gym
import numpy as np
from jax import Array

from upslope.core.errors import UpslopeError
from upslope.envs.jax_env import JaxEnv

PREFIX = "gymnax/"
_INSTALL = "Install it with: pip install 'gymnax>=1'"
_OWN_INFO = ("final_observation", "terminated", "truncated", "discount")


def is_gymnax(env: Any) -> bool:
    """Whether this is a gymnax environment, or the (environment, params) pair of `gymnax.make`."""
    env = env[0] if isinstance(env, tuple) and len(env) == 2 else env
    return not isinstance(env, type) and hasattr(env, "default_params") and hasattr(env, "step_env")


def make_gymnax(name: str, **kwargs: Any) -> Any:
    """The pair that `gymnax.make` gives for "gymnax/Name"."""
    try:
        gymnax = importlib.import_module("gymnax")
    except ImportError:
        raise UpslopeError(f"{name} needs the gymnax package. {_INSTALL}") from None
    return gymnax.make(name.removeprefix(PREFIX), **kwargs)


class Gymnax(JaxEnv):
    """Goes through the public `step`, so that gymnax's wrappers apply."""

    def __init__(self, env: Any) -> None:
        self._env, self._params = env if isinstance(env, tuple) else (env, env.default_params)
        if not hasattr(self._env, "is_truncated"):
            raise UpslopeError(
                f"gymnax before 1.0 cannot tell a time limit from a true ending. {_INSTALL}"
            )
        self.observation_space = _as_gymnasium(self._env.observation_space(self._params))
        self.action_space = _as_gymnasium(self._env.action_space(self._params))

    def reset(self, key: Array) -> tuple[Any, Any, dict[str, Any]]:
        """Start an episode."""
        obs, state = self._env.reset(key, self._params)
        return state, obs, {}

    def step(
        self, key: Array, state: Any, action: Any
    ) -> tuple[Any, Any, Any, Any, Any, dict[str, Any]]:
        """Take a step, showing the true successor where gymnax shows its own reset."""
        _, state, reward, terminated, truncated, info = self._env.step(
            key, state, action, self._params
        )
        rest = {name: value for name, value in info.items() if name not in _OWN_INFO}
        return state, info["final_observation"], reward, terminated, truncated, rest


def _as_gymnasium(space: Any) -> Any:
    parts = getattr(space, "spaces", None)
    if isinstance(parts, dict):
        return gym.spaces.Dict({key: _as_gymnasium(part) for key, part in parts.items()})
    if parts is not None:
        return gym.spaces.Tuple([_as_gymnasium(part) for part in parts])
    if hasattr(space, "n"):
        return gym.spaces.Discrete(int(space.n))
    if hasattr(space, "low"):
        shape = tuple(map(int, np.atleast_1d(space.shape)))
        dtype = np.dtype(space.dtype)
        low, high = (np.broadcast_to(b, shape).astype(dtype) for b in (space.low, space.high))
        return gym.spaces.Box(low, high, shape, dtype.type)
    return space
