"""Jumanji's environments as `JaxEnv`s, with their masks."""

from typing import Any

import gymnasium as gym
import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from upslope.core.errors import UpslopeError, unknown_name
from upslope.envs.adapters.packages import derives_from, imported
from upslope.envs.jax_env import JaxEnv

_MASK = "action_mask"
_BATCHING_WRAPPERS = "AutoResetWrapper", "VmapWrapper", "VmapAutoResetWrapper"


def accepts(env: Any) -> bool:
    return derives_from(env, "jumanji", "Environment")


def make(name: str, **kwargs: Any) -> Any:
    jumanji = imported("jumanji", "jumanji dm-tree")
    if name not in jumanji.registered_environments():
        raise unknown_name("Jumanji environment", name, jumanji.registered_environments())
    return jumanji.make(name, **kwargs)


class Jumanji(JaxEnv):
    """Every field of an observation is a Box without bounds, since values stray from the specs."""

    def __init__(self, env: Any) -> None:
        layer = self._env = env
        while derives_from(layer, "jumanji", "Wrapper"):
            if type(layer).__name__ in _BATCHING_WRAPPERS:
                raise UpslopeError(
                    f"upslope batches and resets episodes itself. Remove {type(layer).__name__}."
                )
            layer = layer._env  # noqa: SLF001
        self._time_limit = getattr(env, "time_limit", None) or np.inf
        example = jax.eval_shape(env.reset, jax.random.PRNGKey(0))[1].observation
        fields = _fields(example, env.observation_spec)
        mask = fields.pop(_MASK, None) if isinstance(fields, dict) else None
        self.observation_space = _box_of(fields)
        self.action_space, self._combined = _actions(env.action_spec, mask and mask.shape)

    def reset(self, key: Array) -> tuple[Any, Any, dict[str, Any]]:
        state, timestep = self._env.reset(jax.random.key_data(key))
        return (state, jnp.int32(0)), *self._observe(timestep)

    def step(
        self, key: Array, state: Any, action: Any
    ) -> tuple[Any, Any, Any, Any, Any, dict[str, Any]]:
        """Most tasks report their time limit as a termination, so steps are counted here."""
        if self._combined:
            action = jnp.stack(jnp.unravel_index(action, self._combined))
        own, timestep = self._env.step(state[0], action.astype(self._env.action_spec.dtype))
        (obs, info), steps, ended = self._observe(timestep), state[1] + 1, timestep.last()
        truncated = ended & (jnp.any(timestep.discount != 0) | (steps >= self._time_limit))
        return (own, steps), obs, jnp.sum(timestep.reward), ended & ~truncated, truncated, info

    def _observe(self, timestep: Any) -> tuple[Any, dict[str, Any]]:
        obs = _fields(timestep.observation, self._env.observation_spec)
        info = dict(timestep.extras or {})
        if isinstance(obs, dict) and _MASK in obs:
            mask = obs.pop(_MASK).reshape(*self.action_space.shape or (), -1).astype(bool)
            # A player that is trapped must still move, to lose.
            info[_MASK] = (mask | ~mask.any(axis=-1, keepdims=True)).ravel()
        return obs, info


def _fields(value: Any, spec: Any) -> Any:
    """Named tuples and dataclasses as nested dicts."""
    if hasattr(spec, "shape"):
        return value
    return {name: _fields(getattr(value, name), x) for name, x in spec._specs.items()}  # noqa: SLF001


def _box_of(fields: Any) -> gym.Space[Any]:
    if isinstance(fields, dict):
        return gym.spaces.Dict({name: _box_of(x) for name, x in fields.items()})
    return gym.spaces.Box(-np.inf, np.inf, fields.shape)


def _actions(spec: Any, mask: tuple[int, ...] | None) -> tuple[gym.Space[Any], tuple[int, ...]]:
    """The space, and if a mask is over combinations, the entries that one choice stands for."""
    low, high = (np.broadcast_to(x, spec.shape) for x in (spec.minimum, spec.maximum))
    if np.issubdtype(spec.dtype, np.floating):
        return gym.spaces.Box(low.astype(np.float32), high.astype(np.float32)), ()
    counts = high.astype(np.int64) + 1
    if not spec.shape:
        return gym.spaces.Discrete(int(counts)), ()
    if mask and mask == tuple(counts.tolist()):
        return gym.spaces.Discrete(int(counts.prod())), mask
    return gym.spaces.MultiDiscrete(np.full(spec.shape, mask[-1]) if mask else counts), ()
