"""MuJoCo Playground's bare environments as `JaxEnv`s.

Its own wrappers lose final observations, restart from one cached state and draw physics only once.
"""

import contextlib
import threading
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import gymnasium as gym
import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from upslope.core.errors import UpslopeError, brief, unknown_name
from upslope.envs.adapters.packages import derives_from, imported
from upslope.envs.jax_env import JaxEnv

Randomizer = Callable[[Any, Array], tuple[Any, Any]]
"""Playground's form: from a model and a batch of keys, to a batched model and its batch axes."""

_PHYSICS = "physics"
_CRITIC_ONLY = "privileged_state", _PHYSICS
_DRAWS_TO_FIND_CHANGES = 64
_TRACING = threading.RLock()
"""An environment holds its model as an attribute, and programs are traced on several threads."""


def accepts(env: Any) -> bool:
    is_wrapped = derives_from(env, "brax", "Wrapper") and hasattr(env, "mjx_model")
    return is_wrapped or derives_from(env, "mujoco_playground", "MjxEnv")


def make(
    name: str,
    *,
    randomize: bool | Randomizer = True,
    critic_only: Sequence[str] | None = None,
    **overrides: Any,
) -> "Playground":
    registry = imported("mujoco_playground", "playground").registry
    if name not in registry.ALL_ENVS:
        raise unknown_name("Playground environment", name, registry.ALL_ENVS)
    if not (isinstance(randomize, bool) or callable(randomize)):
        raise UpslopeError(f"randomize must be true, false or a function, not {brief(randomize)}.")
    env = registry.load(name, config_overrides={"impl": "jax"} | overrides)
    if randomize is True:
        with contextlib.redirect_stdout(None):  # It prints if there is none.
            randomize = registry.get_domain_randomizer(name) or True
    return Playground(env, randomize, critic_only)


class Playground(JaxEnv):
    """The state holds the fields of the model that were drawn for the episode."""

    def __init__(
        self,
        env: Any,
        randomize: bool | Randomizer = True,
        critic_only: Sequence[str] | None = None,
    ) -> None:
        _require_bare(env)
        self._env, self._model = env, env.mjx_model
        self._randomize = getattr(env, "domain_randomize", None) if randomize is True else randomize
        config = env.unwrapped._config  # noqa: SLF001
        self._length, self._repeat = config.episode_length, config.get("action_repeat", 1)
        draws = self._drawn(jax.random.PRNGKey(0), _DRAWS_TO_FIND_CHANGES)
        self._varied = {place: np.flatnonzero(np.ptp(x, axis=0)) for place, x in draws.items()}
        obs = jax.eval_shape(self.reset, jax.random.key(0))[1]
        boxes = jax.tree.map(lambda x: gym.spaces.Box(-np.inf, np.inf, x.shape), obs)
        self.observation_space = gym.spaces.Dict(boxes) if isinstance(obs, dict) else boxes
        self.action_space = gym.spaces.Box(-1, 1, (env.action_size,))
        self.critic_only = _critic_only_keys(
            critic_only, list(obs) if isinstance(obs, dict) else []
        )

    def reset(self, key: Array) -> tuple[Any, Any, dict[str, Any]]:
        fields = self._drawn(jax.random.key_data(jax.random.fold_in(key, 2**31)), 1)
        fields = {place: x[0] for place, x in fields.items()}
        with self._with_model(fields) as env:
            own = env.reset(jax.random.key_data(key))
        return (own, fields, jnp.int32(0)), self._observation(own, fields), {}

    def step(
        self, key: Array, state: Any, action: Any
    ) -> tuple[Any, Any, Any, Any, Any, dict[str, Any]]:
        own, fields, steps = jax.tree.map(lambda x: x, state)  # Its step writes into the dicts.
        reward, terminated = jnp.float32(0), jnp.bool(False)
        with self._with_model(fields) as env:
            for _ in range(self._repeat):
                own = env.step(own, action)
                reward += jnp.where(terminated, 0, own.reward)
                terminated |= own.done != 0
        obs, steps = self._observation(own, fields), steps + self._repeat
        truncated = ~terminated & (steps >= self._length)
        return (own, fields, steps), obs, reward, terminated, truncated, dict(own.metrics)

    def _drawn(self, key: Array, count: int) -> dict[int, Array]:
        """The fields that the randomizer batches, by their place among the model's leaves."""
        if not self._randomize:
            return {}
        models, axes = self._randomize(self._model, jax.random.split(key, count))
        is_batched = jax.tree.leaves(jax.tree.map(lambda _, axis: axis is not None, models, axes))
        return {place: x for place, x in enumerate(jax.tree.leaves(models)) if is_batched[place]}

    @contextlib.contextmanager
    def _with_model(self, fields: Mapping[int, Array]) -> Iterator[Any]:
        leaves, structure = jax.tree.flatten(self._model)
        model = jax.tree.unflatten(structure, [fields.get(i, x) for i, x in enumerate(leaves)])
        with _TRACING:
            self._env.unwrapped._mjx_model = model  # noqa: SLF001
            try:
                yield self._env
            finally:
                self._env.unwrapped._mjx_model = self._model  # noqa: SLF001

    def _observation(self, own: Any, fields: Mapping[int, Array]) -> Any:
        obs = dict(own.obs) if isinstance(own.obs, Mapping) else own.obs
        if not fields:
            return obs
        physics = jnp.concatenate([x.ravel()[self._varied[i]] for i, x in fields.items()])
        return {**(obs if isinstance(obs, dict) else {"state": obs}), _PHYSICS: physics}


def _critic_only_keys(given: Sequence[str] | None, keys: list[str]) -> list[str]:
    if given is None:
        return [x for x in _CRITIC_ONLY if x in keys]
    named = [given] if isinstance(given, str) else list(given)
    for key in (x for x in named if x not in keys):
        raise unknown_name("key in critic_only", key, keys)
    return named


def _require_bare(env: Any) -> None:
    layer = env
    while layer is not env.unwrapped:
        if any(word in type(layer).__name__ for word in ("AutoReset", "Episode", "Vmap")):
            raise UpslopeError(
                f"upslope batches, ends and resets episodes itself. Remove {type(layer).__name__}."
            )
        layer = layer.env
    if env.mjx_model.impl.value != "jax":
        raise UpslopeError('Only the JAX form of MJX is supported. Configure it with impl="jax".')
