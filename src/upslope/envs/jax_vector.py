"""A JAX environment as a checked batch that resets itself."""

import math
from collections.abc import Callable
from functools import cached_property, partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from upslope.backend.jaxpr import values_computed
from upslope.backend.jit import jit, jit_lightly
from upslope.backend.programs import Executable, Program
from upslope.core.errors import UpslopeError, wrap_user_error
from upslope.core.leaf import Leaf, Tree
from upslope.core.masks import MaskLayout, mask_in
from upslope.core.prng import Stream, as_key, key_data, standard_keys
from upslope.core.spaces import Spaces
from upslope.core.transitions import StepResult, TimeStep, first_timestep, next_timestep, where_rows
from upslope.envs.jax_env import JaxEnv
from upslope.envs.vector_env import (
    EnvCall,
    VectorStep,
    describe_count,
    info_entries,
    info_value,
    numbers_in,
)

_MOST_CHEAP_VALUES = 5_000
"""If a reset computes more numbers than this, only the environments that ended are reset."""
_RESET_ROUNDS = 8


class _Traits(NamedTuple):
    """What tracing shows. A traced program itself could not be sent to a worker."""

    state_dtypes: Any
    """Wide enough for the states of both reset and step: reset may well return a Python 0."""
    has_expensive_reset: bool


