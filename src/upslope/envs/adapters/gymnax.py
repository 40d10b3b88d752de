"""gymnax 1.x environments as `JaxEnv`s."""

from typing import Any

import gymnasium as gym
import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from upslope.backend.jit import jit
from upslope.core.errors import UpslopeError
from upslope.envs.adapters.packages import imported
from upslope.envs.jax_env import JaxEnv

_INSTALL = "Install it with: pip install 'gymnax>=1'"
_CHECKED_STEPS = 1_000
_OWN_INFO = ("final_observation", "terminated", "truncated", "discount")


def accepts(env: Any) -> bool:
    """Whether this is a gymnax environment, or the (environment, params) pair of `gymnax.make`."""
    env = env[0] if isinstance(env, tuple) and len(env) == 2 else env
    return hasattr(env, "default_params") and hasattr(env, "step_env")


def make(name: str, **kwargs: Any) -> Any:
    return imported("gymnax", "'gymnax>=1'").make(name, **kwargs)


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
        is_plain = type(self._env).__module__.startswith("gymnax.environments.")
        if not (is_plain or jit(self._shows_successors)()):
            raise UpslopeError(
                f"{type(self._env).__name__} changes the observation of a step, but not "
                'info["final_observation"], which holds the true successor. Change both alike.'
            )

    def reset(self, key: Array) -> tuple[Any, Any, dict[str, Any]]:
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

    def _shows_successors(self) -> Array:
        """Whether, in random play, the two observations of a step agree unless it ends."""

        def step(state: Any, key: Array) -> tuple[Any, Array]:
            action = self._env.action_space(self._params).sample(jax.random.fold_in(key, 0))
            obs, state, _, *ends, info = self._env.step(key, state, action, self._params)
            ours, theirs = map(jax.tree.leaves, (obs, info["final_observation"]))
            if [*map(jnp.shape, ours)] != [*map(jnp.shape, theirs)]:
                return state, jnp.bool(False)
            same = [jnp.allclose(x, y, equal_nan=True) for x, y in zip(ours, theirs, strict=True)]
            return state, jnp.stack(same).all() | jnp.logical_or(*ends)

        keys = jax.random.split(jax.random.key(0), _CHECKED_STEPS)
        # A first step may widen the state's dtypes, which a loop cannot.
        state, first = step(self._env.reset(keys[0], self._params)[1], keys[1])
        return first & jax.lax.scan(step, state, keys[2:])[1].all()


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
