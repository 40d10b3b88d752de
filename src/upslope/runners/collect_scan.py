"""The collector for JAX environments: a rollout as one `scan`."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from upslope.backend.jit import jit, jit_loops
from upslope.core.interfaces import RolloutSpec
from upslope.core.named_array import NamedArray
from upslope.core.prng import Stream, as_key, key_data
from upslope.core.sharding import shard
from upslope.core.spaces import Spaces
from upslope.core.transitions import Rollout, TimeStep
from upslope.core.validation import Validator, invalid_value_error
from upslope.envs.jax_vector import JaxVectorEnv, no_objects
from upslope.envs.vector_env import EnvCall
from upslope.runners.base import Keys, Measures, measures_in


class EnvState(NamedTuple):
    """What lasts from one rollout to the next."""

    env: Any
    timestep: TimeStep
    carry: Any
    returns: Array
    """The returns so far of the open episodes."""
    lengths: Array
    returns_error: Array
    """What rounding has left out of `returns`."""


def init_env_state(agent: RolloutSpec, env: JaxVectorEnv, key: Array) -> EnvState:
    """Freshly reset environments and the initial hidden state."""
    num_envs = agent.rollout_shape[1]
    zeros = jnp.zeros(num_envs, jnp.float32)
    return EnvState(*env.reset(key, num_envs), agent.actor.init_carry(num_envs), *[zeros] * 3)


def collect(
    agent: RolloutSpec, env: JaxVectorEnv, snapshot: Any, env_state: EnvState, keys: Keys
) -> tuple[EnvState, Rollout, dict[str, Array]]:
    """A rollout, and values [T, B] that describe an episode wherever one ended."""

    def step(env_state: EnvState, t: Array) -> tuple[EnvState, Any]:
        action, carry, extras = agent.actor.act(
            snapshot,
            env_state.carry,
            env_state.timestep,
            jax.random.fold_in(keys.act, t),
            explore=True,
        )
        state, step_result, timestep, numbers = env.step(
            jax.random.fold_in(keys.env, t),
            env_state.env,
            env.spaces.action.to_env(action, jnp),
            info_keys=agent.info_keys,
        )
        returns, error = _two_sum(env_state.returns, step_result.reward)
        returns, error = _two_sum(returns, error + env_state.returns_error)
        lengths = env_state.lengths + 1
        episodes = {"episode/return": returns, "episode/length": lengths}
        episodes.update({f"info/{name}": value for name, value in numbers.items()})
        sums = (jnp.where(timestep.first, 0, x) for x in (returns, lengths, error))
        row = env_state.timestep, action, extras, step_result
        return shard(EnvState(state, timestep, carry, *sums), 0), (row, episodes)

    after, (rows, episodes) = jax.lax.scan(step, env_state, jnp.arange(agent.rollout_shape[0]))
    return after, Rollout.of(rows, env_state.carry), episodes


def _two_sum(a: Array, b: Array) -> tuple[Array, Array]:
    """The rounded sum and its exact error (Knuth). The barrier keeps XLA from cancelling terms."""
    total = jax.lax.optimization_barrier(a + b)
    from_b = total - a
    return total, (a - (total - from_b)) + (b - from_b)


def measures_of(episodes: dict[str, Array], rollout: Rollout) -> NamedArray:
    """The count, the mean and the variance of each value, over the episodes that ended."""
    values = jnp.stack([x.ravel() for x in episodes.values()])
    counted = (rollout.terminated | rollout.truncated).ravel()[None] & jnp.isfinite(values)
    count = counted.sum(axis=1).astype(jnp.float32)
    mean = jnp.where(counted, values, 0).sum(axis=1) / jnp.maximum(count, 1)
    variance = jnp.where(counted, (values - mean[:, None]) ** 2, 0).sum(1) / jnp.maximum(count, 1)
    return NamedArray(tuple(episodes), jnp.stack([count, mean, variance], axis=1))


def find_invalid(spaces: Spaces, rollout: Rollout) -> NamedArray:
    """For each kind of invalid value, its first position in the flat rollout, or T * B for none."""
    validator = Validator(spaces, jnp)
    before, after = (
        validator.in_timestep(rollout.timestep),
        validator.in_step_result(rollout.step_result),
    )
    labels = [(problem, 0) for problem in before] + [(problem, 1) for problem in after]
    rows = rollout.reward.size
    flags = jnp.stack([x.reshape(rows, -1).any(1) for x in (*before.values(), *after.values())])
    return NamedArray(tuple(labels), jnp.where(flags, jnp.arange(rows)[None], rows).min(axis=1))


def check_values(
    invalid: NamedArray, shape: tuple[int, int], steps_before: int, first_index: int = 0
) -> None:
    """Raise for the earliest value that `find_invalid` found in a rollout of this shape."""
    steps, num_envs = shape
    found = [
        (int(position) // num_envs, delay, int(position) % num_envs, problem)
        for (problem, delay), position in zip(
            invalid.labels, np.asarray(invalid.values), strict=True
        )
        if position < steps * num_envs
    ]
    if found:
        row, delay, index, problem = min(found, key=lambda fault: fault[:2])
        raise invalid_value_error(problem, first_index + index, steps_before + row + delay)


class ScanCollector:
    """Checked rollouts, one call each, for a learner that is not in the same program."""

    def __init__(
        self, spec: RolloutSpec, env: JaxVectorEnv, seed: int, steps: int, first: int
    ) -> None:
        def program(snapshot: Any, env_state: EnvState, keys: Keys) -> Any:
            env_state, rollout, episodes = collect(
                spec, env, snapshot, env_state, Keys(*map(as_key, keys))
            )
            measures = measures_of(episodes, rollout)
            return env_state, rollout, measures, find_invalid(spec.spaces, rollout)

        self._shape, self._steps, self._first = spec.rollout_shape, steps, first
        self._collect = jit_loops(program)
        start = jit(lambda key: init_env_state(spec, env, as_key(key)))
        self._env_state = start(key_data(seed, Stream.ENVIRONMENTS, first))

    def collect(self, snapshot: Any, keys: Keys) -> tuple[Rollout, Measures]:
        self._env_state, rollout, measures, invalid = self._collect(snapshot, self._env_state, keys)
        check_values(invalid, self._shape, self._steps, self._first)
        self._steps += self._shape[0]
        return rollout, measures_in(measures)

    def call(self, request: EnvCall) -> list[Any]:
        raise no_objects(request)

    def close(self) -> None:
        """There is nothing to release."""