class JaxVectorEnv:
    """Pure `reset` and `step` over a batch. `split` makes each environment's key."""

    def __init__(
        self,
        env: JaxEnv,
        split: Callable[[Array, int], Array] = standard_keys,
        spaces: Spaces | None = None,
    ) -> None:
        self.spaces = spaces or Spaces.of(env.observation_space, env.action_space)
        self.env = env
        self._split = split
        self.masks = MaskLayout(self.spaces.action)

    def with_spaces(self, spaces: Spaces) -> "JaxVectorEnv":
        """The same environment, with its observations stored as in these spaces."""
        return self if spaces == self.spaces else JaxVectorEnv(self.env, self._split, spaces)

    @property
    def has_history(self) -> bool:
        """Whether an episode may depend on the one before."""
        is_own = getattr(type(self.env), "restart", JaxEnv.restart) is not JaxEnv.restart
        return is_own and getattr(self.env, "has_history", True)

    def raw_starts(self, count: int) -> Tree:
        """First observations in the environment's own precision."""
        keys = standard_keys(as_key(np.zeros(2, np.uint32)), count)
        try:
            return jax.device_get(jit(jax.vmap(lambda key: self.env.reset(key)[1]))(keys))
        except Exception as error:
            raise wrap_user_error("The JAX environment's reset", error) from error

    def reset(self, key: Array, size: int) -> tuple[Any, TimeStep]:
        """The states and the first timestep of `size` new episodes."""
        state, obs, mask = jax.vmap(self._reset_one)(self._split(key, size))
        return self._cast_state(state), first_timestep(obs, mask, jnp)

    def step(
        self,
        key: Array,
        state: Any,
        actions: Tree,
        reset_key: Array | None = None,
        info_keys: tuple[str, ...] = (),
    ) -> tuple[Any, StepResult, TimeStep, dict[str, Array]]:
        """The next states, the step result, the next timestep, and the numbers in each info."""
        size = len(jax.tree.leaves(actions)[0])
        step_key, own_key = jax.random.split(key)
        reset_key = own_key if reset_key is None else reset_key
        state, step_result, numbers = jax.vmap(partial(self._step_one, info_keys=info_keys))(
            self._split(step_key, size), state, actions
        )
        restart = self._restart_some if self._traits.has_expensive_reset else self._restart_all
        state, obs, mask = restart(
            self._split(reset_key, size),
            step_result.terminated | step_result.truncated,
            (self._cast_state(state), step_result.next_obs, step_result.next_mask),
        )
        return state, step_result, next_timestep(step_result, obs, mask, jnp), numbers

    def programs(self, size: int, info_keys: tuple[str, ...]) -> tuple[Program, Program]:
        """`reset` and `step` for calls from Python, taking a key's raw form and counts."""

        def reset(data: Any, count: Any) -> Any:
            return self.reset(jax.random.fold_in(as_key(data), count), size)

        def step(data: Any, counts: Any, state: Any, actions: Tree) -> Any:
            key, later = (jax.random.fold_in(as_key(data), count) for count in counts)
            return self.step(key, state, actions, jax.random.fold_in(later, 1 << 31), info_keys)

        kept = self._programs
        return (
            kept.setdefault(size, Program(jit_lightly(reset), self, size)),
            kept.setdefault(info_keys, Program(jit_lightly(step), self, info_keys)),
        )

    @cached_property
    def _programs(self) -> dict[Any, Program]:
        return {}

    def __getstate__(self) -> dict[str, Any]:
        """A worker compiles its own programs."""
        return {name: x for name, x in vars(self).items() if name != "_programs"}

    def _restart_all(self, keys: Array, ended: Array, batch: Any) -> Any:
        """States, observations and masks, with new episodes where `ended`. Every one is reset."""
        state, *rest = jax.vmap(self._reset_one)(keys, batch[0])
        return jax.tree.map(
            partial(where_rows, ended, xp=jnp), (self._cast_state(state), *rest), batch
        )

    def _restart_some(self, keys: Array, ended: Array, batch: Any) -> Any:
        """What `_restart_all` gives, by resetting only those that have ended, a few at a time."""
        size = len(ended)

        def restart_a_few(carry: Any) -> Any:
            waiting, batch = carry
            (few,) = jnp.nonzero(waiting, size=math.ceil(size / _RESET_ROUNDS), fill_value=size)
            picked = jax.tree.map(lambda x: x[few.clip(max=size - 1)], (keys, batch[0]))
            state, *rest = jax.vmap(self._reset_one)(*picked)
            new = jnp.bool(False), (self._cast_state(state), *rest)
            return jax.tree.map(lambda old, x: old.at[few].set(x, mode="drop"), carry, new)

        return jax.lax.while_loop(lambda carry: carry[0].any(), restart_a_few, (ended, batch))[1]

    def _cast_state(self, state: Any) -> Any:
        return jax.tree.map(lambda x, dtype: x.astype(dtype), state, self._traits.state_dtypes)

    @cached_property
    def _traits(self) -> _Traits:
        reset = jax.make_jaxpr(lambda: self._reset_one(jax.random.key(0))[0], return_shape=True)
        program, before = reset()

        def stepped(state: Any) -> Any:
            action = self.spaces.action.map(
                lambda leaf: leaf.to_env(jnp.zeros(leaf.shape, int), jnp)
            )
            return self._step_one(jax.random.key(0), state, action)[0]

        after = jax.eval_shape(stepped, before)
        shapes = [jax.tree.map(lambda x: f"{x.shape}", state) for state in (before, after)]
        if jax.tree.flatten(shapes[0]) != jax.tree.flatten(shapes[1]):
            raise UpslopeError(
                f"The JAX environment's state has the shapes {shapes[0]} after reset but "
                f"{shapes[1]} after step. They must be the same."
            )
        dtypes = jax.tree.map(
            lambda a, b: a.dtype if a.dtype == b.dtype else jnp.result_type(a.dtype, b.dtype),
            before,
            after,
        )
        return _Traits(dtypes, values_computed(program.jaxpr) > _MOST_CHEAP_VALUES)

    def _reset_one(self, key: Array, ended: Any = None) -> tuple[Any, Tree, Array]:
        is_later = ended is not None and hasattr(self.env, "restart")
        try:
            result = self.env.restart(key, ended) if is_later else self.env.reset(key)
            state, raw_obs, info = unpack_values(result, "state", "observation", "info")
            return jax.tree.map(jnp.asarray, state), *self._read(state, raw_obs, info)
        except Exception as error:
            raise wrap_user_error("The JAX environment's reset", error) from error

    def _step_one(
        self, key: Array, state: Any, action: Tree, info_keys: tuple[str, ...] = ()
    ) -> tuple[Any, StepResult, dict[str, Array]]:
        try:
            state, raw_obs, reward, terminated, truncated, info = unpack_values(
                self.env.step(key, state, action),
                *("state", "observation", "reward", "terminated", "truncated", "info"),
            )
            values = {
                name: as_scalar(info_value(info, name, _is_number), jnp.float32, name)
                for name in info_keys
            }
            step_result = StepResult(
                as_scalar(reward, jnp.float32, "the reward"),
                as_scalar(terminated, bool, "terminated"),
                as_scalar(truncated, bool, "truncated"),
                *self._read(state, raw_obs, info),
                values or None,
            )
            return jax.tree.map(jnp.asarray, state), step_result, numbers_in_traced(info)
        except Exception as error:
            raise wrap_user_error("The JAX environment's step", error) from error

    def _read(self, state: Any, raw_obs: Any, info: Any) -> tuple[Tree, Array]:
        method = getattr(self.env, "action_masks", None)
        mask = self.masks.read(method(state) if method else mask_in(info, raw_obs), xp=jnp)
        return self.spaces.observation.map(conform_traced, raw_obs), mask


def conform_traced(leaf: Leaf, value: Any, lead: tuple[int, ...] = ()) -> Array:
    """`Leaf.conform` for JAX arrays, whose values cannot be checked here."""
    if leaf.offset is not None and not any(isinstance(x, Array) for x in jax.tree.leaves(value)):
        return jnp.asarray(leaf.conform(value, lead))  # JAX would round it first.
    value = jnp.asarray(value)
    leaf.check_shape(value.shape, lead)
    value = leaf.shifted(jnp.reshape(value, lead + leaf.shape), -1)
    if leaf.stored.kind != "f" and jnp.issubdtype(value.dtype, jnp.floating):
        if leaf.kind == "box":
            raise UpslopeError(f"{leaf.name} is {value.dtype}, but its space declares uint8.")
        value = jnp.where(value == jnp.round(value), value, -(2.0**31))  # Found later, as outside.
    return jnp.asarray(value, leaf.stored)


def unpack_values(result: Any, *names: str) -> Any:
    """What a JAX environment returned, if that is one value for each name."""
    if not isinstance(result, tuple | list) or len(result) != len(names):
        raise UpslopeError(
            f"it must return {len(names)} values ({', '.join(names)}), but returned "
            f"{describe_count(result)}."
        )
    return result


def as_scalar(value: Any, dtype: Any, name: str) -> Array:
    if not _is_number(value):
        raise UpslopeError(f"{name} must be one number, but is {value}.")
    return jnp.asarray(value).reshape(()).astype(dtype)


def numbers_in_traced(info: Any) -> dict[str, Array]:
    """`numbers_in` for JAX arrays."""
    entries = ((name, value) for name, value in info_entries(info) if _is_number(value))
    return {name: jnp.asarray(value, jnp.float32).reshape(()) for name, value in entries}


def _is_number(value: Any) -> bool:
    if isinstance(value, Array | np.ndarray | np.generic):
        return value.size == 1 and (jnp.issubdtype(value.dtype, np.number) or value.dtype == bool)
    return isinstance(value, int | float)


class SteppedFromPython:
    """A JAX environment as a `VectorEnv`.

    With `one_by_one`, a seed is given for each episode, and the start of the next depends on that
    and not on how many steps were taken.
    """

    def __init__(self, env: JaxVectorEnv, size: int, *, one_by_one: bool = False) -> None:
        self.size, self.masks = size, env.masks
        self._env, self._steps = env, dict[tuple[str, ...], Executable]()
        self._one_by_one, self._continues = one_by_one, one_by_one and env.has_history
        self._key = key_data(0, Stream.EVALUATION)
        self._calls = 0
        self._state: Any = None
        self._timestep: TimeStep | None = None
        self._numbers: dict[str, Any] = {}

    def reset(self, seed: int | None) -> TimeStep:
        if seed is not None:
            self._key, self._calls = key_data(seed, Stream.EVALUATION), 0
        self._calls += 1
        if self._continues and self._timestep and self._timestep.first.all():
            return self._timestep  # `restart` has made it.
        self._state, timestep = self._reset(self._key, np.uint32(self._calls))
        return TimeStep(*jax.device_get(timestep))

    def step(self, actions: Tree, info_keys: tuple[str, ...] = ()) -> VectorStep:
        self._calls += 1
        counts = np.array([self._calls, 0 if self._one_by_one else self._calls], np.uint32)
        arguments = self._key, counts, self._state, actions
        if info_keys not in self._steps:
            self._steps[info_keys] = self._env.programs(self.size, info_keys)[1].compile(*arguments)
        self._state, *results = self._steps[info_keys](*arguments)
        step_result, self._timestep, self._numbers = jax.tree.map(np.asarray, results)
        assert self._timestep
        infos = {i: self.last_numbers(i) for i in np.flatnonzero(self._timestep.first).tolist()}
        return VectorStep(step_result, self._timestep, infos)

    @cached_property
    def _reset(self) -> Executable:
        return self._env.programs(self.size, ())[0].compile(self._key, np.uint32(0))

    def last_numbers(self, index: int) -> dict[str, float]:
        """The numbers in an environment's latest info."""
        return numbers_in({name: values[index] for name, values in self._numbers.items()})

    def call(self, request: EnvCall) -> list[Any]:
        raise no_objects(request)

    def close(self) -> None:
        """There is nothing to release."""


def no_objects(request: EnvCall) -> UpslopeError:
    """The error for a method call or an attribute on a compiled environment."""
    return UpslopeError(
        f"A compiled environment has no Python object on which to reach {request.name!r}. For a "
        "Gymnasium id, set compiled=False. A JaxEnv can keep a level in its state, with restart."
    )
